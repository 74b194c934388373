"""The command in this process, for tests that call it many times."""

import json

import structlog
from typer.testing import CliRunner

from flowlane_cli.app import app


def flowlane_command(*arguments):
    try:
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        structlog.reset_defaults()  # the command sets it up for its whole process


def answer(*arguments, code=0):
    done = flowlane_command(*arguments, "--json")
    assert done.exit_code == code, done.output
    return json.loads(done.stdout)


def refusal(*arguments):
    done = flowlane_command(*arguments)
    assert done.exit_code == 2, done.output
    return done.stderr
