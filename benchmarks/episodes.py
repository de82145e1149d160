"""What an open episode costs the launcher, with 410 of them open and with 4,096.

    python benchmarks/episodes.py

The real producer, buffer, journal, multi-turn loop and SmolLM2's tokenizer run against an engine
that takes no time. Each episode has 6 turns of 32 tokens, and each step waits a second: with
`asyncio.sleep`, and then with `time.sleep`. A turn's time is the process's CPU time over all turns,
and an episode's memory is the growth of the resident set while all are open. Each size runs three
times, in turn, in new processes, and the medians are printed.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from transformers import AutoTokenizer

from xdapo import Step
from xdapo import config as c
from xdapo.checkpoint.journal import Journal
from xdapo.data.sampler import ProblemSampler
from xdapo.engine.protocol import SamplingParams
from xdapo.envs.agent_loop import SingleTurn
from xdapo.envs.agent_setup import AgentSetup, build_renderer
from xdapo.envs.decoding import ResponseDecoder
from xdapo.judge.scorer import Scorer
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.orchestrator.producer import Producer
from xdapo.orchestrator.rollout_runner import RolloutRunner
from xdapo.types import FinishReason, Generation, Problem
from xdapo.user_code.watchdog import guarding_user_code

SIZES, TURNS, REPEATS = (410, 4096), 6, 3


class SyncGame:
    resets, closes, most_open = [], [], 0

    def reset(self, seed):
        self.resets.append(None)
        return f"Game {seed}. Guess my number."

    def step(self, action):
        time.sleep(1)
        return Step("Higher.", reward=-0.1)

    def close(self):
        SyncGame.most_open = max(SyncGame.most_open, len(self.resets) - len(self.closes))
        self.closes.append(None)


class AsyncGame(SyncGame):
    async def step(self, action):
        await asyncio.sleep(1)
        return Step("Higher.", reward=-0.1)


class InstantEngine:
    def __init__(self, stop_id):
        self.ids = np.array([*range(1000, 1031), stop_id], np.int32)

    async def generate(self, request):
        return Generation(self.ids, np.full(32, -1, np.float32), 0, FinishReason.STOP)


async def measure(kind, episodes, folder):
    game = {"async": AsyncGame, "sync": SyncGame}[kind]
    experiment = c.Experiment(
        name="episodes",
        steps=1,
        agent=c.Environment(factory=game, max_turns=TURNS, max_open=episodes),
        judger=None,
        sampler=c.Sampler(prompts=episodes // 2, samples=2),
        schedule=c.Colocated(oversample=0),
    )
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    decoder = ResponseDecoder(tokenizer.decode, frozenset([tokenizer.eos_token_id]))
    setup = AgentSetup(experiment, build_renderer(experiment, tokenizer), decoder)
    loop = setup.build_loop(SingleTurn(SamplingParams(1024)), is_training=True)
    sampler = ProblemSampler([Problem("0", [], "")], experiment.sampler, 0, None)
    buffer = ReplayBuffer(sampler, episodes // 2, experiment.schedule, None)
    journal, process = Journal(Path(folder)), psutil.Process()
    journal.begin(1, {})
    runner = RolloutRunner(loop, Scorer(None, experiment.judging, decoder))
    producer = Producer(buffer, InstantEngine(tokenizer.eos_token_id), runner, journal)

    with guarding_user_code(None):
        peak = empty = process.memory_info().rss
        started, cpu_started = time.perf_counter(), time.process_time()
        batch = asyncio.create_task(producer.next_batch())
        while not (await asyncio.wait([batch], timeout=0.25))[0]:
            peak = max(peak, process.memory_info().rss)
        cpu_s, wall_s = time.process_time() - cpu_started, time.perf_counter() - started
    turns = sum(rollout.num_turns for group in batch.result() for rollout in group.rollouts)
    assert (turns, SyncGame.most_open) == (episodes * TURNS, episodes)
    return {
        "us_a_turn": 1e6 * cpu_s / turns,
        "kb_an_episode": (peak - empty) / episodes / 1e3,
        "wall_s": wall_s,
    }


def main():
    for kind in ("async", "sync"):
        runs = {size: [] for size in SIZES}
        for size in SIZES * REPEATS:
            output = subprocess.check_output([sys.executable, __file__, kind, str(size)])
            runs[size].append(json.loads(output))
        small, large = ({key: median(r[key] for r in rs) for key in rs[0]} for rs in runs.values())
        for size, row in zip(SIZES, (small, large), strict=True):
            print(kind, size, {key: round(value, 1) for key, value in row.items()})
        print(kind, "ratio", {key: round(large[key] / small[key], 2) for key in small})


if __name__ == "__main__":
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(asyncio.run(measure(sys.argv[1], int(sys.argv[2]), folder))))
    else:
        main()
