"""Finds the columns that seem part of a question that lacks them, and writes a `data.prompt`."""

import re

from xdapo.config import Source
from xdapo.data.columns import filled_columns, find_column, leaves, normalize_name
from xdapo.data.rows import Row
from xdapo.data.shapes import ParsedRow

_BEFORE_QUESTION = re.compile(
    r"(?:\w+_)?(?:context|passage|paragraph|premise)s?|(?:article|document|fact|table|sentence)s?"
    r"|body|story|background|scenario|stem|preamble|evidence|(?:db_)?schema|(?:pre|post)_text"
    r"|(?:question|problem)_(?:body|stem)|system(?:_prompt)?|tools|instructions?"
)
_CHOICES = re.compile(
    r"(?:answer_?|multiple_?|mc_?)?(?:choice|option)s?(?:_?(?:list|texts?|targets))?"
    r"|candidates|alternatives|endings|mc\d_targets"
)
_ONE_CHOICE = re.compile(r"(?:option|choice|answer|ending|op)_?[a-j\d]|[a-e]")
_AFTER_QUESTION = re.compile(
    rf"{_CHOICES.pattern}|{_ONE_CHOICE.pattern}|distractor_?\d|hypothesis|starter_code|nums"
    r"|question|problem|input|text"
)
_LABEL = re.compile(r"[A-Z\d]")
_LABEL_IN_QUESTION = re.compile(r"(?<!\w)(?:[Bb]|[12])(?:[):\]}]|\. )")
_TOKEN = re.compile(r"\w+|[-+<>=]")


def unused_columns(source: Source, parsed: ParsedRow, question: str) -> Row:
    """Returns the columns whose names make them part of a question that lacks their text."""
    columns = {k: v for k, v in parsed.columns.items() if k not in parsed.parsed_columns}
    outer, dot, inner = (parsed.question_column or "").partition(".")
    if dot and isinstance(beside := columns.pop(outer, None), dict):  # as in ARC's own files
        columns |= {f"{outer}.{name}": value for name, value in beside.items() if name != inner}
    names = {
        name: plain
        for name in filled_columns(columns)
        if (_BEFORE_QUESTION.fullmatch(plain := _plain(name)) or _AFTER_QUESTION.fullmatch(plain))
        and not (source.question_column and plain in ("question", "problem", "text"))
    }
    if not {"a", "b"} <= {*names.values()}:  # a lone letter is no list of choices
        names = {name: plain for name, plain in names.items() if len(plain) > 1}
    unused = {n for n in names if _is_missing(names[n], columns[n], question, parsed)}
    # One choice may stand in the question by chance, but choices are asked together.
    if unused & (choices := {name for name in names if _ONE_CHOICE.fullmatch(names[name])}):
        unused |= choices
    return {name: columns[name] for name in names if name in unused}


def _is_missing(name: str, value: object, question: str, parsed: ParsedRow) -> bool:
    texts, asked = list(leaves(value)), _tokens(question)
    if name == "text":  # data for fine-tuning has the whole exchange there
        whole = _tokens(" ".join(texts))
        if all(_tokens(part) in whole for part in parsed.messages[-1]["content"].split("\n\n")):
            return False
    # The choices may all stand in the question, and yet lack the labels that the gold refers to.
    is_label = _CHOICES.fullmatch(name) and _is_label(parsed.answer, value)
    if is_label and not _LABEL_IN_QUESTION.search(question):
        return True
    return any(part.strip() and part not in asked for part in map(_tokens, texts))


def _is_label(gold: str, choices: object) -> bool:
    """Returns whether the gold is a choice's letter or index, rather than its text."""
    return bool(_LABEL.fullmatch(gold)) and not (
        isinstance(choices, list) and gold in map(str, choices)
    )


def _plain(name: str) -> str:
    return normalize_name(name).rpartition(".")[2]


def _tokens(text: str) -> str:
    return f" {' '.join(_TOKEN.findall(text.lower()))} "


def suggest_prompt(row: Row, parsed: ParsedRow, unused: Row) -> str:
    """Returns the source of a function that asks the question with the unused columns."""
    column = parsed.question_column or ""
    asked, question = find_column(row, (normalize_name(column),))[1], [_lookup(row, column)]
    if isinstance(asked, list):
        key = "value" if "value" in asked[-1] else "content"
        question = [f"*(turn[{key!r}] for turn in {question[0]})"]
    elif _plain(column) == "instruction" and (given := find_column(row, ("input",))[0]):
        question += [] if given in unused else [f"str({_lookup(row, given)})"]
    shown = {n: _as_text(_lookup(row, n), _plain(n), v, parsed.answer) for n, v in unused.items()}
    before = [shown.pop(name) for name in unused if _BEFORE_QUESTION.fullmatch(_plain(name))]
    parts = ", ".join([*before, *question, *shown.values()])
    return f"c.Data(prompt=lambda row: '\\n\\n'.join([{parts}]))"


def _lookup(row: Row, name: str) -> str:
    return "row" + "".join(f"[{key!r}]" for key in ([name] if name in row else name.split(".")))


def _as_text(source: str, name: str, value: object, gold: str) -> str:
    """Returns the source that shows a column. Choices get the labels that the gold refers to."""
    if _ONE_CHOICE.fullmatch(name):
        return f"'{name[-1].upper()}. ' + str({source})"
    if isinstance(value, dict) and {"label", "text"} <= value.keys():  # as in ARC
        pairs = f"zip({source}['label'], {source}['text'])"
    elif isinstance(value, dict) and _CHOICES.fullmatch(name):  # as in MedQA
        pairs = f"{source}.items()"
    elif not isinstance(value, list):
        return f"str({source})"
    elif isinstance(value[0], dict) and {"label", "text"} <= value[0].keys():
        pairs = f"((choice['label'], choice['text']) for choice in {source})"
    elif not (_CHOICES.fullmatch(name) and _is_label(gold, value)):
        return f"*map(str, {source})"
    else:
        pairs = f"enumerate({source})" if gold.isdigit() else f"zip('ABCDEFGHIJKLMNOP', {source})"
    return f"*(f'{{label}}. {{text}}' for label, text in {pairs})"
