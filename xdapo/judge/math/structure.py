"""Reads a normalised answer as a list of items: values, tuples and intervals, named or not."""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from xdapo.judge.math.notation import WORD, enclosed, outline, split
from xdapo.judge.math.units import is_meaningful, is_word, split_unit

RELATION = "[<>≤≥≠]"
_GREEK = (
    r"\\(?:alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|tau|phi|varphi|omega|ell)\b"
    r"|[\u03b1-\u03c9]"
)
_VARIABLE = rf"(?:{WORD}?[A-Za-df-z]|{_GREEK}) ?(?:_\{{[^{{}}]*\}})?"
NAME = (
    rf"(?:(?:\\(?:angle|triangle) ?)?(?:{_VARIABLE}|[A-Z]{{2,4}}|e)(?:'{{1,3}}|\^\{{-1\}})? ?"
    r"(?:\([\w, ]*\))?|\\(?:vec|overline|overrightarrow|bar|hat)\{\w+\})"
)
_LABEL = re.compile(rf"({NAME}|\( ?{NAME}(?: ?, ?{NAME})+ ?\)) ?[=∈≈] ?(.+)")
# A length, an area, a chance or a function's value. `|x| = 6` is an equation still to be solved.
_MEASURE = (
    rf"(?:\|\|? ?(?![xy] ?\|){NAME}(?: ?[-+] ?{NAME})? ?\|\|?|\[[A-Z]{{3,}}\]|m ?\\angle ?\w+"
    r"|[PE] ?[(\[][^()\[\]]+[)\]]|S_\{[^{}]*(?:\{[^{}]*\}[^{}]*)?\}"
    rf"|\\(?:sin|cos|tan|cot|det) ?(?:{NAME}|\( ?{NAME} ?\))|{NAME})"
)
_QUANTITY = re.compile(
    rf"(?:\\frac\{{({_MEASURE})\}}\{{({_MEASURE})\}}|({_MEASURE})(?: ?[/:] ?({_MEASURE}))?"
    r"|((?:\\(?:vec|overrightarrow)\{\w+\}|\|?[A-Z]{2}\|?) ?\\cdot ?"
    r"(?:\\(?:vec|overrightarrow)\{\w+\}|\|?[A-Z]{2}\|?))) ?= ?(?P<value>.+)"
)
_LETTER = re.compile(rf"(?<![\\{WORD}A-Za-z])[A-Za-df-z]")
_WORDED_LABEL = re.compile(
    rf"((?:{WORD}?[A-Za-z]++ ?){{1,5}}?) ?(?:[=:]|(?<= ){WORD}?(?:is|are) ) ?(.+)"
)
SEPARATOR = r"[,;] ?(?:(?:and|or)\b)?|\b(?:and|or)\b"
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\S)")
_SET_BUILDER = re.compile(rf"{_VARIABLE} ?(?:∈ ?\\mathbb\{{R\}} ?)?[|:](.+)")
_SYSTEM = re.compile(r"\\begin\{cases\}([^&]*)\\end\{cases\}")
_ALL_REALS = re.compile(r"\\mathbb\{R\}|(?i:(?:all|any) real(?:s| numbers?))")
_ALL_BUT_ONE = re.compile(r"\\mathbb\{R\} ?[-\N{SET MINUS}] ?\\\{([^,±]+)\\\}")
_NOTHING = re.compile(r"(?i)no (?:real )?(?:solution|root)s?|(?:the )?empty set")
_MOST_SIGNS = 4


class Item(NamedTuple):
    """One member of an answer's list, such as the `x = 2` of `x = 2 or x = 3`."""

    value: str
    name: str = ""  # the `x` of `x = 2`, `x ∈ [0, 1]` or `x < 2`
    written: str = ""  # name and all, for comparing it as an equation or inequality
    is_range: bool = False  # known not to be a pair of coordinates


def join_thousands(text: str, *, if_in_doubt: bool) -> str:
    """Removes the commas that separate thousands.

    `1,000` is one number anywhere. `1,200` is two within brackets, and elsewhere it is one only
    with `if_in_doubt`.
    """
    outer = outline(text)

    def joined(number: re.Match[str]) -> str:
        is_one = ",0" in number[0] or (if_in_doubt and outer[number.start()] != "\0")
        return number[0].replace(",", "") if is_one else number[0]

    return _THOUSANDS.sub(joined, text)


def read_items(text: str) -> list[Item]:
    """Splits an answer into its items. Sets and `±` are expanded, and inequalities made ranges."""
    if system := _SYSTEM.fullmatch(text):
        text = ",".join(filter(None, split(system[1], r"\\\\")))
    rows = [split(row, ",") for row in split(text, ";")]
    if len(rows) > 1 and all(len(row) > 1 for row in rows) and "=" not in text:
        return [Item(f"({','.join(row)})") for row in rows]
    parts = split(text, SEPARATOR)
    items = [item for part in parts for item in _read_part(part, is_alone=len(parts) == 1)]
    if len(split(text, r"\band\b")) == len(items) == 2:
        items = _intersected(*items)
    return _solutions(items)


def _read_part(text: str, *, is_alone: bool) -> Iterator[Item]:
    """Yields the items of the text between two separators. `is_alone`: there is no other part."""
    name, value = _split_name(text)
    pieces = split(value, "\N{UNION}")
    for piece in pieces:
        brackets, inner = enclosed(piece)
        if brackets == "{}" and (builder := _SET_BUILDER.fullmatch(inner)):
            condition = re.sub(r"(?<!\d),|,(?!\d{3})", " and ", builder[1])
            yield from (i._replace(name=name) for i in read_items(condition.strip()))
        elif brackets == "{}" and inner and (is_alone or len(pieces) > 1):
            for member in split(inner, ","):
                member_name, member = _split_name(member)
                yield from (Item(signed, member_name or name) for signed in _with_each_sign(member))
        elif ranges := _ranges(piece, name):
            yield from (item._replace(written=text if len(ranges) == 1 else "") for item in ranges)
        else:
            is_range = len(pieces) > 1 or ("∈" in text and not name.startswith("("))
            for signed in _with_each_sign(piece):
                written = f"{name}={signed}" if name else signed
                yield Item(signed, name, "" if is_range else written, is_range)


def _split_name(text: str) -> tuple[str, str]:
    """Splits `x = 2` or `area is 2` into a name and a value. With no name, the first is ""."""
    if label := _LABEL.fullmatch(text):
        return re.sub(f"[ {WORD}]", "", label[1]), label[2]
    if (label := _QUANTITY.fullmatch(text)) and not _LETTER.search(split_unit(label["value"])[0]):
        name = re.sub(f"[ {WORD}]", "", "/".join(filter(None, label.groups()[:-1])))
        return re.sub(r"\|([A-Z]{2})\||^m(?=\\angle)", r"\1", name), label["value"]
    if label := _WORDED_LABEL.fullmatch(text):
        words = label[1].split()
        if any(map(is_word, words)) and not any(map(is_meaningful, words)):
            return label[1].replace(WORD, "").strip().lower(), _split_name(label[2])[1]
    return "", r"\{\}" if _NOTHING.fullmatch(text.replace(WORD, "")) else text


def _with_each_sign(text: str) -> list[str]:
    """Expands each `±`. The signs vary independently, unless a `∓` ties them together."""
    if "∓" in text:
        return [text.replace("±", one).replace("∓", other) for one, other in ("+-", "-+")]
    first, *others = text.split("±")
    if len(others) > _MOST_SIGNS or enclosed(text)[0] == "{}":
        return [text]
    return [
        first + "".join(sign + other for sign, other in zip(signs, others, strict=True))
        for signs in product("+-", repeat=len(others))
    ]


def _ranges(text: str, name: str) -> list[Item]:
    """Returns the intervals of an inequality in one variable, or of a named set of reals."""
    if _ALL_REALS.fullmatch(text.replace(WORD, "")):
        return [_interval(name)]
    if hole := _ALL_BUT_ONE.fullmatch(text):
        return [_interval(name, high=hole[1]), _interval(name, low=hole[1])]
    sides, signs = ascending(text)
    variables = [index for index, side in enumerate(sides) if re.fullmatch(_VARIABLE, side)]
    if signs == "≠" and variables == [0] and "±" not in text:
        return [_interval(sides[0], high=sides[1]), _interval(sides[0], low=sides[1])]
    if re.fullmatch("[<≤]{2}", signs) and 1 in variables:
        return [_interval(sides[1], sides[0], sides[2], signs)]
    if signs in ("<", "≤") and variables == [0]:
        return [_interval(sides[0], high=sides[1], signs="<" + signs)]
    if signs in ("<", "≤") and variables == [1]:
        return [_interval(sides[1], low=sides[0], signs=signs + "<")]
    return []


def _interval(name: str, low: str = r"-\infty", high: str = r"\infty", signs: str = "<<") -> Item:
    opening = "[" if signs[0] == "≤" else "("
    closing = "]" if signs[1] == "≤" else ")"
    return Item(f"{opening}{low},{high}{closing}", re.sub(f"[ {WORD}]", "", name), is_range=True)


def ascending(text: str) -> tuple[list[str], str]:
    """Returns the sides and signs of an inequality, turned so that `a > b` reads `b < a`."""
    sides, signs = split(text, RELATION), "".join(re.findall(RELATION, outline(text)))
    if re.fullmatch("[>≥]+", signs):
        return sides[::-1], signs[::-1].replace(">", "<").replace("≥", "≤")
    return sides, signs


def _intersected(one: Item, other: Item) -> list[Item]:
    """Merges `x > 1 and x < 2` into one interval. Other pairs are returned as they are."""
    for lower, upper in ((one, other), (other, one)):
        start, end = lower.value.removesuffix(r",\infty)"), upper.value.removeprefix(r"(-\infty,")
        if start != lower.value and end != upper.value and one.name and one.name == other.name:
            return [Item(f"{start},{end}", one.name, is_range=True)]
    return [one, other]


def _solutions(items: list[Item]) -> list[Item]:
    """Groups `x=1, y=2 or x=3, y=4` into two pairs, so that their halves cannot be swapped."""
    names = sorted({item.name for item in items})
    if not 1 < len(names) < len(items) or "" in names:
        return items
    groups = [items[start : start + len(names)] for start in range(0, len(items), len(names))]
    if any(sorted(item.name for item in group) != names for group in groups):
        return items
    values = ({item.name: item.value for item in group} for group in groups)
    return [Item(f"({','.join(v[n] for n in names)})", f"({','.join(names)})") for v in values]
