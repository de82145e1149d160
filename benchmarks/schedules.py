"""Simulates the schedules on the defaults of `xdapo simulate`. Nothing is measured.

    python benchmarks/schedules.py [--devices 8 128 1024] [--steps 20]

Each row is the best of a few settings, in trained tokens a second against the best synchronous one.
An asynchronous setting counts only if its expired tokens and its length bias are under 1%.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor

from xdapo import config as c
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.resources.placement import place
from xdapo.simulate.costs import Costs
from xdapo.simulate.run import Simulation
from xdapo.simulate.workload import long_tailed

ROUNDS = "synchronous, in whole rounds"


class RoundsBuffer(ReplayBuffer):
    """Refills as SkyRL does: a whole batch of prompts, once the last one is all judged."""

    def _has_room(self):
        return len(self._open) < self._prompts

    def admit(self):
        return [] if self._open else super().admit()


class InRounds(Simulation):
    buffer_type = RoundsBuffer


def candidates(devices):
    splits = sorted({max(1, round(devices * share)) for share in (0.25, 0.3, 0.35, 0.42)})
    return {
        "synchronous": [c.Synchronous(oversample=extra) for extra in (0, 0.1, 0.2, 0.4)],
        "colocated": [c.Colocated(oversample=extra) for extra in (0.6, 0.8, 0.9)],
        "disaggregated": [
            c.Disaggregated(oversample=2.7, max_staleness=3, trainers=trainers)
            for trainers in splits
        ],
        "XTuner's settings": [c.Colocated(oversample=0.2, tail_batch=256)],
        ROUNDS: [c.Colocated(max_staleness=0, partial_rollouts=False)],
    }


def simulate(name, schedule, devices, steps):
    experiment = c.Experiment(
        name="simulated",
        steps=steps,
        resources=c.Resources(workers_per_node=devices),
        engine=c.Embedded(max_requests=256),
        sampler=c.Sampler(prompts=512, samples=16, max_tokens=8192),
        schedule=schedule,
    )
    kind = InRounds if name == ROUNDS else Simulation
    figures = kind(experiment, place(experiment, 0), Costs(), long_tailed()).run(steps, warm_up=4)
    return figures | {"schedule": schedule.model_dump(exclude_defaults=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 128, 1024])
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        for devices in args.devices:
            runs = {
                name: [pool.submit(simulate, name, s, devices, args.steps) for s in schedules]
                for name, schedules in candidates(devices).items()
            }
            baseline = None
            for name, futures in runs.items():
                results = [future.result() for future in futures]
                if name in ("colocated", "disaggregated"):
                    results = [
                        r for r in results if max(r["expired"], abs(r["length_bias"])) < 0.01
                    ]
                if not results:
                    print(json.dumps({"devices": devices, "name": name, "ratio": None}))
                    continue
                best = max(results, key=lambda result: result["trained_tokens_per_s"])
                baseline = baseline or best["trained_tokens_per_s"]
                row = {"simulated": True, "devices": devices, "name": name}
                row["ratio"] = round(best["trained_tokens_per_s"] / baseline, 3)
                row |= {key: round(best[key], 4) for key in ("expired", "length_bias")}
                print(json.dumps(row | best["schedule"]), flush=True)


if __name__ == "__main__":
    main()
