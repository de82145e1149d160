"""Builds any judger from its config."""

from xdapo import config as c
from xdapo.config.judging import AnyJudger
from xdapo.judge.combined import AfterMarker, SourceJudger, WeightedJudger
from xdapo.judge.function import FunctionJudger
from xdapo.judge.math.judger import MathJudger
from xdapo.judge.math.strict import StrictJudger
from xdapo.judge.protocol import Judger
from xdapo.judge.style import StyleJudger


def build_judger(config: AnyJudger) -> Judger:
    """Returns the judger that a config describes. It starts no process until one is needed."""
    judger: Judger
    match config:
        case c.MathJudger():
            judger = MathJudger(config)
        case c.StrictJudger():
            judger = StrictJudger()
        case c.StyleJudger():
            judger = StyleJudger()
        case c.FunctionJudger():
            judger = FunctionJudger(config)
        case c.WeightedJudger():
            judger = WeightedJudger(_build_each(config.judgers), config.weights)
        case c.SourceJudger():
            judger = SourceJudger(_build_each(config.judgers))
    return judger if config.after is None else AfterMarker(judger, config.after)


def _build_each(configs: dict[str, AnyJudger]) -> dict[str, Judger]:
    return {name: build_judger(config) for name, config in configs.items()}
