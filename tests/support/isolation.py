"""Running a command with loopback as its only network, since Ray looks for cloud services."""

import os
import shutil
import subprocess

_SEARCHED = os.environ["PATH"] + ":/usr/sbin"


def isolated(*line):
    up = f'{shutil.which("ip", path=_SEARCHED)} link set lo up && exec "$@"'
    return ["unshare", "-n" if os.getuid() == 0 else "-rn", "sh", "-c", up, "sh", *map(str, line)]


def can_isolate():
    return bool(shutil.which("unshare")) and not subprocess.run(isolated("true")).returncode
