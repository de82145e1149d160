"""A reward for prompts with no gold answer: an ending, a moderate length, and varied words."""

from xdapo.judge.protocol import Judger
from xdapo.types import Problem, Verdict

_ENDINGS = (".", "!", "?", "\u3002", "\uff01", "\uff1f")


class StyleJudger(Judger):
    def accepts(self, problem: Problem) -> bool:
        return True

    async def judge(self, response: str, problem: Problem) -> Verdict:
        text, words = response.strip(), response.lower().split()
        size, distinct = len(text), len(set(words)) / len(words) if words else 0.5
        parts = {
            "ending": 0.2 * text.endswith(_ENDINGS),
            "length": -0.1 if size > 300 else 0.2 if size >= 20 else 0.1 if size >= 10 else 0.0,
            "variety": 0.2 if distinct > 0.7 else -0.2 if distinct < 0.3 else 0.0,
        }
        return Verdict(round(sum(parts.values()), 9), parts=parts)  # equal sums must be equal

    def forfeit(self, problem: Problem) -> Verdict:
        return Verdict(-1.0)
