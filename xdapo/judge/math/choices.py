"""Compares answers to multiple-choice questions, which may quote the option or choose several."""

import re
from string import ascii_uppercase

from xdapo.judge.math.notation import WORD

_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:[(\[] ?([A-Ja-j]) ?[)\]][.:]?|([A-J]) ?(?:[):]|\.(?!\d)|$"
    r"|[-\u2014] (?=[A-Za-z]{3})|(?= \([A-Za-z]{3})))(?: ?(.+))?"
)
_LETTER = r"\b(?!A (?!or\b|and\b)[a-z]{2}|I [a-z])[A-J]\b(?!['-])"  # and not "A gene" or "I am"
_LEAD = r"(?i:or|maybe|perhaps|possibly|option|choice|answer|not)"
# Another option: a label, a letter after a hedge, or a first letter that belongs to no phrase.
_SECOND_CHOICE = re.compile(
    rf"(?<!\w)[(\[] ?[A-J] ?[)\]]|^[^(]*\b[A-J] ?\)|\b[A-J] ?:|\b[A-J]\. \S|\b{_LEAD} {_LETTER}"
    rf"|^(?:(?:(?!{_LETTER}).)*(?:[,;/.]|\band|\bis) ?)?{_LETTER}|^[A-J]{{2,}}$"
)
_UNSURE = re.compile(
    r"(?i)^(?:or|and|maybe|perhaps)\b|^(?:is )?not$|^[^a-z]*\bor\b[^a-z]*$"
    r"|^(?:(?:this|that|it|which) )?(?:is )?(?:wrong|incorrect|not (?:right|correct|the answer))$"
    r"|\bis (?:wrong|not the answer)$"
)
_SEVERAL = re.compile(r"(?:\(?[A-J]\)?(?: ?[,;&])? ?(?:and )?){2,10}")


def read_choice(text: str) -> tuple[str, str] | None:
    """Splits `(C) 12` or `C: twelve` into its letter and text, or returns None for other answers.

    The letter is "" if the text goes on to offer another option, or to deny this one.
    """
    choice = _CHOICE.fullmatch(re.sub(" +", " ", text.replace(WORD, "")).strip())
    if not choice:
        return None
    letter, rest = (choice[1] or choice[2]).upper(), choice[3] or ""
    return ("" if _SECOND_CHOICE.search(rest) or _UNSURE.search(rest) else letter), rest


def same_letters(answer: str, gold: str) -> bool:
    """Returns whether both name the same several options, as `BD` and `B, D` do."""
    texts = [re.sub(" +", " ", text.replace(WORD, "")).strip() for text in (answer, gold)]
    if not all(map(_SEVERAL.fullmatch, texts)):
        return False
    given, wanted = ("".join(re.findall("[A-J]", text)) for text in texts)
    # `BCA` is an order, and so may `ABC` be. Two unbroken runs may be names, such as of an angle.
    is_set = not ascii_uppercase.startswith(wanted) or len(wanted) == 2
    if is_set and list(wanted) == sorted(set(wanted)) and not all(map(str.isalpha, texts)):
        given = "".join(sorted(given))
    return given == wanted
