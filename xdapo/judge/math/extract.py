"""Finds the answer that a response states. Every search takes time linear in its length."""

import re
from typing import NamedTuple

from xdapo.judge.math.boxes import BRACE, Box, find_boxes
from xdapo.judge.math.hedges import NEAR, alternatives, is_denied, last_word
from xdapo.judge.math.plain import LATEX_TEXT, LONGEST_ANSWER, is_balanced, plain_digits, tidy
from xdapo.judge.math.tags import ANSWER_TAGS, after_thinking
from xdapo.judge.math.units import is_meaningful

# Patterns that scan a whole response start with a literal, which `re` finds many times faster.
_LABEL = re.compile(r"[Aa](?i:nswer(?<![a-z]answer)(?: is)?)[*_} \t]{0,6}[:\uff1a]")
_IN_PASSING = re.compile(r"(?i:\b(?:the|this|my|our|your)) answer\W*\Z")  # "check the answer:"
_CHECKING = re.compile(r"(?i:(?:check|verify|confirm|test)(?:ing)? \w+ (?:final )?answer)\W*\Z")
_OPENING_LABEL = re.compile(rf"(?:\\\w+\{{|[* ]){{0,6}}(?i:the )?(?i:final )?{_LABEL.pattern}")
_LEAD_IN = re.compile(r"[\s*_}]*(?:(?:\\\[|\$\$)\s*)?(?i:the (?:final )?answer is:? ?)?")
_SENTENCE_END = re.compile(r"\n|\Z|(?<!\.)\.[*_]{0,2} (?=[A-Z])(?!Or\b)")
_HASHES = re.compile(r"####(?<!#####)(?!#)[ \t]*([^\n]*)")
_NUMBERED_HEADING = re.compile(r"\d+[.)] +\S")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3}")
_OR = re.compile(r"(?<!hether )\b[Oo]r\b")
_MARKUP = re.compile(r"\\(?:text\w{0,2}|q?quad|[$()\[\] ,;!])|[$*{}]")
_NEGATION = re.compile(
    r"(?i:\b(?:not|never|cannot|except|than|at least|at most|anything but)|n't|\\neq?|≠)"
    r"(?: (?:be|equal|to|exactly))*$"
)
_LIST_SEPARATOR = re.compile(r"[,;]|\band\b")
_BARE_VALUE = re.compile(
    r"(?:(?i:maybe|perhaps) )?(?:[A-Z]|(?>\\[a-z]+|[\W\d_]|\b[a-z]\b)+(?: [a-z]+)?)"
)
_BETWEEN_GUESSES = re.compile(
    r"(?:[ \t,;$]|\\[()]|\\text\{|\}|\\quad|and){0,40}|[^\n.]{0,20}\bor\b[^\n.]{0,20}"
)
_NAME = r"(?:[A-Za-z]|\\[a-z]{2,7})(?:_\{?\w\}?)?"
_SPACING = r"(?:[\s$*]|\\[()\[\] ,;]|\\q?quad|\\text\{|\}|(?<=\n)- ){0,20}+"
# What joins the values of one answer, as in `x = \boxed{3} and x = \boxed{-8}`.
_BETWEEN_VALUES = re.compile(
    rf"{_SPACING}(?P<link>[,;]?{_SPACING}(?:and(?: also| the other(?: \w+)? is)?|or)|[,;])?"
    rf"{_SPACING}(?:(?P<name>{_NAME}) ?= ?{_SPACING})?"
)
_NAME_BEFORE = re.compile(rf"(?<![\w\\])({_NAME}) ?= ?\$?\Z")
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\\[dt]?frac\{\d+\}\{\d+\}"
    r"|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?)"
)


class _Statement(NamedTuple):
    """A place where a response states an answer: a box, an `Answer:` label or a `####` line."""

    start: int
    end: int
    answer: str


def read_answer(response: str, extract: str) -> str:
    """Returns a response's tidied answer, or "" if it has none.

    `extract` is "stated" or "last_number". Text too long to be an answer is cut short.
    """
    find_answer = stated_answer if extract == "stated" else last_number
    answer = find_answer(after_thinking(response)) or ""
    if len(answer) <= 2 * LONGEST_ANSWER:
        answer = tidy(answer)
    return answer if len(answer) <= LONGEST_ANSWER else answer[:LONGEST_ANSWER] + "..."


def stated_answer(text: str) -> str | None:
    """Returns the x of the last `\\boxed{x}`, `Answer: x`, `#### x` or `<answer>x</answer>`.

    It returns None if there is none, or if the text takes it back.
    """
    if "<" in text:
        text = ANSWER_TAGS.sub(_as_statement, text)
    labels = _labels(text)[-2:]
    found = list(labels)
    if "####" in text and (hashes := _last_hashes(text)):
        found.append(hashes)
    lines = list(found)
    if "box" in text and (boxes := _last_boxes(text)):
        found = [other for other in found if not boxes.start < other.start < boxes.end]
        label = next((one for one in labels if one.start < boxes.start < one.end), None)
        found.append(boxes._replace(answer=_with_rivals(text, boxes, label)))
    found.sort()
    if len(found) > 1 and found[-1] in labels and _repeats(found[-1].answer, found[-2].answer):
        found.pop()
    if not found or not found[-1].answer:
        return None
    answer, after = found[-1].answer, text[found[-1].end :]
    if after and found[-1] in lines:
        answer = _joined(answer, alternatives("", answer, after))
    return last_word(answer, after)


def last_number(text: str) -> str | None:
    """Returns the last integer, decimal or simple fraction in a text, or else None."""
    numbers = _NUMBER.findall(plain_digits(text))
    return numbers[-1].replace("$", "") if numbers else None


def _as_statement(tags: re.Match[str]) -> str:
    """Rewrites `<answer>x</answer>` as a box, or as a label if x is a sentence."""
    content, is_closed = tags[1].strip(), bool(tags[2])
    if not content or find_boxes(content) or _LABEL.search(content):
        return f"\n{content}\n"
    if is_balanced(content) and not _has_words(content):
        return f"\\boxed{{{content}}}"
    return f"\nAnswer: {' '.join(content.split())}\n" if is_closed else content


def _with_rivals(text: str, box: _Statement, label: _Statement | None) -> str:
    """Returns a box's answer with the other guesses that stand beside it, or "" if it is denied."""
    before, after = text[max(box.start - NEAR, 0) : box.start], text[box.end : box.end + NEAR]
    others = alternatives(before, box.answer, after)
    is_only_respelt = others and not any(others.values())
    if label and not is_only_respelt and _is_qualified(text, box, label):
        return label.answer.replace("\\boxed", "")
    if is_denied(before):
        return ""
    return _joined(box.answer, others)


def _joined(answer: str, others: dict[str, bool]) -> str:
    """Returns an answer and those of its alternatives that are rivals, as one list of guesses."""
    return " or ".join([answer, *(value for value, is_rival in others.items() if is_rival)])


def _is_qualified(text: str, box: _Statement, label: _Statement) -> bool:
    """Returns whether a label's sentence denies its box, or sets other guesses beside it."""
    sides = _LABEL.sub("", text[label.start : box.start], count=1), text[box.end : label.end]
    before, after = (" ".join(_MARKUP.sub(" ", side).split()) for side in sides)
    for side, nearest in ((before, -1), (after, 0)):
        # An `or` further off, with no number about, is prose: "the red or blue balls number ..."
        parts = _OR.split(side)
        if len(parts) > 1 and (len(parts[nearest].split()) < 3 or re.search(r"\d", side)):
            return True
    neighbours = _neighbours(before[-NEAR:], after[:NEAR])
    rivals = (one for one in neighbours if one != box.answer and re.search(r"\w", one))
    return bool(_NEGATION.search(before[-NEAR:])) or any(map(_BARE_VALUE.fullmatch, rivals))


def _neighbours(before: str, after: str) -> list[str]:
    """Returns the items just before and after a box, were it an item of a list."""
    earlier, later = _LIST_SEPARATOR.split(before), _LIST_SEPARATOR.split(after)
    if not re.fullmatch(r"[\d. ]*", earlier[-1]):  # the box ends a clause, as in `so x =`
        earlier = []
    if len(later[0].split()) > 1:  # it begins one
        later = []
    elif not re.match(r"\d", later[0]):  # its unit
        del later[0]
    return [next(filter(None, map(str.strip, side)), "") for side in (earlier[::-1], later)]


def _repeats(sentence: str, answer: str) -> bool:
    """Returns whether a sentence only puts an already stated number into words."""
    if max(len(sentence), len(answer)) > NEAR or not _WORD.search(sentence):
        return False
    sentence, answer = (
        re.sub(r"(?<=\d),(?=\d{3})|\*\*|\\[()]", "", tidy(text)) for text in (sentence, answer)
    )
    before, found, after = f"{sentence} ".replace(", ", " ").partition(f" {answer} ")
    words = f"{before} {after}".split()
    return bool(found and re.search(r"\d", answer)) and all(map(_is_neutral, words))


def _is_neutral(word: str) -> bool:
    """Returns whether a word leaves the value of a number beside it unchanged."""
    if word in ("a", "A", "I", "is"):
        return True
    is_word = re.fullmatch(r"[A-Za-z]{2,}(?:'s)?", word) and word not in ("squared", "cubed", "pi")
    return bool(is_word) and not is_meaningful(word)


def _without_label(content: str) -> str:
    """Removes a label from the start of a box's content, as in `\\boxed{Answer: 5}`."""
    label = _OPENING_LABEL.match(content)
    return _without_stray_braces(content[label.end() :]) if label else content


def _without_stray_braces(answer: str) -> str:
    """Removes the braces that close a group around the label, as in `\\text{Answer: 5}`."""
    depth = 0

    def blank_if_stray(token: re.Match[str]) -> str:
        nonlocal depth
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            if not depth:
                return " "
            depth -= 1
        return token[0]

    if "}" in answer:
        answer = BRACE.sub(blank_if_stray, answer)
    return answer.strip()


def _last_boxes(text: str) -> _Statement | None:
    """Returns the answer in the last box, joined with those of the boxes right beside it.

    Otherwise a row of guesses would be taken for its last one.
    """
    boxes = find_boxes(text)
    if not boxes:
        return None
    row = [boxes.pop()]  # from right to left
    while boxes and boxes[-1].end <= row[-1].start and _are_joined(text, boxes[-1], row[-1]):
        row.append(boxes.pop())
    contents = [_without_label(box.content(text)) for box in reversed(row)]
    if len(row) > 1:
        names = [_name(text, box) for box in reversed(row)]
        if all(names) and len(set(names)) > 1:
            contents = [f"{name}={value}" for name, value in zip(names, contents, strict=True)]
    answer = ", ".join(filter(None, dict.fromkeys(contents)))
    return _Statement(row[-1].start, row[0].end, answer) if answer else None


def _are_joined(text: str, one: Box, other: Box) -> bool:
    """Returns whether two boxes are guesses in a row, or the values of one answer."""
    if _BETWEEN_GUESSES.fullmatch(text, one.end, other.start):
        return True
    between = _BETWEEN_VALUES.fullmatch(text, one.end, other.start)
    if not between:
        return False
    first, second = _name(text, one), _name(text, other)
    are_numbered = first != second and first.partition("_")[0] == second.partition("_")[0]
    return bool(between["link"]) or are_numbered


def _name(text: str, box: Box) -> str:
    """Returns the x of `x = \\boxed{3}`, or "" if the box follows no name."""
    name = _NAME_BEFORE.search(text, max(box.start - 20, 0), box.start)
    return name[1] if name else ""


def _labels(text: str) -> list[_Statement]:
    """Returns every `Answer: x`, where x is the rest of the sentence, further labels included."""
    labels, position = [], 0
    while label := _LABEL.search(text, position):
        lead_in = _LEAD_IN.match(text, label.end())
        assert lead_in
        if _LABEL.match(text, lead_in.end()):  # a heading above the real label
            position = lead_in.end()
            continue
        end = _SENTENCE_END.search(text, lead_in.end())
        assert end
        position = end.start()
        answer = _without_stray_braces(text[lead_in.end() : position])
        if answer and (answer.isdigit() or not _is_in_passing(text, label, answer)):
            labels.append(_Statement(label.start(), position, answer))
    return labels


def _is_in_passing(text: str, label: re.Match[str], answer: str) -> bool:
    """Returns whether prose follows "the answer:", or a calculation "check the answer:"."""
    phrase = text[max(label.start() - 24, 0) : label.end()]
    if _CHECKING.search(phrase) and "=" in answer:
        return True
    return bool(_IN_PASSING.search(phrase)) and _has_words(answer)


def _last_hashes(text: str) -> _Statement | None:
    """Returns the last `#### x` that is GSM8K's form of answer, and not a Markdown heading."""
    for match in reversed(list(_HASHES.finditer(text))):
        answer = match[1].strip()
        is_heading = _has_words(answer) or _NUMBERED_HEADING.match(answer)
        if answer and not is_heading:
            return _Statement(*match.span(), answer)
    return None


def _has_words(answer: str) -> bool:
    """Returns whether an answer holds words, of any script, outside `\\text{...}`."""
    maths = LATEX_TEXT.sub("", answer)
    return bool(_WORD.search(maths)) or any(c.isalpha() and c > "\u0400" for c in maths)
