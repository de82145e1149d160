"""Reads a run's chat template, and gives it the form in which an export carries it."""

import ast
import logging
import re
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xdapo.config import Data
from xdapo.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# It takes the place of transformers' function, since a template can be given only plain data.
_CLOCK_MACRO = (
    "{% macro strftime_now(format) %}{% set time = namespace(text=format) %}"
    "{% for code, value in strftime_codes %}{% set time.text = time.text.replace(code, value) %}"
    "{% endfor %}{{ time.text }}{% endmacro %}\n"
)

log = logging.getLogger(__name__)


def read_chat_template(config: Data, tokenizer: "PreTrainedTokenizerBase") -> str | None:
    """Returns the Jinja text that `data.chat_template` names, or None for plain text."""
    if config.chat_template is None:
        return None
    template: str
    if config.chat_template == "model":
        if not tokenizer.chat_template:
            raise InputError(
                "the model has no chat template: set data.chat_template=none to prompt a base "
                "model with plain text, or name a Jinja file"
            )
        template = tokenizer.get_chat_template()
    else:
        try:
            template = Path(config.chat_template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read data.chat_template: {error}") from None
    for name in config.template_kwargs:
        if name not in template:
            raise InputError(
                f"data.template_kwargs sets {name}, which the chat template never reads"
            )
    return template


def reads_clock(template: str | None) -> bool:
    return template is not None and "strftime_now" in template


def with_clock_stopped(
    template: str, arguments: dict[str, Any], now: datetime
) -> tuple[str, dict[str, Any]]:
    """Returns a template and its arguments, changed so that `strftime_now` always gives `now`."""
    codes = set(re.findall(r"%[-_0^#]?[a-zA-Z]", f"{template} {arguments}"))
    values = [(code, now.strftime(code)) for code in sorted(codes)]
    in_order = [("%%", "\0"), *values, ("\0", "%")]  # "%%d" is no day
    return _CLOCK_MACRO + template, arguments | {"strftime_codes": in_order}


def exported_chat_template(config: Data, tokenizer: "PreTrainedTokenizerBase") -> str | None:
    """Returns a template that gives the run's prompts with no arguments.

    It returns None if the tokenizer's own does that already.
    """
    if config.chat_template == "model" and not config.template_kwargs:
        return None
    template = read_chat_template(config, tokenizer)
    if template is None:
        return _plain_text_template(tokenizer)
    return "".join(_default(*item) for item in config.template_kwargs.items()) + template


def _default(name: str, value: Any) -> str:
    """Returns a line of Jinja that gives a variable this value, unless the caller gives one."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        log.warning("an export's chat template cannot hold data.template_kwargs.%s", name)
        return ""
    is_unset = f"{name} is undefined or {name} is none"
    return f"{{% if {is_unset} %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"


def _plain_text_template(tokenizer: "PreTrainedTokenizerBase") -> str:
    """Returns a template that joins the messages, with the special tokens of plain text."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = whole.index(bare[0])
    before, after = (tokenizer.decode(ids) for ids in (whole[:start], whole[start + len(bare) :]))
    joined = r"messages | map(attribute='content') | join('\n\n')"
    return f"{{{{ {before!r} ~ ({joined}) ~ {after!r} }}}}"
