"""Sources that cannot seek. An MP4 with its index at the end has to be copied to disk first."""

import shutil
import ssl
import struct
import tempfile
import urllib.request
from contextlib import ExitStack
from http.client import HTTPException
from io import BufferedReader
from typing import Any
from urllib.parse import unquote, urlsplit

from flowlane import StreamError
from flowlane_nodes.video.locations import host_of
from flowlane_nodes.video.network import Connection, Unreachable

_HEAD = 64


class _Pipe:
    """A reader that returns what has arrived, where `read` would wait to fill FFmpeg's buffer."""

    def __init__(self, head: bytes, rest: BufferedReader) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int) -> bytes:
        data, self._head = self._head[:size], self._head[size:]
        return data or self._rest.read1(size)


def standard_input(stack: ExitStack) -> Any:
    # Not sys.stdin, whose lock an abandoned reader would hold while the interpreter shuts down.
    file = stack.enter_context(open(0, "rb", closefd=False))  # noqa: SIM115
    if file.isatty():
        raise StreamError("standard input is a terminal; pipe a video into it")
    if file.seekable():
        return file
    head = file.read(_HEAD)
    if not head:
        raise StreamError("standard input is empty")
    pipe = _Pipe(head, file)
    return _copied(pipe, stack) if _has_its_index_last(head) else pipe


def _has_its_index_last(head: bytes) -> bool:
    if head[4:8] != b"ftyp":
        return False
    (size,) = struct.unpack_from(">I", head)
    return head[size + 4 : size + 8] != b"moov"


def downloaded(url: str, connection: Connection, stack: ExitStack) -> Any:
    parts = urlsplit(url)
    plain = parts._replace(netloc=host_of(url)).geturl()
    logins = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username is not None:
        logins.add_password(None, plain, unquote(parts.username), unquote(parts.password or ""))
    tls = ssl.create_default_context()
    if not connection.verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    opener = urllib.request.build_opener(
        urllib.request.HTTPSHandler(context=tls),
        urllib.request.HTTPDigestAuthHandler(logins),
        urllib.request.HTTPBasicAuthHandler(logins),
    )
    try:
        with opener.open(plain, timeout=connection.timeout) as response:
            return _copied(response, stack)
    except (OSError, HTTPException) as error:
        reason = getattr(error, "strerror", None) or type(error).__name__
    raise Unreachable(f"the download from {host_of(url)} failed: {reason}")


def _copied(source: Any, stack: ExitStack) -> Any:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(source, copy)
    copy.seek(0)
    return copy
