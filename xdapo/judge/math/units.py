"""Splits a value from its unit: `5 cm`, `30°`, `12 apples`, `3rd`, or a base as in `101_2`."""

import re
from string import ascii_lowercase

from xdapo.judge.math.notation import FUNCTIONS, WORD

# Words that change or hedge a value, and so are never part of a unit or of a name.
_MEANINGFUL = re.compile(
    r"(?:or|and|nor|not|no|never|non|if|unless|except|but|maybe|perhaps|possibly|probably|is|isn"
    r"|wrong|incorrect|false|than|more|less|fewer|greater|least|most|over|under|above|below|up"
    r"|plus|minus|negat\w+|twice|double|triple|factorial|root|power|mod|modulo|repeating|recurring"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|dozen|hundred|thousand|\w+illion|lakh|crore"
    r"|half|halve|third|quarter|fifth|eighth|ninth|alpha|beta|gamma|theta|lambda|omega"
    rf"|(?!sec\b)(?:{FUNCTIONS})[xyz]?|[万亿千百]\w*|\w*(?:或|以上|以下)\w*)(?:th)?s?"
)
# Other short runs of letters, as in `2ab` or `4t`, are variables unless they are set as text.
_SHORT_UNIT = re.compile(
    r"[cdkm]m|kg|m[lL]|ft|yd|mi|oz|lbs?|hrs?|min|sec|mph|deg|rad|sq|per|[Dd]ay|men|way"
    r"|[ap]\.m|[AP]\.M|[AP]M|[ck]?m/[sh]|[kMG]?Hz|[kMG]?eV|[kM]?Pa|k[JWNV]|mol|erg|atm"
)
_SPELLINGS = {
    "°": "deg(?:ree)?s?|度",
    "%": "percent",
    "2": "sq|squared?",
    "3": "cubic|cubed",
    "/": "per",
    "rad": "radians?",
    "m": "met(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "mm": "millimet(?:er|re)s?",
    "μm": "micromet(?:er|re)s?|microns?|um",
    "nm": "nanomet(?:er|re)s?",
    "å": "[aå]ngstr[oö]ms?",
    "ω": "ohms?",
    "μs": "microseconds?",
    "μg": "micrograms?",
    "km": "kilomet(?:er|re)s?",
    "in": "inch(?:es)?",
    "ft": "foot|feet",
    "yd": "yards?",
    "mi": "miles?",
    "g": "grams?",
    "kg": "kilograms?",
    "lb": "lbs|pounds?",
    "l": "lit(?:er|re)s?",
    "s": "sec(?:ond)?s?",
    "min": "min(?:ute)?s?",
    "h": "hrs?|hours?",
    "c": "celsius",
    "f": "fahrenheit",
}
_OTHER_MEASURES = re.compile("cent|dollar|euro|day|week|month|year|ml|ounce|oz|gallon|ton|mph")
_LETTERS = r"(?:μ?[A-Za-z]|[ÅΩö\u0400-\u04ff\u4e00-\u9fff])"
_TERM = rf"{WORD}?(?:[apAP]\.{WORD}?[mM]|{_LETTERS}+(?:/{WORD}?μ?[a-z]+)?)"
_UNIT = re.compile(
    rf"(.*?(?:[\d}})!]|\\pi\b)) *(?:(?:st|nd|rd|th)\b|{WORD}(?:st|nd|rd|th)\b)?"
    rf" *(%|°(?: *{WORD}?[CF]\b)?)?"
    rf"((?: *(?>{_TERM})\.?(?: *\^\{{(?:[23]|-[1-4])\}})?(?: */| *\\cdot(?= *{WORD}))?){{0,5}}) *"
)
_BRACKETED_UNIT = re.compile(rf"(?<=[\d}}]) ?\( ?({_TERM}) ?\)$")
_BASE = re.compile(r"([\dA-F]*\d[\dA-F]*)(_\{\d+\})")


def split_unit(text: str) -> tuple[str, str]:
    """Returns the value, and its unit in a standard spelling or "" if it has none."""
    if base := _BASE.fullmatch(text):
        return base[1], base[2]
    match = _UNIT.fullmatch(_BRACKETED_UNIT.sub(r" \1", text))
    written = match[3].replace("\\cdot", " ") if match else ""
    if not match or not all(map(_is_unit, re.findall(_TERM, written))):
        return text, ""
    if match[2] == "°" and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", match[1]):
        return text, ""  # the degrees of `\sin 30°` are the angle's
    unit = f"{match[2] or ''} {written}".replace(WORD, "").replace(".", "").lower()
    unit = re.sub(r"(\w+) *\^\{-(\d)\}", r"/ \1 \2", unit)  # `m s^{-2}` is `m/s^2`
    terms = [standard_spelling(term) for term in re.findall(r"[^\W\d]+|[%°/2-4]", unit)]
    powers = [term for term in terms if term.isdigit()]  # last, so that `square m` is `m^2`
    return match[1], " ".join([term for term in terms if term not in powers] + powers)


def is_meaningful(word: str) -> bool:
    """Returns whether a word changes or hedges a value, as "half", "not" and "or" do."""
    return bool(_MEANINGFUL.fullmatch(word.replace(WORD, "").lower()))


def is_word(letters: str) -> bool:
    """Returns whether a run of letters is a word, not a product of variables such as `abcd`."""
    lower = letters.lower()
    is_long = len(lower) > 3 and bool(re.search("[aeiouy]", lower)) and lower not in ascii_lowercase
    return is_long or letters.startswith(WORD) or not letters.isascii()


def _is_unit(term: str) -> bool:
    if is_meaningful(term) or term.lstrip(WORD) in ("x", "y", "z", "k", "squared", "cubed"):
        return False
    return is_word(term) or bool(_SHORT_UNIT.fullmatch(term))


def is_measure(unit: str) -> bool:
    """Returns whether a unit in its standard spelling measures, as `cm` does and `apple` not."""
    return unit in _SPELLINGS or bool(_OTHER_MEASURES.fullmatch(unit))


def standard_spelling(term: str) -> str:
    """Returns one spelling for all those of a unit's word, which must be in lower case."""
    known = (short for short, pattern in _SPELLINGS.items() if re.fullmatch(pattern, term))
    return next(known, term.removesuffix("s") if len(term) > 3 else term)
