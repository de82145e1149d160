"""Hides the secrets in a config before it is shown or sent to a tracker."""

import re
from typing import Any

_HIDDEN = "(hidden)"
_VOCABULARY_TOKEN = r"(?:.*_)?(?:bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end)_token"
_SECRET_NAME = re.compile(
    rf"(?!{_VOCABULARY_TOKEN}$)(?:.*[_-])?(?:token|secret|password|passwd|credentials?|cookie"
    r"|auth|authorization|(?:api|access|secret|private|subscription)[_-]?key)|key",
    re.IGNORECASE,
)
# As in an object's repr, an address's query, or an override.
_NAMED_VALUE = re.compile(r"""(?<![\w-])([\w-]{1,64})(=|["']: ?)("[^"]*"|'[^']*'|[\w.~%+/-]+)""")
_BARE_SECRET = re.compile(
    r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )[\w.~+/=-]{8,}|\bsk-[\w-]{16,}|\bhf_[A-Za-z0-9]{20,}"
)


def without_secrets(value: Any) -> Any:
    """Returns a copy of a JSON value, with each secret hidden.

    A secret is whatever has a name such as `api_key`, and any text of a well-known form.
    """
    if isinstance(value, str):
        return _BARE_SECRET.sub(_HIDDEN, _NAMED_VALUE.sub(_hide_if_secret, value))
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"function", "args", "keywords"} and isinstance(value["args"], list):
        # The positional arguments of a `functools.partial` have no names to go by.
        value = value | {"args": [_HIDDEN if isinstance(a, str) else a for a in value["args"]]}
    return {
        k: _HIDDEN if _SECRET_NAME.fullmatch(k) else without_secrets(v) for k, v in value.items()
    }


def _hide_if_secret(match: re.Match[str]) -> str:
    name, separator, value = match.groups()
    return f"{name}{separator}{_HIDDEN if _SECRET_NAME.fullmatch(name) else without_secrets(value)}"
