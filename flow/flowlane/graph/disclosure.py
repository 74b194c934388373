"""A graph's data without its credentials, fit to be printed or recorded."""

from collections.abc import Mapping
from typing import Any

from flowlane.credentials import ENVIRONMENT, HIDDEN, SECRET_NAME, redact
from flowlane.graph.spec import REFERENCE


def without_secrets(graph: Mapping[str, Any], secret_params: set[str]) -> dict[str, Any]:
    """Hide settings that are named like secrets, the params that feed them, and URLs' logins."""
    secrets = set(secret_params)

    def clean(value: Any, is_secret: bool) -> Any:
        if isinstance(value, dict):
            return {k: clean(v, bool(SECRET_NAME.fullmatch(str(k)))) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item, is_secret) for item in value]
        if isinstance(value, str) and (reference := REFERENCE.fullmatch(value)):
            if len(reference[1]) == 1:
                secrets.update([reference[2]] if is_secret else [])
                return value
        elif value is None or (isinstance(value, str) and ENVIRONMENT.fullmatch(value)):
            return value
        return HIDDEN if is_secret else redact(value) if isinstance(value, str) else value

    cleaned: dict[str, Any] = clean(dict(graph), False)
    for name in secrets & cleaned.get("params", {}).keys():
        value = cleaned["params"][name]
        if value is not None and not ENVIRONMENT.fullmatch(str(value)):
            cleaned["params"][name] = HIDDEN
    return cleaned
