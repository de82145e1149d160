"""What a step costs the launcher at the full recipe's size, and at ten times its rollouts.

    python benchmarks/launcher_scale.py

The real producer, buffer, journal and dealer run against an engine and a judger that take no time.
A step trains 512 x 16 long-tailed responses of up to 8,192 tokens; 46% of the groups are kept, and
each response is interrupted once. Making text, for the judger and the samples, is not included.
The two sizes take turns. Early steps differ in their work, so both make the same three, the smaller
ten times over, each time in a new process. The first step is left out.
"""

import asyncio
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import psutil
from turns import Side, take_turns, tell_parent

from xdapo import config as c
from xdapo.algo.advantages import compute_advantages
from xdapo.checkpoint.codec import encode_group
from xdapo.checkpoint.journal import Journal
from xdapo.data.sampler import ProblemSampler
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import SingleTurn
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.orchestrator.producer import Producer
from xdapo.orchestrator.rollout_runner import RolloutRunner
from xdapo.trainer.rank_assignment import RankAssigner
from xdapo.types import Batch, FinishReason, Generation, Problem, Verdict
from xdapo.utils.disk import fsync

MAX_TOKENS, PACK_TOKENS, RANKS, STEPS = 8192, 32768, 8, 3


class InstantEngine:
    """Answers one request for each turn of the event loop, so that verdicts come one by one."""

    def __init__(self, buffer):
        self.buffer, self.turn = buffer, asyncio.Lock()

    async def generate(self, request):
        async with self.turn:
            await asyncio.sleep(0)
        typical = 1490 * random.Random(request.group).lognormvariate(0, 0.7)
        length = min(
            int(typical * random.Random(request.seed).lognormvariate(0, 0.5)) + 2, MAX_TOKENS
        )
        ends = len(request.response) > 0
        count = length - len(request.response) if ends else length // 2
        arrays = np.ones(count, np.int32), np.full(count, -1, np.float32)
        return Generation(*arrays, self.buffer.version, FinishReason.STOP if ends else None)

    async def interrupt(self):
        pass


class InstantScorer:
    async def score_response(self, problem, rollout, version):
        correct = problem.answer == "mixed" and rollout.seed % 2 == 0
        rollout.verdict = Verdict(float(correct), correct)

    async def score_group(self, group, version):
        pass


def fill(per_rank):
    return (
        fmean(pack.tokens for microbatches in per_rank for packs in microbatches for pack in packs)
        / PACK_TOKENS
    )


async def run(prompts, folder):
    experiment = c.Experiment(
        name="scale",
        steps=STEPS,
        sampler=c.Sampler(prompts=prompts, samples=16, max_tokens=MAX_TOKENS),
        schedule=c.Colocated(oversample=0.8),
        trainer=c.Trainer(updates=16, pack_tokens=PACK_TOKENS),
    )
    prompt = np.ones(200, np.int32)
    problems = [Problem(str(n), [], "mixed" * (n < 46), prompt=prompt) for n in range(100)]
    sampler = ProblemSampler(problems, experiment.sampler, 0, None)
    buffer = ReplayBuffer(sampler, prompts, experiment.schedule, experiment.filter)
    journal, process = Journal(Path(folder)), psutil.Process()
    producer = Producer(
        buffer,
        InstantEngine(buffer),
        RolloutRunner(SingleTurn(SamplingParams(MAX_TOKENS)), InstantScorer()),
        journal,
    )
    empty = process.memory_info().rss
    for step in range(1, STEPS + 1):
        tell_parent("begin")
        journal.begin(step, {})
        groups = await producer.next_batch()
        await producer.pause()
        batch = Batch.split(compute_advantages(groups, experiment.loss), 16, lr=0)
        per_rank = RankAssigner(experiment, 3584, True, RANKS).assign_to_ranks(batch)
        record = producer.finish_step()
        snapshot = buffer.state(), [encode_group(group) for group in buffer.pending()]
        journal.append({"kind": "step", "buffer": snapshot[0]})
        fsync(journal.path(step))
        memory = process.memory_info().rss - empty
        held = sum(g.tokens for g in [*buffer.pending(), *(s.group for s in record.settled)])
        work = np.array(
            [[pack.work for packs in microbatches for pack in packs] for microbatches in per_rank]
        )
        balance = work.mean() / work.max(0).mean()
        tell_parent("end", gb=memory / 1e9, bytes_a_token=memory / held, ranks_busy=balance)
        alone = RankAssigner(experiment, 3584, True).assign_to_ranks(batch)
        tell_parent("figures", packs_full_on_one_rank=fill(alone), packs_full=fill(per_rank))
        journal.path(step).unlink()
        del groups, batch, per_rank, alone, record, snapshot
    await producer.close()


def repeat(runs, **settings):
    asyncio.run(run(**settings))
    if runs > 1:
        left = json.dumps({"runs": runs - 1, **settings})
        os.execv(sys.executable, [sys.executable, __file__, left])


def main():
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        sizes = {512: (10, small), 5120: (1, large)}
        sides = [Side(__file__, 2, prompts=n, runs=r, folder=f) for n, (r, f) in sizes.items()]
        take_turns(sides)
    counted = [[step for n, step in enumerate(side.steps) if n % STEPS] for side in sides]
    rows = [{key: fmean(step[key] for step in steps) for key in steps[0]} for steps in counted]
    for prompts, row in zip(sizes, rows, strict=True):
        print(json.dumps({"rollouts": prompts * 16} | {k: round(v, 3) for k, v in row.items()}))
    print(json.dumps({key: round(rows[1][key] / rows[0][key], 1) for key in ("s", "gb")}))


if __name__ == "__main__":
    repeat(**json.loads(sys.argv[1])) if sys.argv[1:] else main()
