"""Reads the tags that reasoning models put around their thinking and their answer."""

import re

# Only the closing tag is looked for, since a chat template may have written the opening one.
_END_OF_THINKING = re.compile(
    r"</(?:\w{1,12}:)?(?i:think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷"
    r"|<\|end_of_thought\|>|<\|END_THINKING\|>|<channel\|>|<\|channel\|>final<\|message\|>"
)
# An answer that a stop string has ended may lack its closing tag.
ANSWER_TAGS = re.compile(
    r"<(?:final_)?answer>((?:[^<]++|<(?!/?(?:final_)?answer>))*+)(</(?:final_)?answer>|\Z)",
    re.IGNORECASE,
)


def after_thinking(response: str) -> str:
    """Returns what follows the last end of thinking, or the whole response if it has none."""
    return _END_OF_THINKING.split(response)[-1]
