"""The records that the parts of a run hand to each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Routes = NDArray[np.unsignedinteger[Any]]  # experts: [tokens read, layers with experts, top k]
Messages = list[dict[str, Any]]  # a chat: each message has a `role` and a `content`
Metrics = dict[str, float | None]  # None: not measured in this step


@dataclass(frozen=True, eq=False)
class Problem:
    """One row of the data: the prompt, its gold answer and the other columns."""

    id: str
    messages: list[dict[str, str]]
    answer: str
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row's other values
    prompt: Ids = field(default_factory=lambda: np.empty(0, np.int32))  # once rendered
    # The columns that `messages` and `answer` came from, as they were read.
    parsed_columns: Mapping[str, Any] = field(default_factory=dict)
    ground_truth: Any = None  # the answer as verl would pass it, which need not be text
    is_chat: bool = True  # False where TRL would see plain text
    answers: tuple[str, ...] = ()  # the items, where `answer` lists several right ones

    @property
    def question(self) -> str:
        """The user's last message, or "" for an episode that has none."""
        return next((m["content"] for m in reversed(self.messages) if m["role"] == "user"), "")

    @property
    def started_turn(self) -> str:
        """The start of the assistant's turn, if the prompt holds one for a response to continue."""
        is_started = self.messages and self.messages[-1]["role"] == "assistant"
        return self.messages[-1]["content"] if is_started else ""


@dataclass(frozen=True)
class Verdict:
    """What a judger makes of one response: its reward, and optionally how that came about.

    `correct` feeds the accuracy and the filter, `parts` names the terms of the reward, and `answer`
    is what the judger took the response to say.
    """

    reward: float
    correct: bool | None = None
    parts: Mapping[str, float] = field(default_factory=dict)
    answer: str | None = None


@dataclass(frozen=True)
class Step:
    """What an environment makes of one of the model's turns.

    `observation` is the text or the messages that the model reads next, and is needed unless the
    episode is `done`. `correct` feeds the accuracy and the filter; the last one given counts.
    """

    observation: str | Messages | None = None
    reward: float = 0.0
    done: bool = False
    correct: bool | None = None


class FinishReason(StrEnum):
    """Why a response ended: at a stop token or string, or at `max_tokens`."""

    STOP = "stop"
    LENGTH = "length"


class Fate(StrEnum):
    """What became of a generated response in the end."""

    TRAINED = "trained"
    FILTERED = "filtered"
    EXPIRED = "expired"
    FAILED = "failed"


class FilterResult(StrEnum):
    """What judging made of a group: it is kept, or why it is not."""

    KEPT = "kept"
    ALL_RIGHT = "all right"
    ALL_WRONG = "all wrong"
    CUT_OFF = "cut off"
    NO_ANSWER = "no answer found"
    SAME_SCORE = "same score"
    REFUSED = "refused by filter.keep"
    FAILED = "judger failed"


@dataclass(frozen=True, eq=False)
class Generation:
    """The tokens that one engine request made, all with one version of the weights."""

    ids: Ids
    logprobs: Floats
    version: int
    finish: FinishReason | None  # None: interrupted
    error: str | None = None  # the fault that interrupted it, if one did
    routes: Routes | None = None  # from the first token that the request had none for


# What a request returns if it is interrupted before its first token.
EMPTY_GENERATION = Generation(
    np.empty(0, np.int32), np.empty(0, np.float32), version=0, finish=None
)


class Prompt(NamedTuple):
    """The messages that a sequence begins with, and their tokens."""

    messages: Messages
    ids: Ids


class Observation(NamedTuple):
    """An environment's reply between two turns, and its range among the response's tokens."""

    start: int
    stop: int
    messages: Messages


@dataclass(eq=False)
class TokenSequence:
    """The tokens that follow one prompt: the model's turns, and the observations between them."""

    seed: int  # of its own random stream
    temperature: float
    ids: Ids = field(default_factory=lambda: np.empty(0, np.int32))
    logprobs: Floats = field(default_factory=lambda: np.empty(0, np.float32))  # the engine's
    mask: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, np.bool_))  # in the loss?
    versions: list[tuple[int, int]] = field(default_factory=list)  # (weight version, tokens) runs
    finish: FinishReason | None = None
    observations: tuple[Observation, ...] = ()
    routes: Routes | None = None  # of the prompt and the response, whose last token has none
    # The prompt, where an environment or an agent gave it in place of the problem's.
    own_prompt: Prompt | None = None
    requests: tuple[str, ...] = ()  # an agent's: a digest of the request that began each turn

    def prompt(self, problem: Problem) -> Prompt:
        return self.own_prompt or Prompt(problem.messages, problem.prompt)

    def as_posed(self, problem: Problem) -> Problem:
        """Returns the problem with the messages that this sequence was prompted with."""
        return replace(problem, messages=self.own_prompt.messages) if self.own_prompt else problem

    @property
    def num_sampled(self) -> int:
        """How many of its tokens the model wrote, which leaves out the observations."""
        return len(self.ids) - sum(
            observation.stop - observation.start for observation in self.observations
        )

    @property
    def num_routed(self) -> int:
        """How many tokens have their experts recorded."""
        return 0 if self.routes is None else len(self.routes)

    def extend(self, generation: Generation) -> None:
        """Appends an engine's new tokens. One without a finite log-prob is masked out."""
        self.finish = generation.finish
        count = len(generation.ids)
        if not count:
            return
        logprobs = generation.logprobs
        if len(logprobs) != count:  # with some missing, none can be matched to its token
            logprobs = np.full(count, np.nan, np.float32)
        self._append(generation.ids, logprobs, np.isfinite(logprobs), generation.version)
        if generation.routes is not None:
            self.add_routes(generation.routes)

    def add_routes(self, routes: Routes) -> None:
        self.routes = routes if self.routes is None else np.concatenate([self.routes, routes])

    def add_observation(self, messages: Messages, ids: Ids) -> None:
        """Appends an observation, whose tokens are read but not trained on, and opens a turn."""
        self.observations += (Observation(len(self.ids), len(self.ids) + len(ids), messages),)
        zeros = np.zeros(len(ids), np.float32)
        self._append(ids, zeros, zeros.astype(np.bool_), self.versions[-1][0])
        self.finish = None

    def _append(self, ids: Ids, logprobs: Floats, mask: NDArray[np.bool_], version: int) -> None:
        self.ids = np.concatenate([self.ids, ids])
        self.logprobs = np.concatenate([self.logprobs, logprobs])
        self.mask = np.concatenate([self.mask, mask])
        if self.versions and self.versions[-1][0] == version:
            self.versions[-1] = (version, self.versions[-1][1] + len(ids))
        else:
            self.versions.append((version, len(ids)))

    def turns(self) -> list[Ids]:
        """Returns the token ids of each assistant turn, without the observations."""
        cuts = [
            place
            for observation in self.observations
            for place in (observation.start, observation.stop)
        ]
        return np.split(self.ids, cuts)[::2]

    def last_turn(self) -> Ids:
        return self.ids[self.observations[-1].stop :] if self.observations else self.ids

    def token_versions(self) -> NDArray[np.int64]:
        """Returns, for each token, the version of the weights that generated it."""
        runs = np.array(self.versions, np.int64).reshape(-1, 2)
        return np.repeat(runs[:, 0], runs[:, 1])


@dataclass(eq=False)
class Rollout(TokenSequence):
    """One response or episode, from its first token to its verdict.

    It is one sequence of tokens, unless an agent's request does not extend an earlier one. Then it
    is the first of several, which share its reward.
    """

    verdict: Verdict | None = None
    error: str | None = None  # why there is no verdict
    progress_bonus: float = 0.0  # added to the reward; fixed when the problem is drawn
    later_sequences: tuple[TokenSequence, ...] = ()
    last_sequence: int = 0  # the index of the sequence that has the last turn
    step_rewards: tuple[float, ...] = ()  # the environment's, for each turn that it has seen
    outcome: Verdict | None = None  # the environment's or agent's own, once the episode is over
    has_default_reward: bool = False  # a limit ended its agent, which so returned no reward
    restarts: int = 0
    num_discarded: int = 0  # tokens that were generated before a restart, and count as expired
    environment: Any = None  # the user's instance, while a judger may need it; never stored

    @property
    def sequences(self) -> tuple[TokenSequence, ...]:
        return (self, *self.later_sequences)

    @property
    def final(self) -> TokenSequence:
        """The sequence that has the last turn, which is the one that a judger reads."""
        return self.sequences[self.last_sequence]

    @property
    def num_generated(self) -> int:
        """How many tokens the engine has made for it, the discarded ones included."""
        return self.num_discarded + sum(sequence.num_sampled for sequence in self.sequences)

    @property
    def length(self) -> int:
        """The tokens that count towards `sampler.max_tokens`: of an agent, only those sampled."""
        return self.num_generated - self.num_discarded if self.requests else len(self.ids)

    @property
    def num_turns(self) -> int:
        return sum(len(sequence.observations) + 1 for sequence in self.sequences)

    @property
    def oldest_version(self) -> int | None:
        """The version of the weights that generated its oldest token, if it has any."""
        return min((s.versions[0][0] for s in self.sequences if s.versions), default=None)

    @property
    def is_judged(self) -> bool:
        return self.verdict is not None or self.error is not None

    def restart(self) -> None:
        """Discards all that was generated, for an episode that cannot go on from where it was."""
        fresh = self.unstarted()
        fresh.restarts, fresh.num_discarded = self.restarts + 1, self.num_generated
        vars(self).update(vars(fresh))

    def unstarted(self) -> "Rollout":
        """Returns the same rollout with nothing generated."""
        return Rollout(self.seed, self.temperature, progress_bonus=self.progress_bonus)


@dataclass(eq=False)
class Group:
    """The sibling rollouts of one draw of a problem."""

    number: int  # counts the problems' turns, and is the engines' priority; below 0 in evaluation
    problem: Problem
    rollouts: list[Rollout]
    chance: float = 1.0  # that the problem had of being drawn in this turn, and not of resting
    filter_result: FilterResult | None = None  # once the buffer has taken it back

    @property
    def tokens(self) -> int:
        return sum(rollout.num_generated for rollout in self.rollouts)

    def age(self, version: int) -> int:
        """Returns its staleness: by how many versions its oldest token is behind `version`."""
        versions = (rollout.oldest_version for rollout in self.rollouts)
        return version - min((oldest for oldest in versions if oldest is not None), default=version)

    @property
    def episode_seed(self) -> int:
        """The seed that its environments or agents share. It is small enough for NumPy."""
        return self.rollouts[0].seed % 2**31

    def verdicts(self) -> list[tuple[Rollout, Verdict]]:
        """Returns the rollouts that have a verdict, each with it."""
        return [(r, r.verdict) for r in self.rollouts if r.verdict is not None]

    def reset(self) -> "Group":
        """Returns the same draw with nothing generated, to be made again with newer weights."""
        rollouts = [rollout.unstarted() for rollout in self.rollouts]
        return Group(self.number, self.problem, rollouts, self.chance)


class GroupAdvantages(NamedTuple):
    """A group, with the advantage of each of its rollouts that has a verdict."""

    group: Group
    advantages: list[float]


@dataclass(frozen=True)
class Batch:
    """All that is decided about a step before it is trained, and so all that a replay needs."""

    minibatches: list[list[GroupAdvantages]]  # one for each optimizer update
    lr: float

    @classmethod
    def split(cls, groups: list[GroupAdvantages], updates: int, lr: float) -> Self:
        """Splits the groups, in order, among at most that many updates."""
        parts = np.array_split(np.arange(len(groups)), min(updates, len(groups)))
        return cls([[groups[index] for index in part] for part in parts], lr)
