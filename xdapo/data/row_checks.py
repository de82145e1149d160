"""Finds rows that can be read, but probably not as their author meant, and warns of them."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from xdapo.config import Source
from xdapo.data.columns import normalize_name
from xdapo.data.golds import stated_result
from xdapo.data.messages import TEXT_ONLY
from xdapo.data.rows import Row, RowError, TableRow
from xdapo.data.shapes import ParsedRow

_BEFORE_QUESTION = re.compile(
    r"(?:context|passage|paragraph|article|document|fact|table|premise)s?|body|story|background"
    r"|scenario|stem|preamble|(?:question|problem)_(?:body|context|stem)|system(?:_prompt)?|tools"
    r"|instructions?"
)
_AFTER_QUESTION = re.compile(
    r"(?:answer_|multiple_?)?(?:choice|option)s?(?:_?[a-j\d])?|candidates|alternatives|endings"
    r"|op[a-e]|(?:answer|ending|distractor)_?[a-e\d]|mc\d_targets|[a-e]|hypothesis|starter_code"
    r"|question|problem|input|text"
)
_ONE_CHOICE = re.compile(r"(?:option|choice|answer|op)?[ _]?[a-j\d]", re.IGNORECASE)
_MEDIA = re.compile(r"(?:decoded_)?(?:image|img|video|audio)s?(?:_?(?:\d|urls?|paths?|bytes))?")
_PLACEHOLDER = re.compile(r"<\|?(?:image|img|video|audio)[\w ]{0,8}\|?>")
_WORD = re.compile(r"\w+")

# What JSON and Python make of LaTeX's commands where a backslash is single. A short command could
# also be a word after a tab or a line break, so it counts only between dollars.
_UNESCAPED = re.compile(
    r"[\a\b\f\v][a-z]{2}|\t(?:imes|ext(?:bf|it|rm)?\{|heta|riangle|frac|ilde|an[\\(^])"
    r"|\r(?:ight|angle|floor|ceil|ho\b)|\n(?:eq|abla|otin|leq|geq|ewline)\b"
    r"|(?P<short>\t(?:o|op|an|au)|\n(?:e|u|ot|eg|mid)|\rm)\b"
)
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DAMAGE = re.compile(
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d|-?\d[.,]\d+E\+\d\d|#(?:NAME\?|VALUE!|REF!|DIV/0!|N/A)"
)
_DATE_OR_TIME = re.compile(
    rf"(?:\d\d?([-/.])\d\d?\1(?:\d\d){{1,2}}|\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?[- ]{_MONTH}[- ]\d+"
    rf"|{_MONTH} \d\d?, \d{{4}}|\d\d?\. ?{_MONTH}|\d\d?月\d\d?日)(?:[ T][\d:]+)?"
    r"|\d+:\d\d:00(?: [AP]M)?"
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
        if (key := hash((text, parsed.answer, *_filled(row)))) in self._checked:
            return  # a file may hold each row 100 times
        self._checked.add(key)
        if isinstance(row, TableRow):
            self._check_cell(parsed, row.separator, place)
        golds = [
            value for name, value in parsed.parsed_columns.items() if name != parsed.question_column
        ]
        if shown := next(filter(None, map(_lost_backslash, [text, *_leaves(golds)])), None):
            advice = "In JSON and in Python, double each backslash"
            self._note(
                "seem to have lost a backslash of their LaTeX", place, f"{shown!r}. {advice}"
            )
        if media := [name for name in _filled(row) if _MEDIA.fullmatch(normalize_name(name))]:
            if _PLACEHOLDER.search(text) and not self._is_legacy:
                raise RowError(f"the question refers to the column {media[0]}, but {TEXT_ONLY}")
            if self._checks_columns:
                self._note(f"are asked without their column {media[0]}", place, TEXT_ONLY)
        if self._checks_columns and (unused := self._unused_columns(parsed, text)):
            kind = f"are asked without {', '.join(unused)}, which seems part of the question"
            advice = f"To ask with it, set data.prompt: {_suggest_prompt(row, parsed, unused)}"
            self._note(kind, place, advice)
        if parsed.messages and parsed.messages[-1]["role"] == "assistant":
            turn = parsed.messages[-1]["content"].strip()
            if parsed.answer and parsed.answer in (stated_result(turn), *_WORD.findall(turn)[-1:]):
                advice = "the response will continue it. To ask afresh, leave it out in data.prompt"
                self._note("end in an assistant's turn that gives the answer", place, advice)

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

    def _unused_columns(self, parsed: ParsedRow, text: str) -> list[str]:
        """Returns the columns whose names make them part of a question that lacks their text."""
        names = {
            name: plain
            for name in _filled(parsed.columns)
            if name not in parsed.parsed_columns
            and (
                _BEFORE_QUESTION.fullmatch(plain := normalize_name(name))
                or _AFTER_QUESTION.fullmatch(plain)
            )
            and not (self._source.question_column and plain in ("question", "problem", "text"))
        }
        if not {"a", "b"} <= {*names.values()}:  # a lone letter is no list of choices
            names = {name: plain for name, plain in names.items() if len(plain) > 1}
        asked, unused = _words(text) if names else "", set()
        for name, plain in names.items():
            parts = [_words(leaf) for leaf in _leaves(parsed.columns[name])]
            is_copy = plain == "text" and any(asked in part for part in parts)  # as for fine-tuning
            if not is_copy and any(part.strip() and part not in asked for part in parts):
                unused.add(name)
        # One choice may stand in the question by chance, but choices are asked together.
        lacks_choice = any(map(_ONE_CHOICE.fullmatch, unused))
        return [n for n in names if n in unused or (lacks_choice and _ONE_CHOICE.fullmatch(n))]


def _filled(row: Row) -> list[str]:
    return [name for name, value in row.items() if value not in (None, "", [], {}, "[]")]


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.lower()))} "


def _leaves(value: Any) -> Iterator[str]:
    """Yields the text of each value within lists and dicts, but for the roles of messages."""
    if isinstance(value, dict | list):
        for item in [value[k] for k in value if k != "role"] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield str(value)


def _lost_backslash(text: str) -> str | None:
    """Returns the text around the first LaTeX command that has become a control character."""
    dollars = end = 0
    for match in _UNESCAPED.finditer(text):
        dollars, end = dollars + text.count("$", end, match.start()), match.start()
        if not match["short"] or (dollars % 2 and "$" in text[end : end + 80]):
            return text[max(end - 10, 0) : end + 20]
    return None


def _suggest_prompt(row: Row, parsed: ParsedRow, unused: list[str]) -> str:
    """Returns the source of a function that asks the question with the unused columns."""
    column = parsed.question_column or ""
    question = "row" + "".join(
        f"[{k!r}]" for k in ([column] if column in row else column.split("."))
    )
    before = [name for name in unused if _BEFORE_QUESTION.fullmatch(normalize_name(name))]
    parts = [_as_text(row, name, parsed.answer) for name in before]
    if not parsed.is_text:
        key = "content" if "content" in str(parsed.parsed_columns)[:200] else "value"
        question += f"[-1][{key!r}]"
    parts += [
        question,
        *(_as_text(row, name, parsed.answer) for name in unused if name not in before),
    ]
    return f"c.Data(prompt=lambda row: '\\n\\n'.join([{', '.join(parts)}]))"


def _as_text(row: Row, name: str, gold: str) -> str:
    """Returns the source that shows a column. Choices get the labels that the gold refers to."""
    value, source = row[name], f"row[{name!r}]"
    if _ONE_CHOICE.fullmatch(name):
        return f"'{name[-1].upper()}. ' + str({source})"
    if isinstance(value, dict) and {"label", "text"} <= value.keys():  # as in ARC
        pairs = f"zip({source}['label'], {source}['text'])"
    elif not isinstance(value, list):
        return f"str({source})"
    elif gold in map(str, value) or not re.fullmatch(r"[A-Z\d]", gold):
        return f"*map(str, {source})"
    else:
        pairs = f"enumerate({source})" if gold.isdigit() else f"zip('ABCDEFGHIJKLMNOP', {source})"
    return f"*(f'{{label}}. {{text}}' for label, text in {pairs})"
