"""Compares answers where no algebra is needed: equal text, and plain numbers, exactly."""

import re
from fractions import Fraction

_LONGEST_NUMBER = 1000  # characters
_WRAPPERS = (
    ("\\(", "\\)"),
    ("\\[", "\\]"),
    ("\\text{", "}"),
    ("\\textbf{", "}"),
    ("\\mathbf{", "}"),
)
_DECORATION = re.compile(r"\\?\$|\\[,!]|\*\*(?!\d)")
_DECIMAL = re.compile(r"[+-]?(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d+)?|\.\d+)", re.ASCII)
_FRACTION = re.compile(r"([+-]?)(?:(\d+) ?/ ?(\d+)|\\[dt]?frac\{(\d+)\}\{(\d+)\})", re.ASCII)
_SPACED_NUMBERS = re.compile(r"-?[\d.]+(?: +[\d.]+)+")


def plain_digits(text: str) -> str:
    """With LaTeX's thousands separator and Unicode's minus sign in ASCII."""
    return text.replace("{,}", ",").replace("\u2212", "-")


def tidy(answer: str) -> str:
    """Without Markdown, maths delimiters, currency signs and a closing full stop."""
    answer = _DECORATION.sub("", plain_digits(answer))
    for _ in range(3):  # wrappers nest
        answer = answer.strip("*_ \t\n").rstrip(".*_ ")
        for opening, closing in _WRAPPERS:
            inner = answer.removeprefix(opening).removesuffix(closing)
            if len(inner) + len(opening) + len(closing) == len(answer) and closing not in inner:
                answer = inner
        if "\\[" not in answer:  # a display whose opening was on the line above
            answer = answer.removesuffix("\\]")
    return answer.strip()


def plain_number(answer: str) -> Fraction | None:
    if len(answer) > _LONGEST_NUMBER:
        return None
    if _DECIMAL.fullmatch(answer):
        return Fraction(re.sub("[, ]", "", answer))
    if match := _FRACTION.fullmatch(answer):
        sign, *terms = match.groups()
        top, bottom = (int(term) for term in terms if term)
        if bottom:
            return Fraction(-top if sign == "-" else top, bottom)
    return None


def compare_plainly(answer: str, gold: str) -> bool | None:
    """Whether two tidied answers are equal; None if that takes algebra."""
    if answer == gold:
        return True
    numbers = plain_number(answer), plain_number(gold)
    if None not in numbers:
        return numbers[0] == numbers[1]
    if _SPACED_NUMBERS.fullmatch(answer):  # math-verify would add them up, as a mixed number
        return answer.split() == re.split("[, ]+", gold)
    return None
