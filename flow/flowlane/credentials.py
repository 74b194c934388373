"""Getting credentials into a URL, and keeping them out of everything else."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

ENVIRONMENT = re.compile(r"\$\{env:(\w+)\}")
SECRET_NAME = re.compile(
    r"(?i)(.*[_-])?"
    r"(pass(word|wd)?|pwd|secret|token|api[_-]?key|signature|sig|authorization|cookie)"
)
HIDDEN = "***"

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,15}://")
_URL = re.compile(_SCHEME.pattern + r"\S+")
_USER = re.compile(r"(?:\$\{env:\w+\}|[^:])*")
_AUTHORITY = re.compile(r"([^:@/?#]+|\[[^@/\]]+\])(:[0-9]{1,5})?(?=[/?]|$)")
_SETTING = re.compile(r"(?i)((?:user|pas|pwd|auth|secret|token|key|sig)\w{0,20})=[^&\s]*")
_ADDRESS = re.compile(r"localhost|[0-9]+(\.[0-9]+){3}|\[.*")


class Url(NamedTuple):
    """A URL, with its login set apart."""

    scheme: str  # with its "://"
    user: str | None
    password: str | None
    rest: str


def split_url(text: str) -> Url | None:
    """Split a URL, even if its password holds an unescaped `@ # / ? :`."""
    if not (scheme := _SCHEME.match(text)):
        return None
    rest = text[scheme.end() :]
    at = _end_of_credentials(rest, is_web=scheme[0].lower().startswith("http"))
    if at is None:
        return Url(scheme[0], None, None, rest)
    user = _USER.match(rest[:at])[0]  # type: ignore[index]
    password = rest[len(user) + 1 : at] if len(user) < at else None
    return Url(scheme[0], user, password, rest[at + 1 :])


def _end_of_credentials(rest: str, *, is_web: bool) -> int | None:
    signs = [index for index, char in enumerate(rest) if char == "@"]
    first = _AUTHORITY.match(rest)
    if not signs or (first and (not first[2] or _ADDRESS.fullmatch(first[1]))):
        return None
    hosts = {at: host for at in signs if (host := _AUTHORITY.match(rest, at + 1))}
    if sure := [at for at, host in hosts.items() if host[2] or _ADDRESS.fullmatch(host[1])]:
        return sure[-1]
    # What is left could be either. The web's paths often hold an @, and cameras' do not.
    if first and is_web:
        return None
    dotted = [at for at, host in hosts.items() if "." in host[1]]
    return dotted[0 if is_web else -1] if dotted else signs[-1]


def with_credentials(url: str, user: str | None = None, password: str | None = None) -> str:
    """Return the URL with these credentials, or else its own, escaped as a library expects."""
    if (parts := split_url(url)) is None:
        return url
    user = unquote(parts.user or "") if user is None else user
    password = unquote(parts.password or "") if password is None else password
    login = f"{quote(user, safe='')}:{quote(password, safe='')}@" if user or password else ""
    return _Secret(parts.scheme.lower() + login + parts.rest)


class _Secret(str):
    """A text whose repr is hidden from debuggers and error reporters that print variables."""

    def __repr__(self) -> str:
        return repr(redact(self))


def redact(text: str) -> str:
    """Return `text` with the credentials of any URL in it hidden."""
    if "://" not in text:
        return text
    if _SCHEME.match(text):  # all of it may be one URL, with a space in its password
        text = _without_credentials(text)
    return _URL.sub(lambda found: _without_credentials(found[0]), text)


def _without_credentials(url: str) -> str:
    """Up to the last @, wherever the login really ends."""
    scheme, _, rest = url.partition("://")
    login, _, after = rest.rpartition("@")
    if ":" in login or (login and "/" not in login):
        rest = f"{HIDDEN}@{after}"
    return f"{scheme}://" + _SETTING.sub(rf"\1={HIDDEN}", rest)


def leaks(error: BaseException | None) -> bool:
    """Tell whether an exception, or one that it leads to, shows a credential."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if any(redact(text) != text for text in (str(error), repr(error))):
            return True
        error = error.__cause__ or error.__context__
    return False
