"""A reward for prompts that have no gold answer."""

from xdapo.judge.protocol import TextJudger
from xdapo.types import Problem, Verdict

_ENDINGS = (".", "!", "?", "\u3002", "\uff01", "\uff1f")


class StyleJudger(TextJudger):
    """Rewards a finished sentence, a moderate length and varied words."""

    def accepts(self, problem: Problem) -> bool:
        return True

    async def judge(self, response: str, problem: Problem) -> Verdict:
        text, words = response.strip(), response.lower().split()
        parts = {
            "ending": 0.2 if text.endswith(_ENDINGS) else 0.0,
            "length": _length_reward(len(text)),
            "variety": _variety_reward(words),
        }
        return Verdict(round(sum(parts.values()), 9), parts=parts)  # equal sums must be equal

    def default_verdict(self, problem: Problem) -> Verdict:
        return Verdict(-1.0)


def _length_reward(characters: int) -> float:
    if characters > 300:
        return -0.1
    if characters >= 20:
        return 0.2
    return 0.1 if characters >= 10 else 0.0


def _variety_reward(words: list[str]) -> float:
    if not words:
        return 0.0
    distinct = len(set(words)) / len(words)
    if distinct > 0.7:
        return 0.2
    return -0.2 if distinct < 0.3 else 0.0
