"""Compares two expressions with math-verify, but without its rounding and its guesses.

This can take any time and memory, so only a worker process imports it. sympy has no type
annotations, so its expressions are `Any` here.
"""

import operator
import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache, reduce
from random import Random
from typing import Any

import sympy
from latex2sympy2_extended import latex2sympy2  # type: ignore[import-untyped]
from math_verify import verify
from sympy.core.function import AppliedUndef

from xdapo.judge.math.notation import WORD, nesting
from xdapo.judge.math.plain import compare_plainly

_WORK = re.compile(
    r"\\(?:sum|prod|int|lim|det|gcd|lcm|b?mod|max|min|operatorname|xrightarrow|begin\{[vV])"
)
_NOT_MATHS = re.compile(rf"{WORD}[A-Za-z]{{2}}|[\d.] +[\d.]|\d_|[=<>'\"]|\\variable")
_MIXED_NUMBER = re.compile(r"(?<![\w.}])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar|dot) ?\{(\d+)\}")
# What the library would drop or misread, spelt so that it does not.
_MISREAD: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"([\d.]+) ?°", r"(\1\\pi/180)"),
    (r"([\d.]+) ?%", r"(\1/100)"),
    (r"\^\{T\}", "^{(T)}"),  # as a transpose
    (r"(\\[A-Za-z]+(?:\{[a-z]{3,}\})?)|(d)(?= ?[A-Za-z\\])", lambda m: m[1] or "{d}"),  # as in dx
    (r"\\sqrt\[([3579])\]\{-(\d+)\}", r"(-\\sqrt[\1]{\2})"),  # as a complex root
    (r"(?<=\d),(?=\d{3}(?:,\d{3})*\})", ""),  # as a list
)
_STEPPED = (sympy.Abs, sympy.floor, sympy.ceiling, sympy.Max, sympy.Min, sympy.Mod, sympy.sign)
# Where two expressions are tried: each variable's size, and whether it may be negative.
_SAMPLE_RANGES = [(size, signed) for size in (1, 4, 30) for signed in (False, True, True)]
_DIGITS = 120
_MAX_NESTING = 10  # brackets within brackets; the parser's time grows steeply with them


class _Converter(latex2sympy2._Latex2Sympy):
    """latex2sympy2's parser, made exact and restricted to one expression."""

    def parse(self, latex_str: str) -> Any:
        """Parses a single expression, which spares a slow search for sets and relations."""
        parser = self.create_parser(latex_str)
        tree = parser.expr()
        if (token := parser.getCurrentToken()).type != token.EOF:
            raise ValueError("more than one expression")
        return self.convert_expr(tree)

    def parse_number(self, text: str) -> Any:
        """Parses a number exactly, and not through `sympify`, which evaluates its text."""
        return sympy.Rational(*Fraction(text.replace(",", "")).as_integer_ratio())

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        """Multiplies adjacent factors. The library would read `2(3)` as the mixed number 5."""
        return reduce(operator.mul, map(self.convert_postfix, arr))


def same_expression(answer: str, gold: str) -> bool:
    """Returns whether two expressions, or two matrices, have the same value."""
    if (plainly := compare_plainly(answer, gold)) is not None:
        return plainly
    if _is_unfinished(answer, gold):
        return False
    wanted = _parse(gold)
    given = None if wanted is None else _parse(answer)
    if given is None or wanted is None:
        return False
    if given.is_Matrix or wanted.is_Matrix:
        is_same_shape = given.is_Matrix and wanted.is_Matrix and given.shape == wanted.shape
        return is_same_shape and all(map(_equal, given, wanted))
    return _equal(given, wanted)


def same_relation(answer: list[str], gold: list[str], *, is_directed: bool) -> bool:
    """Returns whether one relation's `left - right` is a multiple of the other's.

    Each is given as its two sides. For an inequality (`is_directed`), the factor must be positive.
    """
    if _is_unfinished("".join(answer), "".join(gold)):
        return False
    given, wanted = (_parse(f"({left})-({right})") for left, right in (answer, gold))
    if not all(isinstance(side, sympy.Expr) and side.free_symbols for side in (given, wanted)):
        return False
    factor = sympy.simplify(given / wanted)
    return bool(factor.is_number and (factor.is_positive if is_directed else factor.is_nonzero))


def _is_unfinished(answer: str, gold: str) -> bool:
    """Returns whether the answer leaves work to do, such as a sum, that the gold does not.

    Such an answer may only restate the question.
    """
    is_sprawling = len(answer) > 100 + 4 * len(gold)
    return is_sprawling or not set(_WORK.findall(answer)) <= set(_WORK.findall(gold))


def count_variables(*texts: str) -> int:
    parsed = [value for value in map(_parse, texts) if value is not None]
    return len({symbol for value in parsed for symbol in value.free_symbols})


def clear_caches() -> None:
    """Clears every cache, so that no verdict depends on the answers that came before it."""
    _parse.cache_clear()
    sympy.core.cache.clear_cache()
    sympy.core.random.seed(0)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """Returns an evaluated expression or matrix, or None if the text is neither."""
    text = _REPEATING.sub(_spell_repeating, _MIXED_NUMBER.sub(_spell_mixed, text))
    if not text or _NOT_MATHS.search(text) or nesting(text) > _MAX_NESTING:
        return None
    text = text.replace(WORD, "")
    for pattern, replacement in _MISREAD:
        text = re.sub(pattern, replacement, text)
    config = latex2sympy2.ConversionConfig(lowercase_symbols=False)
    try:
        value = _Converter(is_real=True, config=config).parse(text)
        value = value.replace(lambda part: isinstance(part, AppliedUndef), _product_or_unknown)
        value = value.subs(sympy.Symbol("i", real=True), sympy.I).doit()
    except MemoryError:
        raise
    except Exception:  # the parser raises no narrower kind
        return None
    is_value = isinstance(value, sympy.Expr | sympy.MatrixBase)
    return value if is_value and not value.has(sympy.nan, sympy.zoo) else None


def _spell_mixed(match: re.Match[str]) -> str:
    whole, top, bottom = filter(None, match.groups())
    return f"({whole}+{top}/{bottom})" if int(top) < int(bottom) else match[0]


def _spell_repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    return f"({whole or 0}.{fixed}0+{int(period)}/{'9' * len(period)}{'0' * len(fixed)})"


def _product_or_unknown(call: Any) -> Any:
    """Turns `x(x + 1)`, which the library reads as a call, into a product.

    A real call, such as `f(x)`, becomes one unknown.
    """
    if len(call.args) == 1 and call.name not in ("f", "g"):
        return _parse(call.name) * call.args[0]
    return sympy.Symbol(str(call.doit()), real=True)


def _equal(given: Any, wanted: Any) -> bool:
    """Compares two parsed expressions, numerically first and symbolically if that is not enough."""
    if given == wanted:
        return True
    if given.has(sympy.oo, -sympy.oo) or wanted.has(sympy.oo, -sympy.oo):
        return False
    agreements = _count_agreements(given, wanted)
    if agreements is None:
        return False
    # Smooth functions that agree to 100 digits at several points are one function.
    if agreements >= 3 and not (given - wanted).has(*_STEPPED):
        return True
    return bool(verify(wanted, given, timeout_seconds=None))


def _count_agreements(given: Any, wanted: Any) -> int | None:
    """Returns at how many fixed points two expressions agree, or None if they differ at one.

    math-verify alone rounds, and so takes 2^-70 for 2^-71.
    """
    variables = sorted(given.free_symbols | wanted.free_symbols, key=str)
    terms, rng, agreements = sympy.Add.make_args(given - wanted), Random(0), 0
    ranges = _SAMPLE_RANGES if variables else _SAMPLE_RANGES[:1]
    for size, is_signed in ranges:
        low = -size if is_signed else 0
        point = {v: sympy.Float(rng.uniform(low, size), 2 * _DIGITS) for v in variables}
        values = [term.evalf(_DIGITS, subs=point) for term in terms]
        if not all(value.is_number and value.is_finite for value in values):
            continue
        if abs(sum(values)) <= max(map(abs, values)) * sympy.Rational(1, 10**100):
            agreements += 1
            continue
        is_complex = not variables or given.has(sympy.I) or wanted.has(sympy.I)
        if is_complex or any(side.evalf(subs=point).is_real for side in (given, wanted)):
            return None  # otherwise the point is outside the domain of both
    return agreements
