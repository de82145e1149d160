"""The trainer and the embedded engine against the device that they run on. It downloads nothing.

    python benchmarks/device.py [--shape tiny|135m|1.5b] [--no-tests] [--profile] [--vllm PYTHON]

It runs the parity tests, and then measures a model with random weights: of Qwen2.5-1.5B's shape on
a GPU, and tiny without one. It needs xdapo's dependencies and its test extra, but neither Ray nor
vLLM. `--vllm` names the Python of an environment with vLLM, to time that too. As in a run, the
engine's time includes capturing its CUDA graphs anew for each batch.

Each pair takes turns, and a ratio is the median of the turns' ratios.
"""

import argparse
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

sys.path.extend(str(Path(__file__).parents[1] / name) for name in (".", "tests"))

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command line does

import numpy as np
import torch
from peak import peak_bytes
from tiny import make_group, make_rollout, make_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from xdapo import config as c
from xdapo.engine.batcher import Batcher
from xdapo.engine.copies import EngineSetup
from xdapo.engine.embedded import choose_decoder
from xdapo.engine.job import Job
from xdapo.engine.protocol import Request, Sampling
from xdapo.engine.vllm import VllmCopy
from xdapo.kernels.cpu.linear import product
from xdapo.model.layout import lay_out
from xdapo.model.source import find_model
from xdapo.train.dealer import Dealer
from xdapo.train.samples import plan_batch
from xdapo.train.worker import TrainWorker

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size")
# A model's sizes; a pack's, a prompt's and a response's tokens.
SHAPES = {
    "tiny": ((128, 256, 2, 4, 2, 512), 256, 16, 16),
    "135m": ((576, 1536, 30, 9, 3, 49152), 2048, 48, 48),
    "1.5b": ((1536, 8960, 28, 12, 2, 151936), 32768, 200, 2024),
}
GROUPS, SIBLINGS, MOST_GENERATED, PACKS = 8, 8, 256, 2


def make_model(shape):
    torch.manual_seed(0)
    sizes = dict(zip(SIZES, SHAPES[shape][0], strict=True))
    config = AutoConfig.for_model("qwen2", **sizes, tie_word_embeddings=True)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config).eval()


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
    return rate(partial(torch.mm, out=out)), rate(product)


def useful_flops(model, packs):
    """Forward and backward, as the model defines them: nothing that is computed twice counts."""
    config, head = model.config, model.lm_head.weight.numel()
    trunk = sum(p.numel() for p in model.parameters() if p.dim() == 2) - head
    total = 0
    for pack in packs:
        positions = lay_out([sample.inputs for sample in pack.samples]).positions
        attended = 2 * config.num_hidden_layers * config.hidden_size * int((positions + 1).sum())
        scored = sum(len(sample.rollout.ids) for sample in pack.samples)
        total += 6 * (trunk * len(positions) + attended + head * scored)
    return total


def measure_trainer(shape, turns, profiles):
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
        loss=c.PolicyLoss(chunk_tokens=4096 if ON_GPU else 512),
        trainer=c.Trainer(pack_tokens=pack_tokens, activation_checkpointing=ON_GPU),
    )
    worker = TrainWorker(model, experiment.trainer, experiment.loss, DTYPE)
    dealer = Dealer(experiment, model.config.hidden_size, worker.policy.packs_sequences)
    packs = dealer.deal(plan_batch(groups, experiment.loss, 1, 0))[0][0][:PACKS]
    worker.step([packs[:1]], 1e-6)
    flops, profiler = useful_flops(model, packs), torch.profiler.profile()
    rates = [
        (*matmul_rates(), flops / seconds(lambda: worker.step([packs], 1e-6))) for _ in range(turns)
    ]
    peak = torch.cuda.max_memory_allocated() if ON_GPU else peak_bytes()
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
        "peak_gb": round(peak / 1e9, 2),
    }


def workload(shape, turn):
    sizes, _, prompt, response = SHAPES[shape]
    prompts = np.random.default_rng(turn).integers(sizes[-1], size=(GROUPS, prompt), dtype=np.int32)
    return prompts, min(response, MOST_GENERATED)


def generate(batcher, shape, turn):
    prompts, count = workload(shape, turn)
    jobs = [
        Job(Request(prompt, prompt[:0], Sampling(count), group * SIBLINGS + sibling, group))
        for group, prompt in enumerate(prompts)
        for sibling in range(SIBLINGS)
    ]
    batcher.step(jobs)
    while not all(job.finish for job in jobs):
        batcher.step([])
    batcher.clear()


def generate_with_transformers(model, shape, turn):
    prompts, count = workload(shape, turn)
    ids = torch.tensor(prompts, dtype=torch.long, device=DEVICE).repeat_interleave(SIBLINGS, 0)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "pad_token_id": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def serve_vllm(shape, folder):
    """Times a turn for each line of its input."""
    model, length = c.Model(path=folder), sum(SHAPES[shape][2:])
    config = c.VLLM(max_requests=GROUPS * SIBLINGS, memory_fraction=0.3)
    setup = EngineSetup(model, config, DTYPE, ON_GPU, False, length, has_temperature=False)
    batcher = VllmCopy(setup, find_model(model), "127.0.0.1").batcher
    for line in sys.stdin:
        print(f"\n@{seconds(lambda line=line: generate(batcher, shape, int(line)))}", flush=True)


@contextmanager
def vllm_timer(python, model, shape):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        command = [python, __file__, "--shape", shape, "--serve", folder]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as vllm:

            def timer(turn):
                print(turn, file=vllm.stdin, flush=True)
                return float(next(line for line in vllm.stdout if line.startswith("@"))[1:])

            yield timer


def measure_engines(shape, turns, vllm):
    ours, plain = (make_model(shape).to(DTYPE) for _ in range(2))
    count, decoders = workload(shape, 0)[1], []

    def embedded(**fields):
        config = c.Embedded(max_requests=GROUPS * SIBLINGS, **fields)
        decoders.append(choose_decoder(ours, config, SHAPES[shape][2] + count))
        batcher = Batcher(decoders[-1], str)
        return lambda turn: seconds(lambda: generate(batcher, shape, turn))

    timers = {"embedded": embedded()}
    timers["generate"] = lambda turn: seconds(
        lambda: generate_with_transformers(plain, shape, turn)
    )
    if ON_GPU:
        timers["without_graphs"] = embedded(cuda_graphs=False)
    with vllm_timer(vllm, plain, shape) if vllm else nullcontext() as timer:
        timers |= {"vllm": timer} if vllm else {}
        _, *times = ({name: timer(n) for name, timer in timers.items()} for n in range(turns + 1))
    return {
        "used_cuda_graphs": decoders[0].uses_graphs,  # not if a capture failed
        "embedded_tokens_per_s": round(
            GROUPS * SIBLINGS * count / median(t["embedded"] for t in times)
        ),
        **{
            f"times_as_fast_as_{name}": round(median(t[name] / t["embedded"] for t in times), 2)
            for name in list(timers)[1:]
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b" if ON_GPU else "tiny")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--profile", action="store_true", help="the trainer, by operator")
    parser.add_argument("--vllm", metavar="PYTHON")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve_vllm(args.shape, args.serve)
    report = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "shape": args.shape}
    if not args.no_tests:
        chosen = ["-m", "gpu"] if ON_GPU else ["-k", "qwen2"]
        files = [f"tests/test_{name}.py" for name in ("gradients", "engine")]
        command = [sys.executable, "-m", "pytest", "-q", *chosen, *files]
        report["parity_tests_pass"] = (
            subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode == 0
        )
    print(json.dumps(report), flush=True)
    print(json.dumps(measure_trainer(args.shape, args.turns, args.profile)), flush=True)
    print(json.dumps(measure_engines(args.shape, args.turns, args.vllm)))
    return 0 if report.get("parity_tests_pass", True) else 1


if __name__ == "__main__":
    sys.exit(main())
