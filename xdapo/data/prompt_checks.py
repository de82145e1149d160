"""Warns of questions that the chat template will not show as their author meant."""

import logging
import re
from typing import TYPE_CHECKING

from xdapo.types import Problem

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHAT_MARKUP = (
    r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[/?INST\]|<(?:start|end)_of_turn>|\A\s*<(?:s|bos)>"
)

log = logging.getLogger(__name__)


def warn_of_markup(
    problems: list[Problem], source: str, tokenizer: "PreTrainedTokenizerBase", frame: list[str]
) -> None:
    """Warns of questions that hold chat markup. `frame` is a prompt's text around its question."""
    added = tokenizer.added_tokens_decoder.values()
    own = [token.content for token in added if token.special and token.content in "".join(frame)]
    own += [after.strip() for after in frame[1:]]
    markup = re.compile("|".join([*(re.escape(m) for m in own if len(m) > 2), _CHAT_MARKUP]))
    if found := [mark for problem in problems if (mark := markup.search(problem.question))]:
        log.warning(
            "%s: %d questions already hold chat markup or a BOS, such as %r in %.60r, and the chat "
            "template wraps them again. To use them as they are, set data.chat_template=none",
            source,
            len(found),
            found[0][0],
            found[0].string,
        )


def warn_of_unshown_calls(problems: list[Problem], source: str, template: str | None) -> None:
    """Warns of prompts that hold tool calls, if the chat template never reads those."""
    calls = sum(any("tool_calls" in m for m in problem.messages) for problem in problems)
    if calls and "tool_calls" not in (template or ""):
        log.warning(
            "%s: %d prompts hold tool_calls, which the chat template leaves out: set "
            "data.chat_template to one that shows them",
            source,
            calls,
        )
