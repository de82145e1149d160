"""The process that compares answers with math-verify: a JSON line in, a JSON line out.

It is run as a script, so that it imports nothing of the package and starts quickly.
"""

import json
import logging
import signal
import sys
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify


def equivalent(answer: str, gold: str) -> bool:
    expected, given = _parse(gold), _parse(answer)
    if not verify(expected, given, timeout_seconds=None):
        return False
    # math-verify rounds, so it takes any two tiny numbers for equal.
    if _is_exact_number(expected[0]) and _is_exact_number(given[0]):
        return (expected[0].doit() - given[0].doit()).equals(0) is not False
    return True


def _parse(text: str) -> list[Any]:
    """As one box, so that the whole is read and not some number inside it."""
    config = [LatexExtractionConfig(boxed_match_priority=0)]
    return list(
        parse(f"\\boxed{{{text}}}", config, extraction_mode="first_match", parsing_timeout=None)
    )


def _is_exact_number(value: Any) -> bool:
    return (
        isinstance(value, sympy.Expr)
        and bool(value.is_number)
        and not value.has(sympy.Float, sympy.UnevaluatedExpr, sympy.oo, -sympy.oo)
    )


def main() -> None:
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    equivalent("\\frac{x}{2}", "x/2")  # the first call is slow, and must not use up a deadline
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        answer, gold, deadline_s = json.loads(line)
        signal.alarm(int(deadline_s) + 2)  # ends a stuck process even if its parent has died
        reply = equivalent(answer, gold)
        signal.alarm(0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
