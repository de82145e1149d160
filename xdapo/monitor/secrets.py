"""Hides the secrets in a config before it is shown or sent to a tracker."""

import re
from typing import Any

_SECRET = re.compile(r"(.*_)?(hf_token|access_token|secret|password|api_?key)|token", re.IGNORECASE)


def without_secrets(value: Any) -> Any:
    """Returns a copy of a JSON value, with whatever is under a key such as `api_key` hidden."""
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: "(hidden)" if _SECRET.fullmatch(k) else without_secrets(v) for k, v in value.items()}
