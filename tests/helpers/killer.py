"""Launches one run again and again, and SIGKILLs all but the last launch at a random moment.

    python killer.py KILLS SEED [key=value ...]

Each launch is forked from here, which spares it the imports. What it trains on, asks of the engine
and judges goes to `events.jsonl` in the current folder, where no kill can take it back.
"""

import json
import os
import random
import signal
import sys
import threading

import torch
from transformers import AutoTokenizer, LlamaForCausalLM  # noqa: F401

import xdapo.orchestrator.loop  # noqa: F401
from xdapo.cli import run_command
from xdapo.engine.serving import ServingEngine
from xdapo.judge.scorer import Scorer
from xdapo.trainer.worker import TrainWorker

DISK_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "shutil.rmtree")
# Where the fuse burns, and after how many events at most. With "work" it then takes up to 20 ms.
FUSES = {"work": 80, "checkpoints": 14, "partial": 20}


def tell(*event):
    with open("events.jsonl", "a") as file:
        file.write(json.dumps(event) + "\n")


def launch(overrides, rng, fuse):
    left, delay = rng.randint(1, FUSES[fuse]) if fuse else 0, rng.uniform(0, 0.02)

    def burn(where):
        nonlocal left
        if fuse and fuse in where and not (left := left - 1):
            tell("killed", where)
            if fuse == "work":
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            else:
                os.kill(os.getpid(), signal.SIGKILL)

    def watch(owner, name, describe):
        def method(*arguments, own=getattr(owner, name)):  # noqa: B008
            tell(*describe(*arguments))
            burn("work")
            return own(*arguments)

        setattr(owner, name, method)

    def trained(worker, microbatches, lr):
        samples = [s for packs in microbatches for pack in packs or () for s in pack.samples]
        return "trained", worker.version, lr, [(s.group, s.rollout.ids.tolist()) for s in samples]

    watch(TrainWorker, "step", trained)
    watch(ServingEngine, "generate", lambda _, r: ("generated", r.seed, len(r.response), r.group))
    watch(Scorer, "score_response", lambda _, __, rollout, ___: ("finished", rollout.seed))
    sys.addaudithook(
        lambda event, arguments: (
            event in DISK_EVENTS and "runs/tiny" in str(arguments[0]) and burn(str(arguments[0]))
        )
    )
    torch.set_num_threads(1)
    os._exit(run_command(["train", "tiny.py", *overrides]))


def main():
    kills, seed, *overrides = sys.argv[1:]
    fuses = [["work", "checkpoints", "work", "partial"][n % 4] for n in range(int(kills))]
    for number, fuse in enumerate([*fuses, None]):
        if not (child := os.fork()):
            launch(overrides, random.Random(f"{seed} {number}"), fuse)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != (-signal.SIGKILL if fuse else 0):
            sys.exit(f"launch {number} ended with {status}")


if __name__ == "__main__":
    main()
