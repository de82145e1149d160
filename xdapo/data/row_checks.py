"""Finds rows that can be read, but probably not as their author meant, and warns of them."""

import logging
import re
from typing import Any

from xdapo.config import Source
from xdapo.data.columns import filled_columns, leaves, normalize_name
from xdapo.data.golds import stated_result
from xdapo.data.messages import TEXT_ONLY
from xdapo.data.rows import Row, RowError, TableRow
from xdapo.data.shapes import ParsedRow
from xdapo.data.unused_columns import suggest_prompt, unused_columns

_MEDIA = re.compile(
    r"(?:decoded_)?(?:image|img|picture|video|audio)s?"
    r"(?:_?(?:\d|urls?|paths?|bytes|file(?:name)?s?))?"
)
_PLACEHOLDER = re.compile(r"<\|?(?:image|img|video|audio)[\w ]{0,8}\|?>")
_IMAGE_MARK = re.compile(r"<\|?image[\w ]{0,8}\|?>")  # the others are also HTML's tags
_WORD = re.compile(r"\w+")

# What JSON and Python make of LaTeX's commands where a backslash is single. A short command could
# also be a word after a tab or a line break, so it counts only between dollars.
_UNESCAPED = re.compile(
    r"[\a\b\f\v][a-z]{2}|\t(?:imes|ext(?:bf|it|rm)? ?\{|heta|riangle|frac|ilde|an[\\(^])"
    r"|\r(?:ight|angle|floor|ceil|ho\b)|\n(?:eq|abla|otin|leq|geq|ewline)\b"
    r"|(?P<short>\t(?:o|op|an|au)|\n(?:e(?![.)])|u|ot|eg|mid)|\rm)\b"
)
_CONTROL_THEN_LETTER = re.compile(r"[\a-\r][a-z]")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DAMAGE = re.compile(
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d|-?\d[.,]\d+E\+\d\d|#(?:NAME\?|VALUE!|REF!|DIV/0!|N/A)"
)
_DATE_OR_TIME = re.compile(
    rf"(?:\d\d?([-/.])\d\d?\1(?:\d\d){{1,2}}|\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?[- ]{_MONTH}[- ]\d+"
    rf"|{_MONTH} \d\d?, \d{{4}}|\d\d?\. ?{_MONTH}|\d\d?月\d\d?日)(?:[ T][\d:.]+Z?)?"
    rf"|\d+:\d\d:00(?: [AP]M)?|\d\d?-{_MONTH}|{_MONTH}-\d\d",
    re.IGNORECASE,
)
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}\Z)\d+,\d+")
_LOCAL_NUMBER = re.compile(r"-?\d{1,3}(?:[.\xa0\u202f]\d{3})+,\d+|[\d.,]+-|\([\d.]+\)")
_TOTAL = re.compile(r"\s*(?:(?:grand |sub)?totals?|sum|average):?\s*", re.IGNORECASE)

log = logging.getLogger(__name__)


class RowChecks:
    """Checks a source's rows, and then gives one warning for each kind of doubt."""

    def __init__(self, source: Source, are_episodes: bool, is_legacy: bool) -> None:
        self._source, self._is_legacy = source, is_legacy
        self._checks_columns = not (source.prompt or are_episodes)
        self._checked: set[int] = set()
        self._found: dict[str, tuple[int, str, str]] = {}  # by kind: count, first place, details

    def _note(self, kind: str, place: str, details: str) -> None:
        """Counts a row. `kind` continues "3 rows", and `details` are shown for the first."""
        count, place, details = self._found.get(kind, (0, place, details))
        self._found[kind] = count + 1, place, details

    def warn(self) -> None:
        for kind, (count, place, details) in self._found.items():
            log.warning(
                "%s: %d rows %s (the first at %s): %s",
                self._source.name,
                count,
                kind,
                place,
                details,
            )

    def check(self, row: Row, parsed: ParsedRow, place: str) -> None:
        """Notes the doubts about a row, or raises `RowError` if it cannot be right."""
        text = "\n\n".join(message["content"] for message in parsed.messages)
        if (key := hash((text, parsed.answer, *filled_columns(row)))) in self._checked:
            return  # a file may hold each row 100 times
        self._checked.add(key)
        if isinstance(row, TableRow):
            self._check_cell(parsed, row.separator, place)
        golds = [
            value for name, value in parsed.parsed_columns.items() if name != parsed.question_column
        ]
        if shown := next(filter(None, map(_lost_backslash, [text, *leaves(golds)])), None):
            advice = "In JSON and in Python, double each backslash"
            self._note(
                "seem to have lost a backslash of their LaTeX", place, f"{shown!r}. {advice}"
            )
        if media := [
            name for name in filled_columns(row) if _MEDIA.fullmatch(normalize_name(name))
        ]:
            if _PLACEHOLDER.search(text) and not self._is_legacy:
                raise RowError(f"the question refers to the column {media[0]}, but {TEXT_ONLY}")
            if self._checks_columns:
                self._note(f"are asked without their column {media[0]}", place, TEXT_ONLY)
        elif mark := _IMAGE_MARK.search(text):
            self._note("have a mark in place of an image", place, f"{mark[0]}; {TEXT_ONLY}")
        if self._checks_columns and (unused := unused_columns(self._source, parsed, text)):
            kind = f"are asked without {', '.join(unused)}, which seems part of the question"
            advice = f"To ask with it, set data.prompt: {suggest_prompt(row, parsed, unused)}"
            self._note(kind, place, advice)
        if parsed.messages and _gives_answer(parsed.messages[-1], parsed.answer):
            details = (
                "the response will continue it. To ask afresh, name another question_column, "
                "or leave the turn out in data.prompt"
            )
            self._note("end in an assistant's turn that gives the answer", place, details)

    def _check_cell(self, parsed: ParsedRow, separator: str, place: str) -> None:
        """Looks for an answer that a spreadsheet has changed, or made ambiguous."""
        answer, advice = parsed.answer, "format that column as text, and enter it again"
        if _SPREADSHEET_DAMAGE.fullmatch(answer):
            raise RowError(f"a spreadsheet seems to have turned the answer into {answer}: {advice}")
        # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
        if separator == ";" and _DECIMAL_COMMA.fullmatch(answer):
            raise RowError(
                f"the answer {answer} is ambiguous: write {answer.replace(',', '.')} for a "
                f"decimal, or {answer.replace(',', ', ')} for a list"
            )
        if _DATE_OR_TIME.fullmatch(answer):
            details = f"{answer}. If a spreadsheet made that of a fraction or a ratio, {advice}"
            self._note("have a date or a time as their answer", place, details)
        if _LOCAL_NUMBER.fullmatch(answer) or (
            separator != "," and _DECIMAL_COMMA.fullmatch(answer)
        ):
            details = f"{answer}. If it is a number, write it as in -1234.5"
            self._note("have an answer that may be a number in a local format", place, details)
        if _TOTAL.fullmatch(parsed.messages[-1]["content"] if parsed.messages else ""):
            self._note("seem to be a total, and no problem", place, "delete that row")


def _gives_answer(message: dict[str, Any], gold: str) -> bool:
    """Returns whether a message is the assistant's finished answer, and not just its start."""
    if message["role"] != "assistant":
        return False
    turn = message["content"].strip()
    if (result := stated_result(turn)) != turn and _WORD.search(result):
        return True
    words = [word.strip(".,!$*") for word in turn.split()]
    return bool(gold) and gold in (words if turn.endswith((".", "!")) else [turn, *words[-1:]])


def _lost_backslash(text: str) -> str | None:
    """Returns the text around the first LaTeX command that has become a control character."""
    if not _CONTROL_THEN_LETTER.search(text):  # far faster, and rules out most
        return None
    dollars = end = 0
    for match in _UNESCAPED.finditer(text):
        dollars, end = dollars + text.count("$", end, match.start()), match.start()
        if not match["short"] or (dollars % 2 and "$" in text[end : end + 80]):
            return text[max(end - 10, 0) : end + 20]
    return None
