"""Finds the answer that a response states. Every search takes time linear in its length."""

import re

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s{0,4}\{|\\.|[{}]", re.DOTALL)
_LABEL = re.compile(r"\banswer(?: is)?[*_ \t]{0,6}[:：]", re.IGNORECASE)  # noqa: RUF001
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]*)")
_FIRST_LINE = re.compile(r"[\s*_]*(?:(?:\\\[|\$\$)\s*)?([^\n]*)")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3}")
_LATEX_TEXT = re.compile(r"\\text\w{0,2}\{[^{}]*\}")
_BETWEEN_GUESSES = re.compile(r"(?:[ \t,;$]|\\[()]|\\text\{|\}|\\quad|or|and){0,40}")
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?"
)


def stated_answer(text: str) -> str | None:
    """The last of `\\boxed{x}`, `Answer: x` and `#### x`."""
    found = [item for find in (_last_boxes, _last_label, _last_hashes) if (item := find(text))]
    return max(found)[1] if found else None


def last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text)
    return numbers[-1].replace("$", "") if numbers else None


def _last_boxes(text: str) -> tuple[int, str] | None:
    """Boxes side by side are one answer, so that a row of guesses is not taken for its last."""
    boxes: list[tuple[int, int, int]] = []  # where each starts, its content starts, and it ends
    opened: list[re.Match[str]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0] == "}" and opened:
            if (opening := opened.pop())[0] != "{":
                boxes.append((opening.start(), opening.end(), token.end()))
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)
    if not boxes:
        return None
    row = [boxes.pop()]
    while boxes and boxes[-1][2] <= row[-1][0]:
        if not _BETWEEN_GUESSES.fullmatch(text, boxes[-1][2], row[-1][0]):
            break
        row.append(boxes.pop())
    contents = dict.fromkeys(text[start : end - 1].strip() for _, start, end in reversed(row))
    answer = ", ".join(filter(None, contents))
    return (row[0][0], answer) if answer else None


def _last_label(text: str) -> tuple[int, str] | None:
    labels = list(_LABEL.finditer(text))
    for label in reversed(labels[-2:]):  # the very last may have nothing after it
        line = _FIRST_LINE.match(text, label.end())
        if line and (answer := line[1].strip()):
            return label.start(), answer
    return None


def _last_hashes(text: str) -> tuple[int, str] | None:
    for match in reversed(list(_HASHES.finditer(text))):
        answer = match[1].strip()
        # With words after it, it is a Markdown heading.
        if answer and not _WORD.search(_LATEX_TEXT.sub("", answer)):
            return match.start(), answer
    return None
