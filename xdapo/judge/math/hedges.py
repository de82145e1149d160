"""Reads the text around a stated answer, which may set rivals beside it or take it back.

The text after an answer is scanned once, and only `NEAR` characters are read closely.
"""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from xdapo.judge.math.notation import split
from xdapo.judge.math.plain import is_balanced, plain_digits, plain_number, tidy
from xdapo.judge.math.units import is_meaningful, is_measure, standard_spelling

NEAR = 200  # characters around an answer that can qualify it, or in a sentence that repeats it

_SAME_BREATH = 30  # characters after an answer within which "that" can only mean it
_REWORK = 1000  # characters after the first admitted slip that may hold its correction
_CLOSING = "$.*\\)] \n"  # all that follows most answers
_TEXT = re.compile(r"\\(?:text\w{0,2}|mathrm|mbox)\{([^{}]*)\}")
_MARKUP = re.compile(r"\\(?:q?quad|left\b|right\b|[$()\[\] ,;!])|\$|\*\*")
_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
_NUMBER_WORDS = {word: str(value) for value, word in enumerate(_SMALL_NUMBERS.split())}
_END_OF_VALUE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}|[.?](?!\d)|[\n%°]|[^\0-\u2e7f]|$")
_END_OF_CLAUSE = re.compile(
    r"[.,;:!?()\n]|\b(?:if|when|unless|depending|otherwise|instead|too|or|and|but|because)\b|$"
)
_SHORT_FRACTION = re.compile(r"\\[dt]?frac ?(\d) ?(\d)$")
_NAMED = re.compile(r"[A-Za-z](?:_\S+)? ?= ?")

_PERHAPS = r"(?:maybe|perhaps|possibly|probably)"
_ALTERNATIVE = re.compile(
    r"(?P<unit>(?: ?[%°]| ?[A-Za-z]+\b){0,2}?)[\s,;.?(\u2013\u2014-]{0,8}\b"
    r"(?i:(?:hm+,? |wait,? )?(?:"
    r"(?:(?:or|but|(?:al)?though|however|alternatively),? )?(?:(?:it|the answer) )?"
    r"(?:could|might|may) (?:also |well |instead )?be"
    rf"|(?:or|alternatively)(?:,? (?:{_PERHAPS}|else|rather|even|is it|it is|it's))*"
    rf"|(?:but )?{_PERHAPS}(?: it is| it's)?))(?![A-Za-z])[,:]?\s*"
)
_OTHERWISE = re.compile(
    r"(?P<unit>(?: ?[A-Za-z]+\b){0,2}?)[ ,(]{0,4}(?:if|assuming|provided) [^.\n]{1,80}?[,;.]? "
    r"(?:(?:and |but |or )?(?i:otherwise|else|if not),?(?: it is| it's)? "
    r"|(?:and|but|or) (?=\S+ (?:if|otherwise)\b))"
)
_MARGIN = re.compile(r"(?: ?[a-z]+)??[ ,(]{0,4}(give or take|plus or minus|±|\\pm(?![a-z])|\+/-)")
_NEXT_IN_LIST = re.compile(
    r"(?P<unit>) ?(?:[,;/]|,? and) (?=-?\d[\d./]* ?(?:\.?$|\.\s|\n|, ?-?\d))"
)
_OPEN_ENDED = re.compile(r"(?:more|less|fewer|higher|lower|something else|not)(?= ?(?:[.!?\n]|$))")
_EARLIER_GUESS = re.compile(
    r"(?:^|[A-Za-z]{2},?|[:.\n]) ?(?:(?P<name>[a-z]) ?= ?)?(?<![\w.])"
    r"(?P<value>-?\d[\d,./]*+|\\[dt]?frac\{\d+\}\{\d+\}|[A-J])(?P<unit> [a-z]+)?"
    rf" ?,? (?i:or)(?: {_PERHAPS})?(?: (?P=name) ?=)? ?\Z"
)
# "x = 3 or x = -8, but a length is positive" has chosen.
_RULED_OUT = re.compile(r"\b(?:positive|negative|extraneous|reject|discard|former|latter)")
_DENIED_BEFORE = re.compile(
    r"(?i:(?:answer|result|\bit)(?: is not|'s not| isn't| (?:cannot|can't|can not) be)"
    r"|(?:wrong|incorrect) answer(?: is| would be)?:?) ?\Z"
)

_IS_WRONG = (
    r"(?:(?: is|'s| was| seems| looks| must be)(?: \w+ly| also| all)?"
    r" (?:wrong|incorrect|false|(?:a|an|my) (?:mistake|error|typo)|not (?:quite )?(?:right|correct"
    r"|it\b|the (?:\w+ )?answer))"
    r"|(?: isn't| wasn't| can't be| cannot be| (?:doesn't|does not) (?:seem|look))"
    r" (?:quite )?(?:right|correct|the (?:\w+ )?answer))\b(?! (?:to|if|for|when)\b|\?)"
)
_SECOND_THOUGHT = (
    r"(?:wait|hm+|oops|actually|sorry|no|hold on|on second thoughts?|on reflection|correction"
    r"|edit|update|whoops|my (?:bad|mistake))"
)
_OPENING = rf"(?:{_SECOND_THOUGHT}|so|thus|hence|therefore|but|however|then|and|yes)[,:!]? "
_CLAUSE_START = r"(?:^|(?<=[.,;!?\n(\u2014])) ?"
# "We ignore" and "we omit" are left out, since any proof may say them.
_ADMISSION = (
    r"(?:(?:(?:I|we)(?: have|'ve)?|oops,?) (?:forgot(?:ten)?|misread|missed|overlooked"
    r"|double.counted)|(?:I|(?:but|however,?|wait,?) (?:this|that))"
    r" (?:(?:ignor|miss)e[sd]|(?:forget|neglect|omit|overlook)(?:s|t?ed)|(?:left|leaves) out))\b"
    r"(?! to (?:check|verify|confirm|test|mention|say|note|show|explain)| (?:no|any)(?:thing)?\b)"
)
_CONCLUSION = (
    r"(?:it(?: is|'s| becomes)|(?:we|I) (?:get|have)|(?:that|which|this) (?:makes|gives|leaves)"
    r"(?: it| us)?|making it|giving|the (?:total|result|sum|count) (?:is|becomes)|so|=)"
    r"(?: actually| really)? (?=[-\d\\])"
)
# What the text after an answer can say of it. The last remark stands.
_REMARK = re.compile(
    r"(?<![a-z\d])(?:"  # most places fail here, which saves time
    rf"(?P<restates>{_CLAUSE_START}(?:(?:{_OPENING}){{0,3}}(?:I think )?"
    r"(?:the|my) (?:\w+ )?answer (?:is|should be|must be)"
    rf"|(?:but )?(?:{_SECOND_THOUGHT}[,:!.]? ){{1,3}}(?:it is|it's|it should be|I meant?|make that)"
    r"|(?:actually|sorry|oops|edit|on second thoughts?|on reflection|make (?:that|it))[,:]?"
    r"(?= -?\d[\d./]{0,20} ?(?:[!\n]|$|(?<=\.) ))"
    r"|correction:|no,|it should (?:actually )?be|I meant)(?: actually| really)?:?\s{1,3}"
    r"(?=[-\d\\(]|[a-z]\b))"
    rf"|(?P<denies>\b(?:(?:this|that|my|our|the) (?:(?:above|previous|boxed|final) )?"
    rf"(?:answer|box)(?: above)?|(?:this|that|my) result|the above){_IS_WRONG}"
    rf"|\b{_SECOND_THOUGHT}[,:!.]? (?:that|this|it){_IS_WRONG}"
    r"|\b(?:I|we)(?: have|'ve)? (?:made (?:an?|some) (?:\w+ )?(?:mistake|error)"
    r"|mis(?:calcula|compu|coun)ted|(?:messed|slipped) up|got (?:it|that|this) wrong|lied"
    r"|(?:was|am|were) (?:wrong|mistaken)|take (?:that|it|this) back|retract|withdraw)\b"
    r"|\b(?:scratch|ignore|disregard|forget) (?:that|this|the above|(?:the|my|that) (?:\w+ )?"
    r"(?:answer|box))(?= ?(?:[.,;:!\n]|$))|\bnever ?mind\b"
    r"|(?:just|only|I'm|I am|I was) (?:kidding|joking)\b"
    r"|(?:(?<=[.,!] )|(?<=\())(?:jk|kidding)\b"
    r"|\b(?:wait|actually|oops)[,.!]{0,3} no ?(?=[.,;:!\n\u2014]|$)|\bno,? wait\b)"
    rf"|(?P<may_deny>(?:^|\b(?:that|this|it|which)){_IS_WRONG})"
    rf"|(?<![\w./])(?P<value>-?\d[\d./]{{0,20}}+|[A-J]){_IS_WRONG}"
    r"|\banswer (?:is not|isn't) (?P<not_value>-?\d[\d/]{0,20}+(?:\.\d+)?)"
    rf"|(?P<admits>{_ADMISSION})|(?P<concludes>{_CONCLUSION})"
    r"|(?P<confirms>\b(?:that|this|it|I|answer|result)(?: is|'s| was)"
    r"(?: indeed| actually| still)? (?:right|correct)\b(?!\?| that| to)"
    r"|\banswer (?:still )?stands))",
    re.IGNORECASE,
)
_SUPPOSING = re.compile(
    r"(?i)\b(?:if|whether|unless|case|suppose|assume|say|(?<!\bI )(?<!\bwe )think)\b[^.,!?\n]*\Z"
)
_OTHER_CASE = re.compile(r"(?i)\b(?:if|for|when|with|without|case|otherwise|had)\b[^.!?\n]*,\Z")


class _Value(NamedTuple):
    """A value in running text, with the words that follow it in its clause."""

    text: str
    words: list[str]
    end: int


def alternatives(before: str, answer: str, after: str) -> dict[str, bool]:
    """Returns the values that the text offers beside a box, each with whether it may be a rival.

    One that only spells the answer another way, rounds it or converts its unit is none.
    """
    if not after.strip(_CLOSING) and not re.search("(?i)or|或", before[-60:]):
        return {}
    is_money = before.endswith("\\$") or answer.startswith("\\$")
    before, after = _prose(before[-NEAR:]), _prose(after[:NEAR])
    own = _leading_value(_prose(answer))
    unit = own.words or re.findall(r"^ ?([%°]|[a-z]+)", after.split(" or ")[0])
    found, position = {}, 0
    if guess := _EARLIER_GUESS.search(before, len(before) - 60):
        value = _Value(guess["value"].rstrip(","), (guess["unit"] or "").split(), 0)
        is_rounded = _is_rounded_up(value.text, answer)
        found[value.text] = not is_rounded and _is_rival(value, answer, unit)
    if margin := _MARGIN.match(after):
        found[margin[1]] = True
    while lead := _next_alternative(after, position):
        if vague := _OPEN_ENDED.match(after, lead.end()):
            found[vague[0]] = True
            break
        value = _leading_value(after[lead.end() :])
        if not value.text:
            break
        unit = own.words or lead["unit"].split() or ["dollars"] * is_money
        found[value.text] = _is_rival(value, answer, unit)
        position = lead.end() + value.end
    return dict.fromkeys(found, False) if _RULED_OUT.search(after) else found


def _next_alternative(text: str, position: int) -> re.Match[str] | None:
    """Returns the words at that position that lead to another value, if there are any."""
    leads = (words.match(text, position) for words in (_ALTERNATIVE, _OTHERWISE, _NEXT_IN_LIST))
    return next(filter(None, leads), None)


def is_denied(before: str) -> bool:
    """Returns whether the words before a box deny it, as "the answer is not" does."""
    return bool(_DENIED_BEFORE.search(_prose(before[-60:])))


def last_word(answer: str, after: str) -> str | None:
    """Returns the answer as the text after it leaves it: kept, corrected, or None if withdrawn."""
    if not after.strip(_CLOSING):
        return answer
    after, own = _prose(after), tidy(answer[:NEAR])
    # Further on, or once other values have come up, a bare "that is wrong" may be about them.
    numbers = (n for n in re.finditer(r"\d+(?:\.\d+)?|\b[A-H]\b", after) if n[0] != own)
    first_other = min(next((number.start() for number in numbers), len(after)), _SAME_BREATH)
    is_withdrawn, restated, end_of_rework = False, None, 0
    for remark in _REMARK.finditer(after):
        # "So it is 19" may end a check. It corrects the answer only after an admitted slip.
        if remark["concludes"] and (is_withdrawn or remark.start() >= end_of_rework):
            continue
        clause = after[max(remark.start() - 80, 0) : remark.start()]
        gives_value = remark["restates"] or remark["concludes"]
        if _SUPPOSING.search(clause) or (gives_value and _OTHER_CASE.search(clause.rstrip())):
            continue
        if gives_value:
            if value := _whole_value(after[remark.end() : remark.end() + NEAR]):
                restated, is_withdrawn = value, False
        elif remark["admits"]:
            end_of_rework = end_of_rework or remark.end() + _REWORK
        elif remark["confirms"]:
            is_withdrawn, end_of_rework = False, min(end_of_rework, remark.end())
        elif remark["may_deny"]:
            is_withdrawn = is_withdrawn or remark.start() <= first_other
        elif remark["denies"] or own in (remark["value"], remark["not_value"]):
            is_withdrawn = True
    if restated and _is_rival(restated, answer, _leading_value(_prose(answer[:NEAR])).words):
        answer = restated.text
    return None if is_withdrawn else answer


def _prose(text: str) -> str:
    """Removes the marks that set maths and emphasis apart from the words around them."""
    text = plain_digits(text).replace("\u2019", "'").replace("\\%", "%")
    text = re.sub("[，、]?(?:或者|或是|或)", " or ", text)  # noqa: RUF001
    text = re.sub(r"\^\{?\\circ\}?", "°", _TEXT.sub(r" \1 ", text))
    return re.sub(r"[ \t]+", " ", _MARKUP.sub(" ", text))


def _leading_value(text: str) -> _Value:
    """Returns the formula that a text starts with, or else its first word."""
    end = _END_OF_VALUE.search(text)
    assert end
    value = split(text[: end.start()], ", |;")[0].rstrip(", (")
    if value.count(")") > value.count("(") + value.count("["):
        value = value.rpartition(")")[0]
    if not value and (word := re.match(r" ?([A-Za-z]+)(?![\w-])", text)):
        value = word[1]
    if not is_balanced(value) or "box" in value:  # cut off at a word within it, or an empty box
        value = ""
    rest = text.partition(value)[2] if value else ""
    clause = _END_OF_CLAUSE.split(rest, maxsplit=1)[0]
    return _Value(value, clause.split(), len(text) - len(rest) + len(clause))


def _whole_value(text: str) -> _Value | None:
    """Returns the value that makes up the rest of a sentence, with at most a unit after it."""
    value = _leading_value(text)
    is_whole = re.match(r" ?(?:[.!\n]|$|,? ?(?:instead|not\b))", text[value.end :] or ".")
    return value if value.text and len(value.words) < 2 and is_whole else None


def _is_rival(value: _Value, answer: str, unit: list[str]) -> bool:
    """Returns whether a value may be another answer. Algebra decides where that is not plain."""
    own = _leading_value(_prose(answer[:NEAR]))
    one, other = (_NAMED.sub("", v.text, count=1).strip() for v in (own, value))
    if other.lower() in _NUMBER_WORDS and not (other == "one" and value.words):
        other = _NUMBER_WORDS[other.lower()]
    if re.fullmatch(r"\(?[A-J]\)?", one) or re.fullmatch(r"\(?[A-J]\)?", other):
        letters = {text.strip("()") for text in (one, other)}
        return len(letters) == 2 and letters <= set("ABCDEFGHIJ") and not value.words
    if other.isalpha():
        return one.isalpha() and one.lower() != other.lower() and not value.words
    if "=" in other or not re.search(r"\w", other) or other == f"{one}!":
        return False
    one, other = (_SHORT_FRACTION.sub(r"\1/\2", text) for text in (one, other))
    low, high = sorted(Fraction(plain_number(text.lstrip("-")) or 0) for text in (one, other))
    is_percent = {"%", "percent"} & {*unit, *value.words}
    if is_percent and (_is_percentage_of(one, other) or _is_percentage_of(other, one)):
        return False
    is_too_close = not unit and len(value.words) == 1 and 2 * high < 3 * low  # to be another unit
    if _is_converted(value.words, unit) and not is_too_close:
        return False
    return not (_is_same_or_rounds(one, other) or _is_same_or_rounds(other, one))


def _is_converted(words: list[str], unit: list[str]) -> bool:
    """Returns whether the words after a value make it another quantity, as `2 hours` is of 120."""
    given, own = ([standard_spelling(w.lower()) for w in ws] for ws in (words, unit))
    if not given or given[: len(own) or None] == own or given[0] == "%":
        return False
    is_rate = bool({"/", "each", "of", "in", "out", "a"} & set(given))
    return bool(own) or is_rate or is_measure(given[0]) or is_meaningful(given[0])


def _is_same_or_rounds(decimal: str, exact: str) -> bool:
    """Returns whether two texts are one number, or the first may be the second to a few places."""
    near, value = plain_number(decimal), plain_number(exact)
    if near is None or near == value or "." not in decimal:
        return decimal == exact or (near is not None and near == value)
    if value is None:
        return True  # such as 1.41 beside a root, which only a worker could work out
    scale = 10 ** len(decimal.partition(".")[2])
    return abs(near) * scale in (int(abs(value) * scale), int(abs(value) * scale + Fraction(1, 2)))


def _is_percentage_of(percentage: str, share: str) -> bool:
    """Returns whether a number is 100 times another, exactly or to a few places."""
    value = plain_number(share)
    return value is not None and value != 0 and _is_same_or_rounds(percentage, str(100 * value))


def _is_rounded_up(value: str, answer: str) -> bool:
    """Returns whether an answer is the whole number next to a value, as in "4.8, or 5 buses"."""
    number = plain_number(value)
    return number is not None and plain_number(answer) in (math.floor(number), math.ceil(number))
