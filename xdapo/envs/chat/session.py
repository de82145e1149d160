"""One episode of an agent: each of its requests becomes a turn in one of the rollout's sequences.

A request that repeats an earlier one, its answer and then more messages goes on in that sequence,
so the model sees the very tokens that it sampled. Any other request starts a new sequence.
"""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xdapo.data.sampler import derive_seed
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import RolloutJob, SingleTurn
from xdapo.envs.chat.completion import Completion
from xdapo.envs.chat.recorded import RecordedTurns, request_digest
from xdapo.envs.chat.request import ChatRequest, RequestError
from xdapo.envs.decoding import ResponseDecoder
from xdapo.envs.protocol import ToolSpec, Turn
from xdapo.envs.rendering import TurnRenderer, call_id
from xdapo.envs.tool_calls import ParsedTurn
from xdapo.envs.tool_formats import ToolFormat
from xdapo.errors import InputError
from xdapo.types import FinishReason, Messages, Prompt, TokenSequence
from xdapo.utils.tasks import cancel_all

_MAX_CALLS = 100  # in one answer, so that their ids are distinct


@dataclass(frozen=True)
class SessionRules:
    """Holds what all of an agent's episodes share."""

    turn: SingleTurn
    renderer: TurnRenderer
    tool_format: ToolFormat
    decoder: ResponseDecoder
    max_turns: int
    max_length: int  # of a sequence with its prompt


@dataclass(frozen=True)
class _History:
    """The conversation that a sequence holds, as its agent knows it."""

    messages: Messages
    tools: list[ToolSpec] | None


class Session:
    """Answers the requests of one episode, and records their tokens in its rollout."""

    def __init__(self, job: RolloutJob, rules: SessionRules) -> None:
        self.max_length = rules.max_length
        self.limit_reached: FinishReason | None = None  # set once a request is refused for a limit
        self.is_cut_off = False  # `sampler.max_tokens` or the context has ended a turn
        self._job = job
        self._rules = rules
        self._recorded, self._recorded_at = RecordedTurns(job.rollout), job.version()
        self._answers: list[asyncio.Future[Completion]] = []
        self._extendable: dict[int, _History] = {}  # by sequence, unless it is generating
        self._num_waiting = 0
        self._waiting_since = 0.0
        self._waited_s = 0.0
        self._has_agent_ended = False
        if job.rollout.requests:
            job.rollout.restart()
            job.on_progress()

    def clock(self) -> float:
        """Returns the time, less all that the agent has spent waiting for the model."""
        return (self._waiting_since if self._num_waiting else time.monotonic()) - self._waited_s

    def submit(self, request: ChatRequest) -> asyncio.Future[Completion]:
        """Starts the turn that a request asks for, or raises a RequestError."""
        if len(self._answers) == self._rules.max_turns:
            self.limit_reached = FinishReason.STOP
            raise RequestError(
                f"the episode has made its {self._rules.max_turns} requests (agent.max_turns)",
                "max_turns_exceeded",
            )
        budget = self._rules.turn.sampling.max_tokens - self._job.rollout.length
        answer: asyncio.Future[Completion]
        if budget <= 0:  # an empty answer lets the agent end in its own way, and give its reward
            self.is_cut_off = True
            answer = asyncio.get_running_loop().create_future()
            answer.set_result(Completion({"role": "assistant", "content": ""}, "length", 0, 0))
        else:
            index, sampling = self._begin_turn(request, budget)
            self._start_waiting()
            answer = asyncio.create_task(self._generate(request, index, sampling))
        self._answers.append(answer)
        return answer

    async def finish(self) -> None:
        """Waits for the turns that the agent left behind, and raises any error of the engine's."""
        self._has_agent_ended = True
        await asyncio.gather(*self._answers)

    async def abandon(self) -> None:
        await cancel_all(*self._answers)

    def _begin_turn(self, request: ChatRequest, budget: int) -> tuple[int, SamplingParams]:
        """Adds the request's tokens to a sequence. Returns its index, and the turn's sampling."""
        try:
            index = self._extend_sequence(request)
            if index is None:
                index = self._start_sequence(request)
        except InputError as error:  # the chat template does not take these messages
            raise RequestError(str(error)) from None
        sequence, sampling = self._job.rollout.sequences[index], self._rules.turn.sampling
        assert sequence.own_prompt
        context = np.concatenate([sequence.own_prompt.ids, sequence.ids])
        most = min(request.max_tokens or budget, budget, self.max_length - len(context))
        sampling = replace(
            sampling,
            max_tokens=len(sequence.ids) + most,
            stop_strings=sampling.stop_strings + request.stop,
        )
        sequence.requests += (request_digest(context, request),)
        if self._job.version() != self._recorded_at:  # the buffer has not seen them grow stale
            self._recorded.clear()
        self._job.rollout.num_discarded -= self._recorded.give_back(sequence)
        if sequence.finish is None and len(sequence.ids) >= sampling.max_tokens:
            sequence.finish = FinishReason.LENGTH  # it had more of the budget the first time
        self._job.on_progress()
        return index, sampling

    def _extend_sequence(self, request: ChatRequest) -> int | None:
        """Appends the request's new messages to the sequence that it extends, if there is one."""
        for index, history in reversed(self._extendable.items()):
            count = len(history.messages)
            added = request.messages[count:]
            if not added or any(message["role"] not in ("user", "tool") for message in added):
                continue
            if request.tools != history.tools or not _is_same(
                request.messages[:count], history.messages
            ):
                continue
            sequence = self._job.rollout.sequences[index]
            assert sequence.own_prompt
            room = self.max_length - len(sequence.own_prompt.ids) - len(sequence.ids) - 1
            shown = self._rules.tool_format.observation(added)
            ids = self._rules.renderer.observation_ids(shown, int(sequence.ids[-1]), room)
            if ids is None:  # the template may make it shorter, by dropping earlier thinking
                return None
            sequence.add_observation(added, ids)
            del self._extendable[index]
            return index
        return None

    def _start_sequence(self, request: ChatRequest) -> int:
        rollout, rules = self._job.rollout, self._rules
        shown = rules.tool_format.prompt(request.messages, request.tools)
        ids = rules.renderer.prompt_ids(*shown, most=self.max_length - 1)
        if ids is None:
            self.limit_reached = FinishReason.LENGTH
            raise RequestError(
                f"the model's maximum context length is {self.max_length} tokens "
                "(data.max_prompt_tokens plus sampler.max_tokens), and these messages fill it",
                "context_length_exceeded",
            )
        if not len(ids):
            raise RequestError("messages: they make an empty prompt")
        if rollout.requests:
            seed = derive_seed(rollout.seed, len(rollout.sequences))
            rollout.later_sequences += (TokenSequence(seed, rollout.temperature),)
        rollout.sequences[-1].own_prompt = Prompt(request.messages, ids)
        return len(rollout.later_sequences)

    async def _generate(
        self, request: ChatRequest, index: int, sampling: SamplingParams
    ) -> Completion:
        rollout = self._job.rollout
        sequence = rollout.sequences[index]
        try:
            await self._rules.turn.generate(self._job, sequence, sampling)
        finally:
            self._stop_waiting()
        if not self._has_agent_ended:  # a judger must not read a turn that the agent never got
            rollout.last_sequence = index
        self._job.on_progress()
        completion, is_whole = self._read_turn(request, sequence, sampling)
        if (
            completion.finish_reason == "length"
            and completion.completion_tokens != request.max_tokens
        ):
            self.is_cut_off = True
        if is_whole:
            self._extendable[index] = _History(
                [*request.messages, completion.message], request.tools
            )
        return completion

    def _read_turn(
        self, request: ChatRequest, sequence: TokenSequence, sampling: SamplingParams
    ) -> tuple[Completion, bool]:
        """Returns the answer of a sequence's last turn, and whether it shows all of the turn."""
        decoder, ids = self._rules.decoder, sequence.last_turn()
        whole, has_stop_token = decoder.turn(ids), decoder.ends_in_stop(ids)
        ends = [whole.index(stop) for stop in sampling.stop_strings if stop in whole]
        text = whole[: min(ends, default=len(whole))]
        is_cut = sequence.finish is FinishReason.LENGTH and not has_stop_token and not ends
        message: dict[str, Any] = {"role": "assistant", "content": text}
        if request.tools and request.may_call_tools and not is_cut:
            stop_token = decoder.decode(ids[-1:]) if has_stop_token and not ends else ""
            parsed = self._rules.tool_format.parse(Turn(text, stop_token), request.tools)
            message |= _message_fields(parsed, position=len(request.messages))
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        if is_cut:
            finish_reason = "length"
        assert sequence.own_prompt
        prompt_tokens = len(sequence.own_prompt.ids) + len(sequence.ids) - len(ids)
        return Completion(message, finish_reason, prompt_tokens, len(ids)), not ends

    def _start_waiting(self) -> None:
        if not self._num_waiting:
            self._waiting_since = time.monotonic()
        self._num_waiting += 1

    def _stop_waiting(self) -> None:
        self._num_waiting -= 1
        if not self._num_waiting:
            self._waited_s += time.monotonic() - self._waiting_since


def _message_fields(parsed: ParsedTurn, position: int) -> dict[str, Any]:
    """Returns a turn's content, reasoning and calls. `position` is its place in the conversation.

    It returns nothing if a call is malformed: the agent then gets plain text, as from any server.
    """
    if len(parsed.calls) > _MAX_CALLS or any(call.error for call in parsed.calls):
        return {}
    # The ids depend on nothing else, so that a rerun of the agent sends the same requests.
    calls = [
        {
            "id": call_id(position * _MAX_CALLS + number),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for number, call in enumerate(parsed.calls)
    ]
    optional = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
    return {"content": parsed.content} | {key: value for key, value in optional.items() if value}


def _is_same(sent: Messages, known: Messages) -> bool:
    """Returns whether two conversations are equal, but for the ids of the last turn's calls."""

    def without_ids(message: dict[str, Any]) -> dict[str, Any]:
        return message | {"tool_calls": [c["function"] for c in message.get("tool_calls", ())]}

    return without_ids(sent[-1]) == without_ids(known[-1]) and sent[:-1] == known[:-1]
