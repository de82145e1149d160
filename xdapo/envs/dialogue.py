"""The environment of `c.Dialogue`, in which a function of the user's answers each turn."""

from xdapo import config as c
from xdapo.envs.protocol import Environment, Turn
from xdapo.errors import RunError
from xdapo.types import Problem, Step
from xdapo.user_code.binding import Binder
from xdapo.user_code.calls import Limits, UserCalls
from xdapo.user_code.errors import UserCodeError, report
from xdapo.user_code.worker import Call


class ReplyFunction:
    """The user's `reply`, which all rollouts share."""

    def __init__(self, config: c.Dialogue) -> None:
        limits = Limits("agent", config.workers, config.timeout_s, config.processes)
        self.calls = UserCalls([config.reply], limits)
        self.binder = Binder(config.reply, "agent.reply", "reply(messages, answer, **columns)")


class DialogueEnvironment(Environment):
    """Answers each turn but the last with what the user's `reply` function returns."""

    def __init__(self, reply: ReplyFunction, problem: Problem) -> None:
        self._reply = reply
        self._problem = problem

    async def step(self, turn: Turn) -> Step:
        if turn.is_last:
            return Step(done=True)
        columns = self._reply.binder.select(self._problem.columns)
        call = Call((turn.conversation(), self._problem.answer), columns)
        try:
            text = await self._reply.calls.run(call)
        except UserCodeError as error:
            report("agent.reply", error)
            raise RunError(f"agent.reply failed with {error}") from None
        if text is None:
            return Step(done=True)
        if not isinstance(text, str):
            raise RunError(f"agent.reply returns a string or None, not {text!r:.80}")
        return Step([{"role": "user", "content": text}])
