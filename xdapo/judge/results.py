"""Checks what a user's reward function returns, and turns it into plain Python values."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from typing import Any

from xdapo.judge.protocol import right_or_wrong
from xdapo.types import Verdict


def as_scalar(value: Any) -> Any:
    """Returns the Python value of a NumPy number, or of an array or tensor with one element."""
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:
        return value.item()
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, Real | Decimal)


def as_verdict(result: Any) -> Verdict:
    """Converts a bool, a number or a Verdict to a verdict of finite Python values."""
    result = as_scalar(result)
    if isinstance(result, bool):
        return right_or_wrong(result)
    if is_number(result):
        result = Verdict(result)
    if not isinstance(result, Verdict):
        raise TypeError(f"a judger returns a bool, a number or a Verdict, not {result!r:.80}")
    verdict = Verdict(
        reward=float(as_scalar(result.reward)),
        correct=None if result.correct is None else bool(result.correct),
        parts={str(name): float(as_scalar(value)) for name, value in result.parts.items()},
        answer=None if result.answer is None else str(result.answer),
    )
    if not all(map(math.isfinite, (verdict.reward, *verdict.parts.values()))):
        raise ValueError(f"the judger gave a value that is not finite: {verdict}")
    return verdict


def one_for_each(result: Any, count: int) -> list[Any]:
    """Returns the items of a list, array or tensor, which must hold one for each response."""
    if isinstance(result, str | Mapping | set) or not isinstance(result, Iterable):
        raise TypeError(f"expected a list with a result for each response, not {result!r:.80}")
    if len(items := [as_scalar(item) for item in result]) != count:
        raise ValueError(f"the function gave {len(items)} results for {count} responses")
    return items
