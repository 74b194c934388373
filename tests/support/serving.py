"""`flowlane serve` as a process on loopback."""

import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx

from tests.support.runs import command_line, eventually
from tests.support.servers import free_port


@contextmanager
def started(line, port, ready="/ready", **settings):
    """Yields a client, which has the server's `process`, and its `output()` so far."""
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(line, stdout=log, stderr=log, **settings) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        client.process, client.output = process, lambda: (log.seek(0), log.read())[1]

        def answers():
            assert process.poll() is None, client.output()
            with suppress(httpx.TransportError):
                return client.get(ready).status_code == 200

        try:
            eventually(answers, 60)
            yield client
            assert "Traceback" not in client.output(), client.output()
        finally:
            process.kill()


def serving(*arguments, **settings):
    port = free_port()
    return started(command_line("serve", *arguments, "--port", port), port, **settings)
