"""Finds the formulas of a question that are left for the reader to work out.

It does not rely on dollar signs, which plain-text questions lack and templates leave unpaired: a
formula is whatever lies between words, punctuation and the delimiters of maths.
"""

import math
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from xdapo.judge.math.notation import WORD, is_pronounceable, normalise, split
from xdapo.judge.math.structure import NAME, join_thousands

SIGN = "[=<>≤≥≠≈]"

_DELIMITER = re.compile(
    r"(?<!\\)\\[()\[\]]|\\(?:begin|end)\{(?:align|aligned|split|equation|gather|eqnarray)\*?\}"
    r"|`|\n\s*\n|/(?:no_)?think\b|(?<=[\w)!]) *\n *(?=\w|\([A-Ea-e]\))"
    r"|(?<![\w)}])\*\*(?=\S)|(?<=\S)\*\*(?![\w(-])"
)
_OPERAND_END = r"(?<=[\d)}!a-z])"
# In order, on the normalised question.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (rf"\\\$|{WORD}(?=[A-Ea-e]\b ?[).:])", ""),
        (r"(?<![\w)}])(?:\( ?A ?\)|(?<![(,])A[).:](?= |\$))(?=.{1,300}\bB ?[).:])", " . "),
        (r"(?<=[ $])(?:\( ?[B-E] ?\)|(?<![-+=,] )[B-E][).:](?= |\$))", " or "),
        (r"(?<![^ $])(?<![-+=,] )\(?[a-e]\)(?= )", " , "),
        (r"(?<=\d) ?x (?=\d)|(?<=\d)x(?=\d)", r" \\cdot "),
        (rf"[ $]+{WORD}?(?:times|multiplied {WORD}?by)[ $]+(?=[-\d(\\])", r" \\cdot "),
        (rf"[ $]+{WORD}?(?:divided {WORD}?by|over)[ $]+(?=[-\d(\\])", r" \\div "),
        (rf"[ $]+{WORD}?plus[ $]+", " + "),
        (rf"[ $]+{WORD}?minus[ $]+", " - "),
        (r"[ $]+squared\b", "^{2}"),
        (r"[ $]+cubed\b", "^{3}"),
        (r"[ $]+factorial\b", "!"),
        (r"[ $]+(?:raised )?to the (?:power (?:of )?)?\$?(-?\d+)(?:st|nd|rd|th)?", r"^{\1}"),
        (r"square root of \$?([\d.]*\d)", r"\\sqrt{\1}"),
        (r"cube root of \$?([\d.]*\d)", r"\\sqrt[3]{\1}"),
        (r"(\d+)[ $]+choose[ $]+(\d+)", r"\\binom{\1}{\2}"),
        (rf"{_OPERAND_END}(%|\}}|/\d+)[ $]+of[ $]+(?=[\d\\])", r"\1 \\cdot "),
        (r"\$ *(?=[+*/]|\\cdot|\\times|\\div)|([-+*/]|\\cdot|\\times|\\div) *\$", r" \1 "),
    )
]
_PIECE = re.compile(
    rf"\\(?:begin|end)\{{\w+\}}|\\[A-Za-z]+|\\.|{WORD}?[A-Za-z]+|\d+\.(?=\\(?:overline|bar|dot))|\d*\.?\d+|."
)
_OTHER_SCRIPT = re.compile("[À-\u024f\u0400-\u1fff\u2e80-\ud7ff]")  # Greek letters are maths
_SHORT_WORD = re.compile("(?i)an|as|at|be|by|do|if|in|is|it|no|of|on|or|so|to|up|vs|we")
# Two values that words combine: what precedes the first, what lies between, and their formula.
_IN_WORDS = (
    ("product of|multiply", "and|by|with", r"({})\cdot({})"),
    ("sum of|add", "and|to", "({})+({})"),
    ("difference (?:of|between)", "and", "({})-({})"),
    ("subtract", "from", "({1})-({0})"),
    ("quotient of|divide", "and|by", r"({})\div({})"),
)
_CHOOSING = re.compile(
    r"(?i)\b(?:which|choose|select|pick|order|sort|arrange|compare|median|least|m(?:ax|in)imum"
    r"|(?:larg|small|great|bigg|less|high|low|clos|near)e(?:r|st))\b|哪|最[大小]|较[大小]"
)
_REWRITING = re.compile(
    r"(?i)\b(?:simpl(?:if|est)|reduc|rationali|conver[ts]|(?:re)?writ|express(?:ed)?\b|factor[ i]"
    r"|decimal|(?:an?|what|which) (?:\w+ )?(?:fraction|percent)|mixed number|notation|radians"
    r"|in(?:to)? degrees|many degrees|lowest terms|form\b)|化[简成为]|小数|分数"
)
_EVALUATING = re.compile(r"(?i)(?:\b(?:compute|evaluate|calculate|find|what is|value of)|计算)\W*$")
_COMMAND = re.compile(r"(?i)\b(?:compute|evaluate|calculate|simplify|expand|factor)\W*$")
_CONSTANT = r"(?:\\sqrt\{\d+\}|\\pi|i)"
# A number as an answer would give it, if its fraction is reduced and its root holds no square.
_FINAL_FORM = re.compile(
    rf"-?(?:\d*\.?\d+(?:\\(?:cdot|times)10\^\{{-?\d+\}})?|\d*\.\d*\\overline\{{\d+\}}"
    rf"|(?:\d+_)?-?(?P<top>\d*){_CONSTANT}?(?:/(?=.)(?P<bottom>\d*){_CONSTANT}?)?|\\infty)[%°]?"
)
_LARGEST_ROOT = 1000  # of a square that is looked for under a root


class _Run(NamedTuple):
    """A formula, and the words and punctuation between it and its neighbours."""

    before: str
    text: str
    after: str


def unworked_formulas(question: str) -> list[str]:
    """Returns the formulas that an answer must not just repeat.

    Options to choose from are left out. So are values in their final form, unless the question
    asks to rewrite them.
    """
    runs = _runs(_normalised(question))
    is_choosing = bool(_CHOOSING.search(question))
    options = set()
    for one, other in pairwise(runs):
        between = one.after.replace("$", " ").strip()
        are_values = not re.search(SIGN, one.text + other.text)
        is_list = is_choosing and are_values and re.fullmatch(r"[,; ]*(?:and)?", between)
        is_pair = re.fullmatch(r"[,;]? *(?:or|vs\.?|versus|还是)", between)
        if (is_list or is_pair) and not _COMMAND.search(one.before[-40:]):
            options |= {one, other}
    found = list(_combined_in_words(runs))
    for run in runs:
        if run not in options:
            sides = split(run.text, SIGN)
            is_asked = _asks_to_rewrite(run)
            found += [side for side in sides if side and (is_asked or not _is_final(side))]
            if len(sides) > 1 and all(sides) and (is_asked or not all(map(_is_final, sides))):
                found.append(run.text)
    return list(dict.fromkeys(found))


def _normalised(question: str) -> str:
    """Returns the question in the one spelling of `normalise`, with `$` for every delimiter."""
    text = _DELIMITER.sub("$", question.replace("÷", r" \div ").replace("。", ". "))
    text = normalise(re.sub(r"\\!|(?<=\d)\\,(?=\d{3})", "", text).replace("\\,", " "))
    text = join_thousands(text.replace("{,}", ","), if_in_doubt=True)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _runs(text: str) -> list[_Run]:
    """Splits a question into its formulas."""
    spans, start, depth = [], 0, 0
    for piece in _PIECE.finditer(text + "$"):
        if _is_prose(piece) or (piece[0] in ",;:&)" and depth <= 0 and not _is_ratio(piece)):
            formula = _without_open_ends(text[start : piece.start()])
            if re.search(r"\w", formula):
                start = text.index(formula, start)
                spans.append((start, start + len(formula)))
            start, depth = piece.end(), 0
        elif piece[0].startswith(("(", "[", "{", "\\{", "\\begin")):
            depth += 1
        elif piece[0].startswith((")", "]", "}", "\\}", "\\end")):
            depth -= 1
    ends = [0, *(position for span in spans for position in span), len(text)]
    parts = [text[start:end] for start, end in pairwise(ends)]
    return [_Run(*parts[index : index + 3]) for index in range(0, len(parts) - 1, 2)]


def _is_prose(piece: re.Match[str]) -> bool:
    """Returns whether a piece of a question is a word or a stop, which ends a formula."""
    text, start, end = piece[0], *piece.span()
    if text[0] == WORD or text in '$.?"“”—' or _OTHER_SCRIPT.match(text):
        return True
    if not text.isalpha():
        return False
    if len(text) == 1:  # the article, or the end of "what's"
        is_article = text in "aAI" and re.match(r" (?:[A-Za-z]{2}|\$)", piece.string[end : end + 3])
        is_joined = re.search(r"[-+=/\d] ?$|\$$", piece.string[max(start - 2, 0) : start])
        return bool(is_article and not is_joined) or piece.string[start - 1 : end] == "'s"
    neighbours = piece.string[start - 1 : start] + piece.string[end : end + 1]
    if len(text) <= 3 and re.search(r"[\d^+=*/{}]", neighbours):
        return False
    return is_pronounceable(text) or bool(_SHORT_WORD.fullmatch(text))


def _is_ratio(piece: re.Match[str]) -> bool:
    start = piece.start()
    around = piece.string[max(start - 2, 0) : start + 3]
    return piece[0] == ":" and bool(re.search(r"\d:\d|\d : \d", around))


def _without_open_ends(formula: str) -> str:
    """Strips what belongs to the sentence, such as the bracket of an aside."""
    formula = formula.lstrip(" '!").rstrip(" '(_=[/-")
    extra = len(re.findall(r"[(\[]", formula)) - len(re.findall(r"[)\]]", formula))
    if extra > 0:
        return formula.removeprefix("(").strip()
    return formula.removesuffix(")").strip() if extra else formula


def _combined_in_words(runs: list[_Run]) -> Iterator[str]:
    """Yields the formula of each phrase such as "the product of 17 and 23"."""
    for one, other in pairwise(runs):
        for lead, link, formula in _IN_WORDS:
            is_linked = re.fullmatch(link, one.after.strip(" $"))
            if is_linked and re.search(rf"(?i)\b(?:{lead})[ $]*$", one.before[-40:]):
                yield formula.format(one.text, other.text)


def _asks_to_rewrite(run: _Run) -> bool:
    """Returns whether a formula's own clause asks for its value, or for another form of it."""
    before, after = (text.replace("$", " ") for text in (run.before[-120:], run.after[:120]))
    clauses = re.split(r"[.,;?]", before)
    lead = " ".join(clauses[-1:] if clauses[-1].strip() else clauses[-2:])
    rest = re.split(r"[.,;?]", after)[0]
    is_evaluated = _EVALUATING.search(lead) and not rest.strip(" =")
    return bool(is_evaluated or _REWRITING.search(f"{lead} {rest}"))


def _is_final(formula: str) -> bool:
    """Returns whether a formula is a name, or a number with nothing left to work out."""
    if re.fullmatch(NAME, formula):
        return True
    formula = re.sub(r"(?<=\d) ?(?=\\frac)|(?<=\d) (?=\d+/)", "_", formula).replace(" ", "")
    formula = re.sub(r"\\frac\{((?:[^{}]|\{\d+\})+)\}\{((?:[^{}]|\{\d+\})+)\}", r"\1/\2", formula)
    form = _FINAL_FORM.fullmatch(formula) if len(formula) < 100 else None
    if not form or len(re.findall(_CONSTANT, formula)) > 1:
        return False
    if form["bottom"] and math.gcd(int(form["top"] or 1), int(form["bottom"])) != 1:
        return False
    radicands = [int(number) for number in re.findall(r"\\sqrt\{(\d+)", formula)]
    has_square = any(n < 2 or n % k**2 == 0 for n in radicands for k in range(2, _LARGEST_ROOT))
    return not has_square and form["bottom"] != "1"
