"""The worker process for what may take any time: algebra, and reading a huge response.

It reads JSON lines: the text in chunks, then [gold, extract, question, deadline]. It replies with
[answer, correct], or null if memory ran out. Its first line, a null, says that it is ready.
"""

import ctypes
import json
import logging
import math
import resource
import signal
import sys
from typing import NoReturn

import psutil
import sympy.physics.units  # noqa: F401  `simplify` needs it, and it evaluates text as it loads
from sympy.parsing import sympy_parser

from xdapo.judge.math import algebra
from xdapo.judge.math.copies import copies_question
from xdapo.judge.math.equivalence import equivalent
from xdapo.judge.math.extract import read_answer
from xdapo.judge.math.plain import compare_plainly

_SPARE_BYTES = 1 << 30
_PR_SET_PDEATHSIG = 1


def confine() -> None:
    """Stops sympy from running text as code, caps memory, and ties this process to its parent."""
    # `sympify`, `S`, `Number` and `parse_expr` all run a string through this one function.
    sympy_parser.eval_expr = _refuse_to_evaluate
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        limit = psutil.Process().memory_info().vms + _SPARE_BYTES
        inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
        if inherited == resource.RLIM_INFINITY or limit < inherited:
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _refuse_to_evaluate(*_: object) -> NoReturn:
    raise ValueError("text is never run as code")


def _judge(text: str, gold: str, extract: str | None, question: str) -> tuple[str, bool]:
    answer = read_answer(text, extract) if extract else text
    if (plainly := compare_plainly(answer, gold)) is False:
        return answer, False
    algebra.clear_caches()
    try:
        is_equal = plainly or equivalent(answer, gold)
        return answer, is_equal and not (question and copies_question(answer, gold, question))
    except MemoryError:
        raise
    except Exception:  # sympy's, on nonsense. As an error it would spare the answer its penalty.
        return answer, False


def main() -> None:
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr
    confine()
    equivalent("\\frac{|x|}{2} + |x|", "|3x/2|")  # the first call is slow: not within a deadline
    print("null", file=replies, flush=True)
    chunks: list[str] = []
    for line in sys.stdin:
        if isinstance(message := json.loads(line), str):
            chunks.append(message)
            continue
        gold, extract, question, deadline_s = message
        signal.alarm(math.ceil(deadline_s) + 2)  # where no signal tells of the parent's death
        try:
            reply = _judge("".join(chunks), gold, extract, question)
        except MemoryError:
            reply = None
        signal.alarm(0)
        chunks.clear()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
