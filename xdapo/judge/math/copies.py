"""Decides whether an answer that has the gold's value only repeats a formula of the question.

Formulas are compared by their symbols: numbers, letters, functions and operators. Brackets, the
signs for adding and multiplying, and order are left out, so that no respelling hides a copy.
"""

import re
from collections import Counter
from decimal import Decimal

from xdapo.judge.math.equivalence import equivalent_normalised
from xdapo.judge.math.formulas import SIGN, unworked_formulas
from xdapo.judge.math.notation import FUNCTIONS, WORD, normalise, split
from xdapo.judge.math.plain import plain_number
from xdapo.judge.math.structure import SEPARATOR, join_thousands
from xdapo.judge.math.units import split_unit

_SYMBOL = re.compile(
    rf"\\(?:{FUNCTIONS}|pi|cdot|times|div)"  # the parser takes `\sinx` for `\sin x`
    rf"|\\(?:begin|end)\{{\w+\}}|\\[A-Za-z]+|\\.|{WORD}[A-Za-z]{{2,}}|\d*\.?\d+|[^ ()\[\]+*,&%°]"
)
_IGNORED = re.compile(rf"\\(?:cdot|times|ast|(?:begin|end)\{{\w+\}}|\W)|{WORD}\w*")
_SAME_SYMBOL = {"\\div": "/", ":": "/", "\\choose": "\\binom", ">": "<", "≥": "≤"}
# What changes the symbols of a formula and not its value, in the middle of it.
_DISGUISES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[-+] ?0(?![\d.])|(?<![\d.])0 ?\+|\^\{1\}", ""),
        (r"(?:\\cdot|\\times|\\div|[*/]) ?1(?![\d.])|(?<![\d.])1 ?(?:\\cdot|\\times|\*)", " "),
        (r"\^\{(?:1/2|0?\.5|\\frac\{1\}\{2\})\}", r"\\sqrt "),
        (r"\\sqrt\[2\]", r"\\sqrt"),
    )
]


def copies_question(answer: str, gold: str, question: str) -> bool:
    """Returns whether a tidied answer gives an unworked formula of the question for the gold.

    One that also gives the result, as `17 \\cdot 23 = 391` does, is no copy.
    """
    items, golds = _items(answer), _items(gold)
    finished = [_counts(part) for item in golds for part in (item, *_sides(item))]
    if all(_counts(item) in finished for item in items):
        return False
    formulas = [one for one in unworked_formulas(question) if _counts(one) not in finished]
    relations = [_counts(formula) for formula in formulas if re.search(SIGN, formula)]
    is_numeric = plain_number(_sides(golds[0])[-1]) is not None

    def is_copy(value: str) -> bool:
        return _counts(value) not in finished and any(
            _holds(value, formula, in_any_order=is_numeric)
            and equivalent_normalised(value, formula)
            for formula in formulas
        )

    def is_only_copied(item: str) -> bool:
        if _counts(item) in relations:
            return True
        copies = {side: is_copy(side) for side in _sides(item)}
        if all(copies.values()) or not any(copies.values()):
            return all(copies.values())
        # The other sides of an equation may be the result, or only a name for it.
        values = [side for side in copies if any(equivalent_normalised(side, g) for g in golds)]
        return bool(values) and all(copies[value] for value in values)

    return (any if len(golds) > 1 else all)(map(is_only_copied, items))


def _items(text: str) -> list[str]:
    """Splits a list into its items, less any approximation that follows one."""
    items = split(join_thousands(normalise(text), if_in_doubt=True), SEPARATOR)
    return [re.sub(r"(?<=\S) ?≈ ?-?[\d.]+$", "", item) for item in items]


def _sides(item: str) -> list[str]:
    return split(item, "[=≈]")


def _counts(formula: str) -> Counter[str]:
    return Counter(_symbols(formula))


def _holds(text: str, formula: str, *, in_any_order: bool) -> bool:
    """Returns whether a text has a formula's symbols: those alone, or with padding around them.

    Amid padding their order matters, or `x^2 + 2x + 1` would hold `(x + 1)^2`. It does not where
    the gold is a number, since a number has no use for them.
    """
    wanted, plain = _symbols(formula), text
    for pattern, replacement in _DISGUISES:
        plain = pattern.sub(replacement, plain)
    return any(
        Counter(wanted) == Counter(given)
        or (in_any_order and Counter(wanted) <= Counter(given))
        or f" {' '.join(wanted)} " in f" {' '.join(given)} "
        for given in (_symbols(text), _symbols(plain))
    )


def _symbols(formula: str) -> list[str]:
    """Returns a formula's symbols in order, with `\\frac{a}{b}` as `a / b`, and without a unit."""
    symbols, depth = [], 0
    numerators: list[int] = []  # the depth at which each open one ends
    for symbol in _SYMBOL.findall(split_unit(formula)[0]):
        if symbol == "\\frac":
            numerators.append(depth)
        elif symbol == "{":
            depth += 1
        elif symbol == "}":
            depth -= 1
            if numerators and numerators[-1] == depth:
                numerators.pop()
                symbols.append("/")
        elif re.fullmatch(r"[0-9]*\.?[0-9]+", symbol):
            whole, _, places = format(Decimal(symbol), "f").partition(".")
            symbols.append(f"{whole}.{places.rstrip('0')}")
        elif not _IGNORED.fullmatch(symbol):
            symbols.append(_SAME_SYMBOL.get(symbol, symbol))
    return symbols
