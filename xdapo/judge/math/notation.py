"""Gives each piece of notation one spelling, and splits text outside its brackets."""

import re
import unicodedata
from itertools import accumulate
from string import ascii_lowercase

WORD = "§"  # put before each word of a \text{...}, so that it is not read as a product of letters
FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt"

_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴-⁹ⁿ]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_TEXT = re.compile(
    r"\\(?:text(?:rm|bf|it|normal)?|mbox|math(?:rm|bf|it)) *\{((?:\^\{-?\d\}|[^{}])*)\}"
)
_BRACKET = re.compile(r"(\\begin\{\w+\}|\\\{|[(\[{])|\\end\{\w+\}|\\\}|[)\]}]")
_CAPITALISED = re.compile(r"(?<![\\\w])[A-Z][a-z]{2,}")
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_TOKEN = r"\\[A-Za-z]+|[A-Za-z\d]"
_PARENTHESES = r"\(((?:[^()]|\([^()]*\))*)\)"

# LaTeX commands, and what stands for each from here on.
_COMMANDS = {
    "left|right|[Bb]igg?[lr]?|displaystyle|textstyle|rm|bf": "",
    "q?quad": " ",
    "[dtc]frac": r"\frac",
    "[dt]binom": r"\binom",
    "le|leq|leqslant": "≤",
    "ge|geq|geqslant": "≥",
    "lt": "<",
    "gt": ">",
    "ne|neq": "≠",
    "approx": "≈",
    "pm": "±",
    "mp": "∓",
    "in": "∈",
    "cup": "\N{UNION}",
    "setminus|backslash": "\N{SET MINUS}",
    "mid": "|",
    "colon": ":",
    "langle": "(",
    "rangle": ")",
    "lbrace": r"\{",
    "rbrace": r"\}",
    "emptyset|varnothing": r"\{\}",
    "forall": " for all ",
    "lor|vee": " or ",
    "land|wedge": " and ",
    "degree": "°",
    "AA": "Å",
    "[lr]?vert": "|",
}
_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\N{MULTIPLICATION SIGN}·⋅", r"\cdot "),
        **dict.fromkeys("和且", " and "),
        **dict.fromkeys("€£¥。", ""),
        "\N{EN DASH}": "-",
        "\N{MINUS SIGN}": "-",
        "或": " or ",
        "÷": "/",
        "⩽": "≤",
        "⩾": "≥",
        "∞": r"\infty ",
        "π": r"\pi ",
        "√": " sqrt",
        "∅": r"\{\}",
        "、": ",",
        "\N{PRIME}": "'",
        "~": " ",
        WORD: "?",
    }
)
# In order, once commands and characters have their one spelling.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(\\\\)|\\[ ;:()]", r"\1 "),
        (r"\\%", "%"),
        (r"\^ *(?:\\circ\b|\{ *(?:\\circ|°) *\})", "°"),
        (r"(?:(?<= )|(?<=[A-Za-z]))!=|\\not ?=|=/=|<>", "≠"),  # but `5!=120` is a factorial
        (r"\^? *\\prime *", "'"),
        (r"\^\{('+)\}", r"\1"),
        (rf"\\(?:mathring|r) *\{{ *{WORD}?A *\}}|\\overset\{{\\circ\}}\{{ *{WORD}?A *\}}", "Å"),
        # A unit, as `2\mu m g` and `2nm` need not be.
        (rf"{WORD}?(?:\\(?:text)?mu|μ) *{WORD}(?=[A-Za-z])|{WORD}?μ(?=[A-Za-z])", f"{WORD}μ"),
        (r"(?<=[\d}] )\\mu ?(?=(?:[msAFCLV]|mol)\b(?! ?[A-Za-z\\]))", f"{WORD}μ"),
        (r"(?<=\d)\\mu ?m$", f" {WORD}μm"),
        (r"(?<=[\d.]\d )(?=nm$)", WORD),
        (rf"(?<=[\d}}]) ++({WORD}?[kM])? *\\Omega\b", r" \1Ω"),
        (r"<=", "≤"),
        (r">=", "≥"),
        (r"\*\*", "^"),
        # 1e-5 and 2.5e-3, but not 2e-1, which may be twice e less one
        (r"(?<![\w.])(\d+\.\d+|1|\d+(?=e[+-]0|e\d))e\+?(-?\d+)(?![\w.])", r"\1\\cdot 10^{\2}"),
        (rf"(?<![\\A-Za-z]){WORD}?({FUNCTIONS}|pi)(?![A-Za-z])(?!\.? *(?:,|$))", r"\\\1"),
        (rf"(?<![\\A-Za-z]){WORD}?pi\b", r"\\pi"),
        (rf"(?i)(?<![\\a-z]){WORD}?inf(?:inity)?\b", r"\\infty"),
        (rf"{WORD}(?=(?:and|or|[ie])\b)", ""),
        (rf"(\\sqrt|\^) *{_PARENTHESES}", r"\1{\2}"),
        (r"(\\sqrt|\^) *(-?\d+(?:\.\d+)?)", r"\1{\2}"),
        (r"(?<=\d)_ *(\d+)", r"_{\1}"),
        (rf"(\\(?:frac|binom|sqrt)(?![A-Za-z])|[_^]) *({_TOKEN})", r"\1{\2}"),
        (rf"(\\(?:frac|binom) *{_GROUP}) *({_TOKEN})", r"\1{\2}"),
        (rf"(?<=\d)\^\{{ *{WORD}?(st|nd|rd|th) *\}}", r"\1"),
        (rf"(\\sqrt\[\w+\]) *({_TOKEN})", r"\1{\2}"),
        (rf"^ *(?:≈|{WORD}?(?:[Aa]pproximately|[Aa]bout) )", ""),
        (r" +", " "),
    )
]


def normalise(text: str) -> str:
    """Rewrites LaTeX, Unicode and ASCII maths in the one spelling that the rules expect."""
    if "\\begin" not in text:  # with no rows to end, `\\frac` was escaped once too often
        text = re.sub(r"\\\\(?=[A-Za-z]{2})", r"\\", text)
    text = _SUPERSCRIPTS.sub(lambda run: f"^{{{run[0]}}}", text)
    text = _VULGAR_FRACTION.sub(_spell_fraction, text)
    text = text.replace("\N{DOUBLE-STRUCK CAPITAL R}", r"\mathbb{R}")
    text = re.sub(r"\s", " ", unicodedata.normalize("NFKC", text)).translate(_CHARACTERS)
    text = re.sub(r"\\math(?:bb|bf) *(?:\{([RZN])\}|([RZN]))", r"\\mathbb{\1\2}", text)
    text = re.sub(r"\\\\|\\([A-Za-z]+)", _spell_command, text)
    while _TEXT.search(text):
        text = _TEXT.sub(_mark_words, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip(" ,;").rstrip(". ")


def _spell_fraction(match: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", match[0]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{top}}}{{{bottom}}}"


def _spell_command(match: re.Match[str]) -> str:
    spellings = (new for old, new in _COMMANDS.items() if re.fullmatch(old, match[1] or ""))
    return next(spellings, match[0])


def _mark_words(match: re.Match[str]) -> str:
    """Unwraps a `\\text{...}`, and puts the `WORD` mark before each of its words."""
    return " " + re.sub(rf"(?<![\\{WORD}A-Za-z])(?=[A-Za-z])", WORD, match[1]) + " "


def is_pronounceable(letters: str) -> bool:
    """Returns whether letters make a word, as `odd` does and `mn`, `xy` and `cba` do not."""
    lower = letters.lower()
    if len(lower) < 3:
        return lower in ("no", "on", "up")
    return (
        bool(re.search("[aeiou]|^[^xy]+y[^x]*$", lower))
        and "".join(sorted(lower)) not in ascii_lowercase
    )


def wording(text: str) -> str:
    """Returns a key for comparing texts that ignores spacing, words' case and full stops."""
    text = re.sub(r"(?<=[A-Za-z])\.(?!\d)", "", text.replace(WORD, "")).strip()
    is_phrase = re.fullmatch("[A-Za-z ]+", text) and any(map(is_pronounceable, text.split()))
    if is_phrase or re.fullmatch(r".*\d *(?i:[ap]m)", text):
        text = text.lower()
    text = _CAPITALISED.sub(lambda w: w[0].lower() if is_pronounceable(w[0]) else w[0], text)
    return re.sub(r"(?<!\d) +| +(?![ \d])", "", text)


def outline(text: str) -> str:
    """Returns the text at the same length, with every character inside brackets made a NUL."""
    pieces, depth, position = [], 0, 0
    for bracket in _BRACKET.finditer(text):
        between = text[position : bracket.start()]
        pieces.append("\0" * len(between) if depth else between)
        after = depth + 1 if bracket[1] else max(depth - 1, 0)
        pieces.append("\0" * len(bracket[0]) if depth and after else bracket[0])
        depth, position = after, bracket.end()
    rest = text[position:]
    return "".join(pieces) + ("\0" * len(rest) if depth else rest)


def nesting(text: str) -> int:
    """Returns the greatest depth of brackets in a text."""
    steps = (1 if bracket[1] else -1 for bracket in _BRACKET.finditer(text))
    return max(accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0))


def split(text: str, separator: str) -> list[str]:
    """Splits a text at each match of the pattern `separator` that is outside all brackets."""
    spans = [match.span() for match in re.finditer(separator, outline(text))]
    starts = [0, *(end for _, end in spans)]
    ends = [*(start for start, _ in spans), len(text)]
    return [text[start:end].strip() for start, end in zip(starts, ends, strict=True)]


def enclosed(text: str) -> tuple[str, str]:
    """Returns the brackets around the whole text, such as "[)", and what they hold.

    A text that has none gives `("", text)`.
    """
    if match := re.fullmatch(r"(\\\{|[(\[{])\0*(\\\}|[)\]}])", outline(text)):
        return (match[1] + match[2]).replace("\\", ""), text[match.end(1) : match.start(2)].strip()
    return "", text
