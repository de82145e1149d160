"""Decides whether an answer says what the gold says, item by item, down to single expressions.

Arguments are always (answer, gold), since some rules are not symmetric. In locals, `given` is a
piece of the answer, and `wanted` the same piece of the gold.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from xdapo.judge.math import algebra
from xdapo.judge.math.choices import read_choice, same_letters
from xdapo.judge.math.notation import WORD, enclosed, is_pronounceable, normalise, split, wording
from xdapo.judge.math.plain import plain_number
from xdapo.judge.math.structure import NAME, Item, ascending, join_thousands, read_items
from xdapo.judge.math.units import split_unit

T = TypeVar("T")

_CLOCK = re.compile(r"(?:[01]?\d|2[0-4])(?: ?: ?[0-5]\d){1,2}")
_MATRIX = re.compile(
    r"[(\[]? ?\\begin\{([pb]?matrix|array)\}(?:\{[lcr]+\})?(.*)\\end\{\1\} ?[)\]]?"
)
# The `m + n` that a question asks for.
_NAMES = re.compile(rf"{NAME}(?: ?(?:[-+/]|\\cdot|\\times)? ?{NAME}){{0,5}}")
_ROOT = re.compile(r"([kmrtxyz]|\\lambda)_\{\d\}")  # and not `a_1`, which is a sequence's term
_CALL = re.compile(r"(.+)\(([a-z](?:,[a-z])*)\)")
_KIND = r"(?:(?:arbitrary|real|positive|natural|integer|constant|number)s? ?)"
# The ways of saying that a letter is free, such as `for all x` or `, k ∈ Z`.
_FREE_LETTER = re.compile(
    rf"(?:,? ?\(?(?:for (?:all|any|some|every)|where) {_KIND}*|, ?(?=. ?∈)| \((?=. ?∈))([A-Za-z])"
    rf"(?: ?(?:∈|in) ?\\mathbb\{{[RZN]\}}(?:\^\{{?[+*]\}}?)?| is (?:an?|any|some) {_KIND}+)? ?\)?$"
)


def equivalent(answer: str, gold: str) -> bool:
    """Returns whether a tidied answer equals the tidied gold. It may take any time."""
    return equivalent_normalised(normalise(answer), normalise(gold))


def equivalent_normalised(answer: str, gold: str) -> bool:
    """Returns whether an answer equals the gold, once both have been through `normalise`."""
    # A gold has one reading, or its groups of digits would pass for it.
    gold = join_thousands(gold, if_in_doubt=True)
    readings = dict.fromkeys(join_thousands(answer, if_in_doubt=joins) for joins in (True, False))
    if any(_same_answer(reading, gold) for reading in readings):
        return True
    spellings = split(answer, r",? ?\bor\b")  # `(2, 5) or 2 < x < 5`
    return len(spellings) > 1 and all(equivalent_normalised(one, gold) for one in spellings)


def _same_answer(answer: str, gold: str) -> bool:
    """Compares two normalised answers, each of which may be a list with a stated domain."""
    if wording(answer) == wording(gold):
        return bool(wording(gold))
    if same_letters(answer, gold):
        return True
    given_choice, choice = read_choice(answer), read_choice(gold)
    if given_choice and choice and choice[0] and not (given_choice[1] and choice[1]):
        return given_choice[0] == choice[0]  # an option's text may look like a list
    (answer, given_domain), (gold, domain) = _split_domain(answer), _split_domain(gold)
    if given_domain and domain and given_domain != domain:
        return False
    for given, wanted in ("cC", "Cc"):  # an arbitrary constant
        is_swapped = not _has_letter(gold, given) and not _has_letter(answer, wanted)
        if is_swapped and re.search(rf"\b{wanted}\b|\d{wanted}", gold) and _has_letter(gold, "x"):
            answer = _rename(answer, {given: wanted})
    is_set = "{}" in (enclosed(answer)[0], enclosed(gold)[0])
    return _same_list(read_items(answer), read_items(gold), is_set)


def _split_domain(text: str) -> tuple[str, str]:
    """Splits `f(x) = x + c` from `, where c is an integer`, and names that domain."""
    found = _FREE_LETTER.search(text.replace(WORD, ""))
    if not found or not _has_letter(found.string[: found.start()], found[1]):
        return text, ""
    is_whole = re.search(r"integer|natural|\{[ZN]\}", found[0])
    is_positive = re.search(r"positive|natural|\{N\}|[+*]", found[0])
    domain = ("positive " if is_positive else "") + ("integers" if is_whole else "reals")
    rest = found.string[: found.start()]
    # In `x > 0, x ∈ Z` the domain is part of the answer.
    return (text, "") if domain != "reals" and ascending(rest)[1] else (rest, domain)


def _has_letter(text: str, letter: str) -> bool:
    return _rename(text, {letter: ""}) != text


def _rename(text: str, letters: dict[str, str]) -> str:
    """Replaces single-letter variables, and leaves commands and words alone."""
    return re.sub(rf"[\\{WORD}][A-Za-z]+|[A-Za-z]{{4,}}|.", lambda m: letters.get(m[0], m[0]), text)


def _same_list(answer: list[Item], gold: list[Item], is_set: bool) -> bool:
    """Compares two lists of items, in any order unless only order says which is which."""
    if len(answer) != len(gold):
        is_respelt = len({item.value for item in answer if not item.name}) == len(answer)
        if len(gold) == 1 and is_respelt and all(_same_item(item, gold[0]) for item in answer):
            return True  # `3/2 or 1.5`
        if len(gold) == 1 and not is_set and (values := _as_tuple(answer, gold[0])):
            return _same_value(values, gold[0].value)
        if len(answer) == 1 and not is_set and (values := _as_tuple(gold, answer[0])):
            return _same_value(answer[0].value, values)
        return False
    # Only order says which is which in `1, 2` for `x = 1, y = 2`. Roots `x_1, x_2` have none.
    roles = {re.sub(r"_\{\d\}", "", item.name) or split_unit(item.value)[1] for item in gold}
    is_unnamed = not any(item.name or split_unit(item.value)[1] for item in answer)
    if len(roles - {""}) > 1 and is_unnamed:
        return all(map(_same_item, answer, gold))
    return _in_any_order(_as_roots(answer), _as_roots(gold), _same_item)


def _as_roots(items: list[Item]) -> list[Item]:
    """Drops the numbers of `x_1 = 3, x_2 = -8`, which only count the roots of one equation."""
    names = [_ROOT.fullmatch(item.name) for item in items]
    letters = {name[1] if name else "" for name in names}
    if len(items) < 2 or len(letters) > 1 or "" in letters:
        return items
    return [item._replace(name=min(letters)) for item in items]


def _in_any_order(answer: Sequence[T], gold: Sequence[T], same: Callable[[T, T], bool]) -> bool:
    unmatched = list(answer)
    for wanted in gold:
        found = next((index for index, item in enumerate(unmatched) if same(item, wanted)), None)
        if found is None:
            return False
        del unmatched[found]
    return not unmatched


def _as_tuple(items: list[Item], other: Item) -> str | None:
    """Writes `x = 1, y = 2` or `1, 2, 3` as a tuple, or returns None if `other` cannot be it."""
    if any(item.is_range for item in (*items, other)) or not enclosed(other.value)[0]:
        return None
    names, values = [item.name for item in items], [item.value for item in items]
    if not any(names):
        low, high = map(plain_number, values[:2])
        if len(values) == 2 and (low is None or high is None or low < high):
            return None  # `(1, 2)` may be an interval
    elif len(set(names) - {""}) < len(names):
        return None
    elif other.name.startswith("(") or set(names) <= set("abcxyz"):
        order = split(other.name[1:-1], ",") if other.name.startswith("(") else sorted(names)
        if sorted(order) != sorted(names):
            return None
        values = [values[names.index(name)] for name in order]
    return f"({','.join(values)})"


def _same_item(answer: Item, gold: Item) -> bool:
    """Compares two items by value if their names agree, or else as equations."""
    value, names = answer.value, {answer.name, gold.name}
    given_call, call = _CALL.fullmatch(answer.name), _CALL.fullmatch(gold.name)
    if given_call and call and given_call[1] == call[1] and len(given_call[2]) == len(call[2]):
        letters = dict(zip(given_call[2].split(","), call[2].split(","), strict=True))
        if not any(_has_letter(value, new) for new in letters.values() if new not in letters):
            value, names = _rename(value, letters), {gold.name}  # `f(n) = 2n` is `f(x) = 2x`
    elif (given_call or call) and "y" in names:
        names.remove("y")
    elif gold.name and not answer.name and _NAMES.fullmatch(other := split(value, "=")[0]):
        names.add(other if other != value else "")  # `x + y = 7` does not say `x = 7`
    if len(names - {""}) < 2 and _same_value(value, gold.value):
        return True
    return _same_relation(answer.written, gold)


def _same_relation(answer: str, gold: Item) -> bool:
    """Compares equations or inequalities, whichever side their terms are on."""
    if gold.name and algebra.count_variables(*split(gold.written, "[=<>≤≥≠]")) < 2:
        return False  # `2x = 10` is the question to which `x = 5` is the answer
    (given, given_signs), (wanted, signs) = ascending(answer), ascending(gold.written)
    if not signs and not given_signs:
        given, wanted = split(answer, "="), split(gold.written, "=")
        if len(given) == 1 and _has_letter(answer, "x") and not _has_letter(answer, "y"):
            given = ["y", answer]
    if given_signs != signs or not len(given) == len(wanted) > 1:
        return False
    if len(wanted) > 2:
        return all(map(algebra.same_expression, given, wanted))
    return algebra.same_relation(given, wanted, is_directed=signs in ("<", "≤"))


def _same_value(answer: str, gold: str) -> bool:
    """Compares two values without names: choices, bracketed structures or quantities."""
    if wording(answer) == wording(gold):
        return bool(wording(gold))
    answer, gold = (re.sub(r"(?<=\S) ?≈ ?-?\d+\.\d+$", "", text) for text in (answer, gold))
    given, wanted = split(answer, "="), split(gold, "=")
    if len(wanted) > 1:  # a value only if it is worked out, as in `1/2 = 0.5`
        is_worked = all(_same_value(side, wanted[-1]) for side in wanted[:-1])
        return is_worked and _same_value(answer, wanted[-1])
    if len(given) > 1:
        steps = given[1:] if _NAMES.fullmatch(given[0]) else given
        return all(_same_value(step, gold) for step in steps)
    for rule in (_same_choice, _same_brackets):
        if (verdict := rule(answer, gold)) is not None:
            return verdict
    return _same_quantity(answer, gold)


def _same_choice(answer: str, gold: str) -> bool | None:
    """Compares multiple-choice answers such as `C` and `(C) 12`, or returns None for others."""
    given, wanted = read_choice(answer), read_choice(gold)
    if (given and not given[0]) or (wanted and not wanted[0]):
        return None  # not one option, but perhaps a formula, such as `A:B`
    if given and wanted:
        has_texts = given[1] and wanted[1]
        return given[0] == wanted[0] and (not has_texts or _same_value(given[1], wanted[1]))
    if given and given[1]:
        return _same_value(given[1], gold)
    if wanted and wanted[1]:
        return _same_value(answer, wanted[1])
    return None


def _same_brackets(answer: str, gold: str) -> bool | None:
    """Compares matrices, tuples, intervals and nested sets, or returns None for others."""
    given_rows, rows = _rows(answer), _rows(gold)
    if given_rows and rows:
        shapes = [[len(row) for row in matrix] for matrix in (given_rows, rows)]
        cells = [[cell for row in matrix for cell in row] for matrix in (given_rows, rows)]
        return shapes[0] == shapes[1] and all(map(_same_value, *cells))
    (given_kind, given), (kind, wanted) = _members(answer, given_rows), _members(gold, rows)
    if not given_kind or not kind:
        return None
    if given_rows or rows:  # a vector or matrix written on one line
        given_kind, kind = given_kind.replace("[]", "()"), kind.replace("[]", "()")
    if given_kind != kind or len(given) != len(wanted):
        return False
    if kind == "{}":
        return _in_any_order(given, wanted, _same_value)
    if rows or given_rows:
        given, wanted = ([re.sub(r"^\[(.*)\]$", r"(\1)", m) for m in ms] for ms in (given, wanted))
    return all(map(_same_value, given, wanted))


def _rows(text: str) -> list[list[str]]:
    """Returns the cells of a LaTeX matrix by row, or no rows if the text is not one."""
    matrix = _MATRIX.fullmatch(text)
    if not matrix or "\\begin" in matrix[2]:
        return []
    return [split(row, "&") for row in split(matrix[2], r"\\\\") if row]


def _members(text: str, rows: list[list[str]]) -> tuple[str, list[str]]:
    """Returns the brackets and members of a tuple, a set or a matrix, or else `("", [])`."""
    if rows:
        lines = [row[0] if len(row) == 1 else f"({','.join(row)})" for row in rows]
        return "()", rows[0] if len(rows) == 1 else lines
    brackets, inner = enclosed(text)
    members = split(inner, "[,;]")
    return (brackets, members) if len(members) > 1 or text.startswith("\\{") else ("", [])


def _same_quantity(answer: str, gold: str) -> bool:
    """Compares numbers with units. A unit may be left out, but two units must agree."""
    (given, given_unit), (wanted, unit) = split_unit(answer), split_unit(gold)
    if ":" in given + wanted and {given_unit, unit} & {"am", "pm"}:
        return len({given_unit, unit} - {""}) == 1 and _same_time(given, wanted)
    if given_unit == unit:
        return _same_number(given, wanted)
    if (given_unit and unit) or given_unit.startswith("_"):
        return False
    if "%" in (given_unit, unit):
        if _same_number(f"100({given})" if unit else f"({given})/100", wanted):
            return True
        if (face := plain_number(wanted)) is not None and -1 < face < 1:
            return False  # a bare 0.5 is a half, not 0.5%
    if "°" in (given_unit, unit) and "\\pi" in (given if unit else wanted):
        return _same_number(f"180({given})/\\pi" if unit else f"({given})\\pi/180", wanted)
    return _same_number(given, wanted)


def _same_time(answer: str, gold: str) -> bool:
    return wording(answer).lstrip("0") == wording(gold).lstrip("0")


def _is_lowest_ratio(clock: str) -> bool:
    """Returns whether a gold that looks like a time of day could be a ratio.

    A gold ratio is in lowest terms, so `15:16` may be one, and `12:30` and `1:05` are times.
    """
    terms = split(clock, ":")
    return math.gcd(*map(int, terms)) == 1 and not any(term.startswith("0") for term in terms)


def _same_number(answer: str, gold: str) -> bool:
    """Compares times of day, ratios and expressions, none of which has a unit."""
    if wording(answer) == wording(gold):
        return True
    if _CLOCK.fullmatch(gold) and (_CLOCK.fullmatch(answer) or not _is_lowest_ratio(gold)):
        return _same_time(answer, gold)
    if all(re.fullmatch(f"[A-Za-z {WORD}]+", text) for text in (answer, gold)):
        # As products, `east` would equal `seat`, and the order `BCA` would equal `ABC`.
        runs = f"{answer} {gold}".split()
        if any(map(is_pronounceable, runs)) or answer.isupper() or gold.isupper():
            return False
    given, wanted = split(answer, ":"), split(gold, ":")
    if max(len(given), len(wanted)) > 2:
        given, wanted = ([f"({t})/({terms[0]})" for t in terms] for terms in (given, wanted))
        return len(given) == len(wanted) and all(map(algebra.same_expression, given, wanted))
    answer, gold = (f"({t[0]})/({t[1]})" if len(t) == 2 else t[0] for t in (given, wanted))
    return algebra.same_expression(answer, gold)
