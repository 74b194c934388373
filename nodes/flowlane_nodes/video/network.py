"""FFmpeg's network settings, and its errors in words that hold no URL."""

import errno
import ssl
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import av

from flowlane import StreamError
from flowlane_nodes.video.locations import CAMERA_SCHEMES, host_of, scheme_of


class Unreachable(StreamError):
    """Nothing answers, or it has stopped answering."""


class Refused(StreamError):
    """The credentials are missing or wrong."""


class Connection(NamedTuple):
    """The settings for opening a URL."""

    timeout: float
    transport: Literal["tcp", "udp"] = "tcp"
    verify: bool = True

    def options(self, url: str) -> dict[str, str]:
        scheme, microseconds = scheme_of(url) or "", str(round(self.timeout * 1e6))
        # RTMP takes `timeout` to mean "listen", so only RTSP may be given it.
        options = {"rw_timeout": microseconds, "fpsprobesize": "0"}
        if scheme.startswith("rtsp"):
            options |= {"timeout": microseconds, "rtsp_transport": self.transport}
            options |= {"allowed_media_types": "video"}
        if scheme in CAMERA_SCHEMES:  # five seconds by default, which would all be lag
            options |= {"analyzeduration": "500000"}
        else:  # picks a download up where it broke off
            options |= {"reconnect": "1", "reconnect_delay_max": "1"}
        options |= {"tls_verify": str(int(self.verify))}
        if authorities := ssl.get_default_verify_paths().cafile:
            options |= {"ca_file": authorities}
        return options

    def explain(self, error: av.FFmpegError, url: str, waited: float) -> StreamError:
        """Return our error for one of FFmpeg's.

        Raise it outside the `except` block: PyAV's error has the password in its text.
        """
        host = host_of(url)
        if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
            return refusal(url)
        # A time-out comes as all kinds of error, invalid data among them.
        if waited >= 0.95 * self.timeout or error.errno == errno.ETIMEDOUT:
            return Unreachable(f"{host} has sent nothing for {self.timeout:g} s")
        if isinstance(error, av.HTTPNotFoundError):
            return StreamError(f"{host} has nothing at that path (404)")
        if isinstance(error, av.HTTPClientError):
            return StreamError(f"{host} turned the request down: {error.strerror}")
        if isinstance(error, av.InvalidDataError):
            return StreamError(f"what {host} sends is not video")
        if scheme_of(url) == "rtmp" and error.errno == errno.EIO:
            return Unreachable(f"{host} hung up: no stream there, or a wrong user name or password")
        is_tls = scheme_of(url) in ("https", "rtsps", "rtmps") and self.verify
        if is_tls and error.errno == errno.EIO:
            return Unreachable(
                f"the connection to {host} failed; if its certificate is not trusted, add it to"
                " SSL_CERT_FILE, or give decode `verify: false`"
            )
        return Unreachable(f"the connection to {host} failed: {error.strerror}")


def url_variants(url: str) -> list[str]:
    """Return the forms of a URL to try.

    RTMP has no one way to log in: some servers challenge, and others read the query.
    """
    parts = urlsplit(url)
    if not parts.scheme.startswith("rtmp") or parts.username is None:
        return [str(url)]
    query = "&".join(filter(None, [parts.query, f"user={parts.username}&pass={parts.password}"]))
    return [str(url), parts._replace(netloc=host_of(url), query=query).geturl()]


def refusal(url: str) -> Refused:
    if "@" in url.partition("://")[2].partition("/")[0]:
        return Refused(f"{host_of(url)} refused the login: wrong user name or password")
    return Refused(f"{host_of(url)} needs a user name and password")
