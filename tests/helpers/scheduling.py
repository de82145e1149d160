"""Runs the producer and the buffer against a scripted engine, under any schedule."""

import asyncio
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st
from tiny import ids, make_problem

from xdapo import config as c
from xdapo.data.sampler import ProblemSampler
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import SingleTurn
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.orchestrator.producer import Producer
from xdapo.orchestrator.rollout_runner import RolloutRunner
from xdapo.types import Fate, FinishReason, Generation, Verdict

MAX_TOKENS = 60
IDLE_TICKS = 500  # with no token and no batch for this long, it is a deadlock
NO_JOURNAL = SimpleNamespace(record_group=lambda *_: None, record_progress=lambda *_: None)


class ScriptedEngine:
    """Gives each running request a token a tick. A token's id is the version that made it."""

    def __init__(self, length_of, capacity, rng, mishaps):
        self.length_of, self.capacity, self.rng, self.mishaps = length_of, capacity, rng, mishaps
        self.version, self.made, self.jobs = 0, 0, []

    async def generate(self, request):
        result = asyncio.get_running_loop().create_future()
        self.jobs.append((request, [], result))
        return await result

    def tick(self):
        running = sorted(self.jobs, key=lambda job: job[0].group)[: self.capacity]
        for job in running:
            request, tokens, _ = job
            tokens.append(self.version)
            self.made += 1
            length = len(request.response) + len(tokens)
            if length == self.length_of(request):
                self.end(job, FinishReason.STOP)
            elif length == MAX_TOKENS:
                self.end(job, FinishReason.LENGTH)
            elif self.rng.random() < self.mishaps:
                self.end(job, None)
        return bool(running)

    def end(self, job, finish):
        self.jobs = [other for other in self.jobs if other is not job]
        _, tokens, result = job
        result.set_result(Generation(ids(tokens), np.zeros(len(tokens), "f"), self.version, finish))

    async def interrupt(self):
        for job in self.jobs:
            self.end(job, None)


@dataclass
class Simulation:
    schedule: object
    filter: object = None
    problems: int = 20
    prompts: int = 4
    samples: int = 2
    epochs: int | None = None
    steps: int | None = None
    capacity: int = 1000
    pass_rate: float = 0.5
    mishaps: float = 0.0  # the chance of an interruption at each token, and of a judger error
    length_of: object = None
    seed: int = 0
    overlapped: int = 0  # ticks that made tokens with nobody waiting for a batch
    records: list = field(default_factory=list)
    batches: list = field(default_factory=list)

    def run(self):
        self.rng = random.Random(self.seed)
        problems = [make_problem(str(n), prompt=[n]) for n in range(self.problems)]
        shape = c.Sampler(prompts=self.prompts, samples=self.samples)
        self.sampler = ProblemSampler(problems, shape, self.seed, self.epochs)
        self.buffer = ReplayBuffer(self.sampler, self.prompts, self.schedule, self.filter)
        length_of = self.length_of or self.long_tailed
        self.engine = ScriptedEngine(length_of, self.capacity, self.rng, self.mishaps)
        asyncio.run(self.loop())
        return self

    def long_tailed(self, request):
        typical = random.Random(int(request.prompt[0]) + self.seed).lognormvariate(1.5, 1)
        return 1 + int(typical * random.Random(request.seed).lognormvariate(0, 0.5))

    async def pass_time(self, most):
        for _ in range(self.rng.randrange(most)):
            await asyncio.sleep(0)

    async def score_group(self, group, version):
        await self.pass_time(3)

    async def score_response(self, problem, rollout, version):
        assert rollout.finish is not None
        assert rollout.verdict is None
        await self.pass_time(8)
        if self.rng.random() < self.mishaps:
            rollout.error = "boom"
        else:
            correct = self.rng.random() < self.pass_rate
            rollout.verdict = Verdict(correct - len(rollout.ids) / 100, correct)

    def producer(self, journal):
        agent = SingleTurn(SamplingParams(MAX_TOKENS))
        return Producer(self.buffer, self.engine, RolloutRunner(agent, self), journal)

    async def loop(self):
        producer = self.producer(NO_JOURNAL)
        try:
            while self.buffer.version != self.steps:
                waiting, idle = asyncio.create_task(producer.next_batch()), 0
                while not waiting.done():
                    await asyncio.sleep(0)
                    idle = 0 if self.engine.tick() else idle + 1
                    assert idle < IDLE_TICKS, "deadlock"
                    assert self.engine.made < 500_000, "it never stops generating"
                batch = waiting.result()
                if batch:
                    await self.overlap(producer)
                await producer.pause()
                if not batch:
                    break
                await self.pass_time(12)  # training or loading, while some verdicts still come in
                assert not self.engine.jobs, "a request reached the engine while it was paused"
                self.batches.append(batch)
                self.engine.version += 1
                self.records.append(producer.finish_step())
                assert self.buffer.totals()["generated"] == self.engine.made
                await self.overlap(producer)  # while the step's results are saved
        finally:
            await producer.close()

    async def overlap(self, producer):
        if isinstance(self.schedule, c.Disaggregated):
            producer.resume()
            for _ in range(self.rng.randrange(60)):
                await asyncio.sleep(0)
                self.overlapped += self.engine.tick()

    def settled(self, *fates):
        records = [*self.records, self.buffer.record]
        return [s.group for record in records for s in record.settled if s.fate in fates]

    def check(self):
        bound = getattr(self.schedule, "max_staleness", 0)
        for version, batch in enumerate(self.batches):
            assert len(batch) <= self.prompts
            for rollout in (rollout for group in batch for rollout in group.rollouts):
                assert rollout.finish is not None
                assert 0 < len(rollout.ids) <= MAX_TOKENS
                assert rollout.ids.tolist() == rollout.token_versions().tolist()
                assert version - bound <= rollout.ids.min() <= rollout.ids.max() <= version
        trained = [group for batch in self.batches for group in batch]
        assert trained == self.settled(Fate.TRAINED)
        # Each draw is in exactly one place: none is trained twice and none is lost.
        places = trained + self.settled(Fate.FILTERED, Fate.FAILED) + self.buffer.pending()
        assert sorted(group.number for group in places) == list(range(self.sampler.drawn))
        if self.filter:
            assert all(len({v.correct for _, v in group.verdicts()}) == 2 for group in trained)
        return self


oversamples = st.sampled_from([0, 0.2, 1, 2.7])
schedules = st.one_of(
    st.builds(c.Synchronous, oversample=st.sampled_from([0, 0.5])),
    st.builds(c.Disaggregated, oversample=oversamples, max_staleness=st.integers(0, 3)),
    st.builds(
        c.Colocated,
        oversample=oversamples,
        partial_rollouts=st.sampled_from([True, True, False]),
        max_staleness=st.integers(0, 3),
        tail_batch=st.none() | st.integers(1, 9),
    ),
)
