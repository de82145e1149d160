"""Each rank's peak memory while it loads a model and exports it, on 4 CPU ranks. Linux only.

    python benchmarks/loading_memory.py

Random Llamas of two sizes are stored in bf16 and trained in fp32. A peak is that of the resident
set, mapped files included, above what the process held once its imports were done. The same ranks
then load as they must a model that cannot be read in parts: whole, on rank 0.
"""

import json
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from xdapo import config as c
from xdapo.model.source import find_model
from xdapo.model.weights import by_layer, named_weights
from xdapo.trainer.export import export_model
from xdapo.trainer.forward import Policy
from xdapo.trainer.fsdp import loading_device, shard
from xdapo.trainer.parallel_dims import ParallelDims

RANKS, MB = 4, 1e6
SIZES = {"small": (1024, 16), "large": (2048, 24)}  # hidden size and layers
OVERHEAD_MB = 100


def save_model(folder, hidden, layers):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=16,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def status_mb(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / MB


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def run_rank(rank, folder, in_parts):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"store-{in_parts}"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    dims = ParallelDims(torch.device("cpu"), rank, RANKS)
    source = find_model(c.Model(path=str(folder / "model")))
    layers = by_layer(named_weights(source.skeleton()).items())
    sizes = [sum(weight.nbytes for weight in layer.values()) / MB for layer in layers]
    before = status_mb("VmRSS")

    reset_peak()
    stored = source.stored_weights() if in_parts else None
    model = source.load_for_training(loading_device(stored, dims), torch.float32, None, seed=0)
    shard(Policy(model, c.PolicyLoss(), 32768, None), dims, torch.float32, False, stored)
    peaks = {"loading" if in_parts else "loading_whole": status_mb("VmHWM") - before}
    if in_parts:
        reset_peak()
        export_model(model, folder / "export", dims, torch.float32)
        peaks["exporting"] = status_mb("VmHWM") - before

    by_rank = [None] * RANKS
    dist.all_gather_object(by_rank, peaks)
    if rank == 0:
        result = {"model": sum(sizes), "share": sum(sizes) / RANKS, "largest_layer": max(sizes)}
        result |= {key: max(its[key] for its in by_rank) for key in peaks}
        (folder / f"result-{in_parts}").write_text(json.dumps(result))
    dist.destroy_process_group()


def in_processes(function, arguments):
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=function, args=its) for its in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def measure(hidden, layers):
    result = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "export").mkdir()
        in_processes(save_model, [(folder / "model", hidden, layers)])
        for in_parts in (True, False):
            in_processes(run_rank, [(rank, folder, in_parts) for rank in range(RANKS)])
            result |= json.loads((folder / f"result-{in_parts}").read_text())
    peak = max(result["loading"], result["exporting"])
    result["beyond_share_and_layer"] = peak - result["share"] - result["largest_layer"]
    return {f"{key}_mb": round(value) for key, value in result.items()}


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = {name: measure(*size) for name, size in SIZES.items()}
    print(json.dumps(results, indent=2))
    return int(any(its["beyond_share_and_layer_mb"] > OVERHEAD_MB for its in results.values()))


if __name__ == "__main__":
    sys.exit(main())
