"""The trainer and the embedded engine against the device that they run on. It downloads nothing.

    python benchmarks/device.py [--shape tiny|135m|0.6b|1.5b] [--profile] [--vllm PYTHON]

Run `xdapo doctor` first, which tests that the results are right. This measures a model with random
weights: of Qwen2.5-1.5B's shape on a GPU, and tiny without one. `0.6b` is the workload that
prime-rl publishes: Qwen3-0.6B on one sequence of 16K tokens. It needs xdapo's dependencies, but
neither Ray nor vLLM. `--vllm` names the Python of an environment with vLLM, to time that too. As in
a run, the engine's time includes capturing its CUDA graphs anew for each batch.

Each pair takes turns, and a ratio is the median of the turns' ratios.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import median

sys.path.extend(str(Path(__file__).parents[1] / name) for name in (".", "tests/helpers"))

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command line does

import numpy as np
import torch
from tiny import make_group, make_rollout

from xdapo import config as c
from xdapo.algo.advantages import compute_advantages
from xdapo.doctor import workloads
from xdapo.engine.backend import EngineSetup
from xdapo.engine.embedded.backend import choose_model_runner
from xdapo.engine.embedded.scheduler import EmbeddedScheduler
from xdapo.engine.vllm.backend import VllmBackend
from xdapo.kernels.cpu.linear import fast_linear
from xdapo.model.backbone import key_shape
from xdapo.model.layout import lay_out
from xdapo.model.source import find_model
from xdapo.trainer.rank_assignment import RankAssigner
from xdapo.trainer.stats import step_metrics
from xdapo.trainer.worker import TrainWorker
from xdapo.types import Batch

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size")
# A model's sizes; a pack's, a prompt's and a response's tokens.
SHAPES = {
    "tiny": ((128, 256, 2, 4, 2, 512), 256, 16, 16),
    "135m": ((576, 1536, 30, 9, 3, 49152), 2048, 48, 48),
    "0.6b": ((1024, 3072, 28, 16, 8, 151936), 16384, 1, 16383),
    "1.5b": ((1536, 8960, 28, 12, 2, 151936), 32768, 200, 2024),
}
GROUPS, SIBLINGS, MOST_GENERATED, PACKS = 32 if ON_GPU else 8, 8, 1024, 2
LONG_TAIL = (16, 16, 8, 8, 8, 4, 2, 1)  # each sibling's length is the longest divided by this


def make_model(shape):
    sizes = workloads.QWEN_1_5B | dict(zip(SIZES, SHAPES[shape][0], strict=True))
    if shape == "0.6b":
        sizes |= {"model_type": "qwen3", "head_dim": 128}
    return workloads.random_model(sizes, torch.device(DEVICE))


def seconds(work):
    synchronize = torch.cuda.synchronize if ON_GPU else lambda: None
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def matmul_rates():
    """Of torch.mm, and of the product that the trainer uses, which on some CPUs is oneDNN's."""
    size, repeats = (8192, 50) if ON_GPU else (2048, 8)
    a, b = torch.randn(2, size, size, device=DEVICE, dtype=DTYPE)

    def rate(multiply):
        multiply(a, b)
        took = seconds(lambda: [multiply(a, b).shape for _ in range(repeats)])
        return 2 * size**3 * repeats / took

    out = torch.empty_like(a)
    return rate(partial(torch.mm, out=out)), rate(fast_linear)


def useful_flops(model, packs):
    """Forward and backward, as the model defines them: nothing that is computed twice counts."""
    config, head = model.config, model.lm_head.weight.numel()
    trunk = sum(p.numel() for p in model.parameters() if p.dim() == 2) - head
    total, width = 0, config.num_attention_heads * key_shape(config)[1]
    for pack in packs:
        positions = lay_out([sample.inputs for sample in pack.samples]).positions
        attended = 2 * config.num_hidden_layers * width * int((positions + 1).sum())
        scored = sum(len(sample.rollout.ids) for sample in pack.samples)
        total += 6 * (trunk * len(positions) + attended + head * scored)
    return total


def measure_trainer(shape, turns, profiles, checkpointed_layers):
    _, pack_tokens, prompt, response = SHAPES[shape]
    model, rng = make_model(shape), np.random.default_rng(0)

    def tokens(count):
        return rng.integers(model.config.vocab_size, size=count)

    groups = [
        make_group(
            [make_rollout(tokens(response), n % 2) for n in range(SIBLINGS)], g, tokens(prompt)
        )
        for g in range((PACKS + 1) * pack_tokens // (SIBLINGS * response) + 1)
    ]
    experiment = c.Experiment(
        name="device",
        steps=1,
        data=c.Data(max_prompt_tokens=prompt),
        sampler=c.Sampler(max_tokens=response),
        trainer=c.Trainer(
            pack_tokens=pack_tokens,
            activation_checkpointing=ON_GPU or checkpointed_layers is not None,
            checkpointed_layers=checkpointed_layers,
        ),
    )
    worker = TrainWorker(model, experiment.trainer, experiment.loss, DTYPE)
    assigner = RankAssigner(experiment, model.config.hidden_size, worker.policy.packs_sequences)
    packs = assigner.assign_to_ranks(Batch([compute_advantages(groups, experiment.loss)], 0))[0][0][
        :PACKS
    ]
    worker.step([packs[:1]], 1e-6)
    flops, profiler = useful_flops(model, packs), torch.profiler.profile()
    rates = [
        (*matmul_rates(), flops / seconds(lambda: worker.step([packs], 1e-6))) for _ in range(turns)
    ]
    metrics = step_metrics([worker.step([packs], 1e-6)])
    if profiles:
        with profiler:
            worker.step([packs], 1e-6)
        order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        print(profiler.key_averages().table(order, row_limit=15), file=sys.stderr)
    return {
        "tokens_a_pack": packs[0].tokens,
        "torch_mm_tflops": round(median(mm for mm, _, _ in rates) / 1e12, 3),
        "fastest_product_tflops": round(median(max(both) for *both, _ in rates) / 1e12, 3),
        "share_of_torch_mm": round(median(ours / mm for mm, _, ours in rates), 3),
        "share_of_the_fastest": round(median(ours / max(both) for *both, ours in rates), 3),
        **{key: value for key, value in metrics.items() if key.startswith("perf/")},
    }


def response_lengths(shape, long_tailed):
    longest = min(SHAPES[shape][3], MOST_GENERATED)
    return [longest // divisor for divisor in LONG_TAIL] if long_tailed else [longest] * SIBLINGS


def make_prompts(shape, turn):
    sizes, _, prompt, _ = SHAPES[shape]
    return np.random.default_rng(turn).integers(sizes[-1], size=(GROUPS, prompt), dtype=np.int32)


def generate(scheduler, shape, lengths, turn):
    return seconds(lambda: workloads.generate(scheduler, list(make_prompts(shape, turn)), lengths))


def generate_with_transformers(model, shape, lengths, turn):
    """It has one batch, whose finished rows are computed on until the longest ends."""
    prompts = torch.tensor(make_prompts(shape, turn), dtype=torch.long, device=DEVICE)
    ids = prompts.repeat_interleave(SIBLINGS, 0)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": max(lengths), "pad_token_id": 0}
    return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))


def serve_vllm(shape, folder):
    """Times a turn for each line of its input."""
    model, length = c.Model(path=folder), sum(SHAPES[shape][2:])
    config = c.VLLM(
        max_requests=GROUPS * SIBLINGS, memory_fraction=0.3, args={"load_format": "auto"}
    )
    setup = EngineSetup(model, config, DTYPE, ON_GPU, False, length, has_temperature=False)
    scheduler = VllmBackend(setup, find_model(model), "127.0.0.1").scheduler
    for line in sys.stdin:
        print(f"\n@{generate(scheduler, shape, *json.loads(line))}", flush=True)


@contextmanager
def vllm_timer(python, model, shape):
    with tempfile.TemporaryDirectory() as folder:
        workloads.save_with_tokenizer(model, folder)
        command = [python, __file__, "--shape", shape, "--serve", folder]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as vllm:

            def timer(lengths, turn):
                print(json.dumps([lengths, turn]), file=vllm.stdin, flush=True)
                return float(next(line for line in vllm.stdout if line.startswith("@"))[1:])

            yield timer


def measure_engines(shape, turns, vllm, lengths):
    ours, plain = (make_model(shape).to(DTYPE) for _ in range(2))
    runners = []

    def embedded(**fields):
        config = c.Embedded(max_requests=GROUPS * SIBLINGS, **fields)
        runners.append(choose_model_runner(ours, config, SHAPES[shape][2] + max(lengths)))
        return partial(generate, EmbeddedScheduler(runners[-1], str), shape)

    timers = {"embedded": embedded(), "generate": partial(generate_with_transformers, plain, shape)}
    if ON_GPU:
        timers["without_graphs"] = embedded(cuda_graphs=False)
    with vllm_timer(vllm, plain, shape) if vllm else nullcontext() as timer:
        timers |= {"vllm": timer} if vllm else {}
        _, *times = ({name: f(lengths, n) for name, f in timers.items()} for n in range(turns + 1))
    embedded_s = median(t["embedded"] for t in times)
    return {
        "used_cuda_graphs": runners[0].uses_graphs,  # not if a capture failed
        "embedded_tokens_per_s": round(GROUPS * sum(lengths) / embedded_s),
        **{
            f"times_as_fast_as_{name}": round(median(t[name] / t["embedded"] for t in times), 2)
            for name in list(timers)[1:]
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b" if ON_GPU else "tiny")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--checkpointed-layers", type=int, help="by default all, on a GPU")
    parser.add_argument("--long-tailed", action="store_true", help="the engine's response lengths")
    parser.add_argument("--profile", action="store_true", help="the trainer, by operator")
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_vllm(args.shape, args.serve)
        return
    report = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "shape": args.shape}
    print(json.dumps(report), flush=True)
    trainer = measure_trainer(args.shape, args.turns, args.profile, args.checkpointed_layers)
    print(json.dumps(trainer), flush=True)
    gc.collect()  # the trainer's memory, which the engine's cache is about to need
    lengths = response_lengths(args.shape, args.long_tailed)
    print(json.dumps(measure_engines(args.shape, args.turns, args.vllm, lengths)))


if __name__ == "__main__":
    main()
