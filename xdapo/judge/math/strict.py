"""The string match that scored the DAPO paper's runs, with its quirks. See docs/judging.md."""

import re

from xdapo.judge.protocol import TextJudger, right_or_wrong
from xdapo.types import Problem, Verdict

_TAIL_CHARACTERS = 300
_ANSWER_LINE = re.compile(r"answer\s*:\s*(.+)", re.IGNORECASE)
_UNITS = (
    r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits "
    r"cents degrees cm gm pounds meters meals edges students childrentickets multiples"
)
_MARKS = (
    r"\text{s} \text{.} \text{}^2 \text{}^3 \text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} "
    r'" \dots'
)
# Order matters: each is applied to what the ones before it left.
_EDITS = {
    **dict.fromkeys(("an ", "a "), ""),
    ".$": "$",
    **dict.fromkeys(("\\$", "\\ ", " "), ""),
    "mbox": "text",
    **dict.fromkeys((",\\text{and}", "\\text{and}"), ","),
    "\\text{m}": "\\text{}",
    **dict.fromkeys(f"{_UNITS} {_MARKS}".split(), ""),
}


class StrictJudger(TextJudger):
    """Compares the last `Answer: x` line with the gold, as normalised strings."""

    def accepts(self, problem: Problem) -> bool:
        gold = _canonical(problem.answer)
        return bool(gold) and _read(f"Answer: {problem.answer}") == gold

    async def judge(self, response: str, problem: Problem) -> Verdict:
        answer = _read(response)
        return right_or_wrong(bool(answer) and answer == _canonical(problem.answer), answer)


def _read(response: str) -> str:
    """Returns the normalised answer of the last `Answer:` line near the end, or ""."""
    lines = _ANSWER_LINE.findall(response[-_TAIL_CHARACTERS:])
    return _canonical(lines[-1]) if lines else ""


def _canonical(text: str) -> str:
    """Normalises an answer as the paper's code does."""
    text = text.rpartition("=")[2]
    for old, new in _EDITS.items():
        text = text.replace(old, new)
    if maths := re.search(r"\$.*?\$", text):
        text = maths[0]
    for command in ("text", "textbf", "overline"):
        text = re.sub(rf"\\{command}\{{(.*?)\}}", r"\1", text)
    # Not `find_boxes`: the paper's pattern runs to the last brace, whether or not it is the box's.
    text = re.sub(r"\\boxed\{(.*)\}", r"\1", text)
    text = re.sub(r"(?<=frac)([^{])(.)", r"{\1}{\2}", text)
    text = re.sub(r"(?<=sqrt)[^{]", r"{\g<0>}", text).replace("$", "")
    digits = text.replace(",", "")
    return (digits if digits.isdigit() else text).strip()
