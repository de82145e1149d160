"""A run on a virtual clock: the real buffer and routing rule, with virtual engines and trainer."""

import copy
import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import cast

from xdapo.cluster.assignment import assign
from xdapo.config import Experiment
from xdapo.data.sampler import ProblemSampler
from xdapo.orchestrator.buffer.filtering import classify
from xdapo.orchestrator.buffer.replay import ReplayBuffer, StepRecord
from xdapo.resources.placement import Placement
from xdapo.simulate.costs import FORWARD_FRACTION, Costs
from xdapo.simulate.engine import Sequence, VirtualEngine
from xdapo.simulate.workload import Workload, finish_reason, judged_group
from xdapo.types import Fate, FilterResult, Group, Ids, Problem, Rollout, Verdict

_PROBLEM = Problem("", [], "")


@dataclass
class _Attempt:
    """One admission of a group. A group that expires has another, with new responses."""

    group: Group
    sequences: list[Sequence]
    verdicts: list[Verdict]


class Simulation:
    """Steps through a run as the orchestrator does, but adds up costs in place of working."""

    buffer_type = ReplayBuffer

    def __init__(
        self,
        experiment: Experiment,
        placement: Placement,
        costs: Costs,
        workload: Workload,
        sampler: ProblemSampler | None = None,  # by default every draw is of a new problem
    ) -> None:
        self._experiment = experiment
        self._placement = placement
        self._costs = costs
        self._workload = workload
        sampler = sampler or ProblemSampler([_PROBLEM], experiment.sampler, experiment.seed, None)
        self._sampler = sampler
        self._draws: list[Group] = []  # in order, and without their rollouts
        self.buffer = self.buffer_type(
            sampler, experiment.sampler.prompts, experiment.schedule, experiment.applied_filter
        )
        self._now = self._train_s = 0.0
        self._trained: list[int] = []  # each group's tokens
        self._engines = [
            VirtualEngine(costs, experiment.engine.max_requests, workload.prompt_tokens)
            for _ in placement.engines
        ]
        self._events: list[tuple[float, int, int]] = []  # when, which engine, and a stamp
        self._stamps = [0] * len(self._engines)  # an event with an older one is void
        self._open: dict[int, _Attempt] = {}
        self._waiting: dict[int, list[Sequence]] = {}  # for an engine with room
        self._attempts: Counter[int] = Counter()

    def run(self, steps: int, warm_up: int) -> dict[str, float]:
        """Returns the speed and waste of `steps` steps, after `warm_up` steps.

        The buffer learns its acceptance rate in the warm-up.
        """
        for _ in range(warm_up):
            self._step()
        before = self._totals()
        for _ in range(steps):
            self._step()
        spent = {key: value - before[key] for key, value in self._totals().items()}
        return {
            "step_s": spent["now"] / steps,
            "trained_tokens_per_s": spent["trained"] / spent["now"],
            "engines_busy": spent["busy"] / spent["now"],
            "trainer_busy": spent["training"] / spent["now"],
            "filtered": spent["filtered"] / max(spent["generated"], 1),
            "expired": spent["expired"] / max(spent["generated"], 1),
            "length_bias": self._length_bias(),
            "mean_tokens": fmean(self._trained) / self._experiment.sampler.samples,
        }

    def _totals(self) -> dict[str, float]:
        busy = fmean(engine.busy_s for engine in self._engines)
        return {**self.buffer.totals(), "now": self._now, "busy": busy, "training": self._train_s}

    def _step(self) -> None:
        """Generates until a batch is ready, trains on it, and syncs the weights."""
        while (batch := self.buffer.take_batch()) is None:
            self._admit()
            if not self._generate(until=math.inf):
                raise AssertionError("the buffer waits for a group that nothing generates")
        train_s, costs = self._training_seconds(batch), self._costs
        self._train_s += train_s
        if self._placement.is_colocated:
            self._interrupt()
            self._now += train_s + costs.colocated_load_s
        else:
            trained = self._now + train_s
            self._admit()
            while self._generate(until=trained):
                self._admit()
            self._now = trained
            self._interrupt()
            self._now += costs.disaggregated_load_s
        self._requeue(self.buffer.finish_step())
        self._trained += [group.tokens for group in batch]

    def _admit(self) -> None:
        for group in self.buffer.admit():
            attempt = self._attempts[group.number]
            if not attempt:
                self._draws.append(Group(group.number, group.problem, []))
            responses = self._workload.limited_responses(self._experiment, group, attempt)
            self._attempts[group.number] += 1
            sequences = [Sequence(group.number, n, size) for n, (size, _) in enumerate(responses)]
            self._open[group.number] = _Attempt(group, sequences, [v for _, v in responses])
            self._waiting[group.number] = sequences
        self._dispatch()

    def _dispatch(self) -> None:
        """Routes waiting groups to the engines that have room."""
        if self._waiting:
            loads = {index: engine.requests for index, engine in enumerate(self._engines)}
            max_requests = self._experiment.engine.max_requests
            for index, sequences in assign(self._waiting, loads, max_requests):
                self._engines[index].add(sequences, self._now)
                self._schedule(index)

    def _schedule(self, index: int) -> None:
        """Queues an engine's next event, in place of the one that it had."""
        self._stamps[index] += 1
        if (when := self._engines[index].next_event()) < math.inf:
            heapq.heappush(self._events, (when, index, self._stamps[index]))

    def _generate(self, until: float) -> bool:
        """Runs the engines until a group is judged or the time is up. Returns whether one was."""
        has_judged = False
        while not has_judged and self._events and self._events[0][0] <= until:
            when, index, stamp = heapq.heappop(self._events)
            if stamp != self._stamps[index]:
                continue
            self._now, engine = max(self._now, when), self._engines[index]
            for sequence in engine.run_to_event():
                has_judged |= self._finish(sequence)
            self._schedule(index)
            if engine.requests < engine.max_requests:
                self._dispatch()
        return has_judged

    def _finish(self, sequence: Sequence) -> bool:
        """Gives an ended sequence its verdict, and returns whether that completes its group."""
        attempt = self._open[sequence.group]
        rollout = self._update_rollout(attempt, sequence)
        rollout.finish = finish_reason(self._experiment, sequence.length)
        rollout.verdict = attempt.verdicts[sequence.sibling]
        if is_whole := all(rollout.verdict for rollout in attempt.group.rollouts):
            self.buffer.add_judged(self._open.pop(sequence.group).group)
        return is_whole

    def _update_rollout(self, attempt: _Attempt, sequence: Sequence) -> Rollout:
        """Adds a sequence's new tokens to its rollout and the ledger, and returns the rollout."""
        rollout = attempt.group.rollouts[sequence.sibling]
        if added := sequence.generated - len(rollout.ids):
            rollout.ids = cast(Ids, range(sequence.generated))  # the rules read only its length
            rollout.versions.append((self.buffer.version, added))
            self.buffer.ledger.generated += added
        return rollout

    def _interrupt(self) -> None:
        for engine in self._engines:
            engine.interrupt(self._now)
        self._events.clear()
        for attempt in self._open.values():
            for sequence in attempt.sequences:
                self._update_rollout(attempt, sequence)

    def _requeue(self, record: StepRecord) -> None:
        """Queues the unfinished responses again after a step, except those that expired."""
        for settled in record.settled:
            if settled.fate is Fate.EXPIRED:
                self._open.pop(settled.group.number, None)
        self._waiting = {
            number: [
                sequence for sequence in attempt.sequences if sequence.generated < sequence.length
            ]
            for number, attempt in self._open.items()
        }

    def _training_seconds(self, batch: list[Group]) -> float:
        experiment, costs = self._experiment, self._costs
        runs_all = experiment.trains_every_response or experiment.loss.advantage == "batch"
        tokens = sum(
            self._workload.prompt_tokens + group.tokens
            for group in batch
            if runs_all or len({verdict.reward for _, verdict in group.verdicts()}) > 1
        )
        updates, passes = min(experiment.trainer.updates, len(batch)), experiment.trainer.passes
        forward = 1 - 1 / updates  # the old log-probs, which the first update gets for free
        if experiment.loss.kl_coef:
            forward += 1  # the reference model's
        if experiment.teacher:
            forward += costs.teacher_size
        work = tokens * (passes + FORWARD_FRACTION * forward) * costs.train_token_s
        return (work + updates * passes * costs.update_s) / self._placement.trainers

    def _length_bias(self) -> float:
        """Returns how much longer the trained responses are than an unbiased schedule's.

        That schedule would train on the first attempt at every draw that the filter keeps.
        """
        experiment = self._experiment
        unbiased: list[int] = []
        draws = itertools.chain(self._draws, iter(copy.copy(self._sampler).draw, None))
        while len(unbiased) < len(self._trained):
            draw = next(draws)
            responses = self._workload.limited_responses(experiment, draw, attempt=0)
            group = judged_group(experiment, draw, responses)
            if classify(group, experiment.applied_filter) is FilterResult.KEPT:
                unbiased.append(sum(length for length, _ in responses))
        return sum(self._trained) / sum(unbiased) - 1
