"""Turns a row's gold answer into text, with its digits as they were written."""

import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from xdapo.data.rows import RowError, WrittenFloat
from xdapo.judge.math.boxes import find_boxes
from xdapo.judge.math.plain import LATEX_TEXT, plain_number, tidy

_GSM8K_ANSWER = re.compile(r"####[ \t]*(.*)")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![A-Za-z]) {0,4}(?:(\{)|(?=[-\w\\(]))")
_REST_OF_FORMULA = re.compile(r"((?:[^$\\\n]|\\[^\])\n])*+)(\$|\\[\])])?")
_CLOSING_ANSWER = re.compile(r"(?i:answer(?: is:?|:))[ \t]+(.+?)\.?\Z")
# Three words in a row, a run of a script that has no spaces, or a second line.
_PROSE = re.compile(r"(?<![\\\w])(?:[^\W\d_]{2,30}[,.]? ){2}[^\W\d_]{2}|[\u0e00-\ud7ff]{8}|\n")
_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_MOST_WORDS = 7  # of an answer that a response could repeat word for word
# What databases, data frames and spreadsheets write for no value. "None" can be an answer.
_NO_VALUE = re.compile(r"nan|NaN|NAN|NA|<NA>|\\N|(?i:null|#?n/a)")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_LIST_AS_TEXT = re.compile(
    rf"\[\s*+(?:(?:{_QUOTED.pattern})\s*+,?\s*+)++\]"
)  # NumPy's has no commas
_ESCAPE = re.compile(r"""\\(?:u(?![dD][89a-fA-F])([0-9a-fA-F]{4})|([\\'"]))""")


class NoAnswerError(RowError):
    """A row's gold answer is missing or empty."""


def read_golds(value: Any) -> tuple[str, tuple[str, ...]]:
    """Returns a gold answer's text. Of a list of several right answers, it also returns those."""
    items = value if isinstance(value, list) else [value]
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value.strip()):
        # Not Python's parser: a list that was typed has single backslashes, as in ['\frac12'].
        quoted = (item[1:-1] for item in _QUOTED.findall(value))
        items = [_ESCAPE.sub(lambda code: code[2] or chr(int(code[1], 16)), q) for q in quoted]
    golds = []
    for item in items:
        with suppress(NoAnswerError):
            golds.append(gold_text(str(item) if isinstance(item, bool) else item))
    if not golds:
        raise NoAnswerError("the answer is empty")
    if len(set(golds)) == 1:
        return golds[0], ()
    text = value.strip() if isinstance(value, str) else json.dumps(golds, ensure_ascii=False)
    return text, tuple(golds)


def gold_text(value: Any) -> str:
    """Returns a number or text as a gold answer. Of a GSM8K solution, that is what follows ####."""
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        value = ""
    if isinstance(value, float):
        value = value.exact if isinstance(value, WrittenFloat) else Decimal(repr(value))
    if isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < 1000:
        return format(value, "f")
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise RowError(f"the answer must be text or a number, not {value!r:.80}")
    text = str(value).strip()
    if worked := _GSM8K_ANSWER.search(text.rpartition("\n")[2]):
        text = worked[1]
    if not text:
        raise NoAnswerError("the answer is empty")
    return text


def stated_result(solution: str) -> str:
    """Returns a solution's last box, as in MATH, or its closing "The answer is x", or all of it."""
    if boxed := _last_box(solution):
        return boxed
    closing = _CLOSING_ANSWER.search(solution[-200:])
    return closing[1] if closing and not is_prose(closing[1]) else solution


def is_worked_out(answer: str) -> bool:
    """Returns whether this is a solution with one result, rather than a bare answer."""
    return is_prose(answer) and len(_BOX.findall(answer)) < 2


def is_prose(gold: str) -> bool:
    """Returns whether this reads as sentences, outside any `\\text{}`, rather than as a formula."""
    return "\\begin{" not in gold[:20] and bool(_PROSE.search(LATEX_TEXT.sub("", gold)))


def is_no_answer(gold: str) -> bool:
    """Returns whether this stands for a missing value, or has too many words ever to be matched."""
    if not gold or _NO_VALUE.fullmatch(gold):
        return True
    return is_prose(gold) and len(_WORD.findall(LATEX_TEXT.sub("", gold))) > _MOST_WORDS


def same_gold(one: str, other: str) -> bool:
    """Returns whether two golds are equal text, or one plain number in two spellings."""
    if one == other:
        return True
    number = plain_number(tidy(one))
    return number is not None and number == plain_number(tidy(other))


def _last_box(solution: str) -> str | None:
    """Returns the content of the last `\\boxed`, or None if there is none or it is never closed."""
    if not (boxes := list(_BOX.finditer(solution))):
        return None
    box = boxes[-1]
    if not box[1]:  # with no braces, as in `$\boxed \frac{1}{2}$`
        rest = _REST_OF_FORMULA.match(solution, box.end())
        assert rest
        formula = rest[1] if rest[2] else re.split(r"(?<!\{) (?=[A-Za-z]{2})", rest[1])[0]
        return formula.rstrip("., ")
    tail = solution[box.start() :]
    return next((found.content(tail) for found in find_boxes(tail) if found.start == 0), None)
