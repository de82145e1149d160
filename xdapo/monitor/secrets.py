"""A config as it may be shown to others."""

import re
from typing import Any

_SECRET = re.compile(r"(.*_)?(hf_token|access_token|secret|password|api_?key)|token", re.IGNORECASE)


def without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: "(hidden)" if _SECRET.fullmatch(k) else without_secrets(v) for k, v in value.items()}
