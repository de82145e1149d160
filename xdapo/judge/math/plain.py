"""Compares answers where no algebra is needed: equal text, and plain numbers, exactly."""

import re
from fractions import Fraction
from itertools import accumulate

LONGEST_ANSWER = 1000  # characters; anything longer is prose
LATEX_TEXT = re.compile(r"\\text\w{0,2}\{[^{}]*\}")
_WRAPPERS = (
    ("\\(", "\\)"),
    ("\\[", "\\]"),
    ("\\boxed{", "}"),
    ("\\underline{", "}"),
    ("\\text{", "}"),
    ("\\textbf{", "}"),
    ("\\mathbf{", "}"),
)
_DECORATION = re.compile(r"\\?\$|(?<=,)\\! *|\\!|(?<=\d)\\,(?=\d{3})|\*\*(?![\d(])")
_DECIMAL = re.compile(r"[+-]?(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d+)?|\.\d+)", re.ASCII)
_FRACTION = re.compile(r"([+-]?)(?:(\d+) ?/ ?(\d+)|\\[dt]?frac\{(\d+)\}\{(\d+)\})", re.ASCII)
_SPACED_NUMBERS = re.compile(r"-?[\d.]+(?: +[\d.]+)+")


def plain_digits(text: str) -> str:
    """Rewrites LaTeX's thousands separator and Unicode's minus sign in ASCII."""
    return text.replace("{,}", ",").replace("\u2212", "-")


def tidy(answer: str) -> str:
    """Strips Markdown, maths delimiters, currency signs and a closing full stop from an answer."""
    if _DECIMAL.fullmatch(answer):
        return answer
    answer = _DECORATION.sub("", plain_digits(answer)).replace("\\,", " ")
    answer = answer.replace("...", "\\ldots ")  # not a full stop
    for _ in range(3):  # wrappers nest
        answer = answer.strip("*_` \t\n").rstrip(".*_` ")
        for opening, closing in _WRAPPERS:
            inner = answer.removeprefix(opening).removesuffix(closing)
            is_wrapped = len(inner) + len(opening) + len(closing) == len(answer)
            if is_wrapped and (is_balanced(inner) if closing == "}" else closing not in inner):
                answer = inner
        if "\\[" not in answer:  # a display whose opening was on the line above
            answer = answer.removesuffix("\\]")
    return answer.strip()


def is_balanced(text: str) -> bool:
    """Returns whether every brace of a text has its partner."""
    depths = list(accumulate(1 if brace == "{" else -1 for brace in re.findall("[{}]", text)))
    return not depths or min(depths) == depths[-1] == 0


def plain_number(answer: str) -> Fraction | int | None:
    """Returns the exact value of an integer, a decimal or a simple fraction, or else None."""
    if len(answer) > LONGEST_ANSWER:
        return None
    if answer.isascii() and answer.isdigit():  # by far the commonest
        return int(answer)
    if _DECIMAL.fullmatch(answer):
        return Fraction(re.sub("[, ]", "", answer))
    if match := _FRACTION.fullmatch(answer):
        sign, *terms = match.groups()
        top, bottom = (int(term) for term in terms if term)
        if bottom:
            return Fraction(-top if sign == "-" else top, bottom)
    return None


def compare_plainly(answer: str, gold: str) -> bool | None:
    """Returns whether two tidied answers are equal, or None if deciding that takes algebra."""
    if not 0 < len(answer) <= LONGEST_ANSWER:
        return False
    if answer == gold:
        return True
    given, wanted = plain_number(answer), plain_number(gold)
    if given is not None and wanted is not None:
        return given == wanted
    if _SPACED_NUMBERS.fullmatch(answer) and given is None:
        return answer.split() == re.split("[, ]+", gold)
    return None


def is_surely_worked_out(answer: str, gold: str) -> bool:
    """Returns whether an answer that plainly equals the gold is too like it to be a mere copy."""
    if answer == gold or (_DECIMAL.fullmatch(answer) and _DECIMAL.fullmatch(gold)):
        return True
    return re.findall(r"[\d.]+", answer) == re.findall(r"[\d.]+", gold)
