"""Builds any judger from its config."""

from xdapo import config as c
from xdapo.config.judging import AnyJudger
from xdapo.judge.any_gold import AnyGold
from xdapo.judge.combined import AfterMarker, SourceJudger, WeightedJudger
from xdapo.judge.function import FunctionJudger, GroupJudger
from xdapo.judge.math.judger import MathJudger
from xdapo.judge.math.strict import StrictJudger
from xdapo.judge.protocol import Judger
from xdapo.judge.style import StyleJudger
from xdapo.judge.trl import TRLJudger
from xdapo.judge.verl import VerlJudger


def build_judger(
    config: AnyJudger, is_inner: bool = False, has_environments: bool = False
) -> Judger:
    """Returns the judger that a config describes. It starts no process until one is needed."""
    judger: Judger
    match config:
        case c.MathJudger():
            judger = AnyGold(MathJudger(config))
        case c.StrictJudger():
            judger = AnyGold(StrictJudger())
        case c.StyleJudger():
            judger = StyleJudger()
        case c.FunctionJudger():
            judger = FunctionJudger(config)
        case c.GroupJudger():
            judger = GroupJudger(config)
        case c.TRLJudger():
            judger = TRLJudger(config, has_environments)
        case c.VerlJudger():
            judger = VerlJudger(config)
        case c.WeightedJudger():
            judger = WeightedJudger(_build_each(config.judgers, has_environments), config.weights)
        case c.SourceJudger():
            judger = SourceJudger(_build_each(config.judgers, has_environments))
    if config.after is None:
        return judger
    # A built-in judger gives no less than its default, and the scorer lowers the outermost's.
    is_built_in = isinstance(config, c.MathJudger | c.StrictJudger | c.StyleJudger)
    return AfterMarker(judger, config.after, waits_for_group=is_inner and not is_built_in)


def _build_each(configs: dict[str, AnyJudger], has_environments: bool) -> dict[str, Judger]:
    return {
        name: build_judger(config, is_inner=True, has_environments=has_environments)
        for name, config in configs.items()
    }
