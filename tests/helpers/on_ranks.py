"""Runs the train worker on real FSDP2 ranks for test_ranks.py, and saves what rank 0 saw.

    python on_ranks.py CASES RESULTS

The ranks are forked from this process, so torch and transformers are imported once for all cases.
"""

import multiprocessing
import pickle
import sys
import tempfile
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import peft  # noqa: F401
import reference
import torch
import torch.distributed as dist
from tiny import make_model
from transformers import AutoConfig, AutoModelForCausalLM

from xdapo.algo.advantages import compute_advantages
from xdapo.algo.terms import advantage_terms
from xdapo.config import Model
from xdapo.kernels import selection
from xdapo.model.source import ModelSource
from xdapo.trainer.fsdp import loading_device
from xdapo.trainer.parallel_dims import ParallelDims
from xdapo.trainer.rank_assignment import RankAssigner
from xdapo.trainer.stats import step_metrics
from xdapo.trainer.worker import TrainWorker
from xdapo.types import Batch


def save_and_restore(case, worker, folder):
    """Saves its state, then restores that of the case with the next fewer ranks, if that ran."""
    if not case.get("saves"):
        return None
    count = case["ranks"]

    def state():
        kinds, by_rank = worker.optimizer.tensors().values(), [None] * count
        dist.all_gather_object(by_rank, [t.cpu().clone() for kind in kinds for t in kind.values()])
        return reference.flat(torch.cat(rows) for rows in zip(*by_rank, strict=True))

    checkpoint = folder / f"checkpoint-{count}"
    checkpoint.mkdir(exist_ok=True)
    stored, saved = worker.save(checkpoint, version=1).result()["trainer"], state()
    if (earlier := folder / f"checkpoint-{count - 1}").exists():
        del worker.optimizer._moments  # as in a worker that has just started
        worker.restore(earlier, stored | {"ranks": count - 1})
    return saved, state()


def _failing_checks():
    return patch.object(
        selection, "check_kernel", lambda name, *_: selection.Check(name, False, "")
    )


def saved_model(case, rank, folder):
    if rank == 0:
        make_model(case["model"], **case["changes"]).save_pretrained(folder)
    dist.barrier()
    return ModelSource(str(folder), AutoConfig.from_pretrained(folder), None, frozenset(), False)


def run_case(case, rank, device, shared):
    config, count = case["config"], case["ranks"]
    size = config.trainer.sequence_parallel
    group = dist.new_subgroups(size)[0] if size > 1 else None
    dims = ParallelDims(device, rank, count, group)
    source = saved_model(case, rank, shared / "model")
    stored = None if case["loads_whole"] else source.stored_weights()
    home = loading_device(stored, dims)
    model = source.load_for_training(home, case["dtype"], case["lora"], seed=0)
    settings = Model(kernels=case["kernels"])
    with _failing_checks() if rank == case["fails_on"] else nullcontext():
        worker = TrainWorker(
            model,
            config.trainer,
            config.loss,
            case["dtype"],
            dims,
            model_config=settings,
            terms=advantage_terms(config),
            stored=stored,
        )
    masters, step, updates = worker.optimizer.masters, worker.optimizer.step, []

    def whole(tensors):
        return reference.flat(tensor.to(device).full_tensor() for tensor in tensors)

    def spy(lr):
        gradients = [torch.zeros_like(m) if m.grad is None else m.grad for m in masters]
        updates.append((whole(masters), whole(gradients)))
        return step(lr)

    worker.optimizer.step = spy
    batch = Batch.split(
        compute_advantages(case["groups"], config.loss), config.trainer.updates, case["lr"]
    )
    assigner = RankAssigner(config, 32, worker.packs_sequences, count // size)
    per_rank = assigner.assign_to_ranks(batch)
    stats = [None] * count
    dist.all_gather_object(stats, worker.step(per_rank[rank // size], case["lr"]))
    with tempfile.TemporaryDirectory() as folder:
        worker.export(Path(folder))
        exported = None
        if rank == 0:
            exported = reference.flat(AutoModelForCausalLM.from_pretrained(folder).parameters())
    return {
        "updates": updates,
        "metrics": step_metrics(stats[::size]),
        "packs": [
            [len(p.samples) for packs in microbatches for p in packs or ()]
            for microbatches in per_rank
        ],
        "kernels": worker.policy.kernels.names,
        "held": sum(master.to_local().untyped_storage().nbytes() for master in masters),
        "teacher_held": sum(
            weight.to_local().untyped_storage().nbytes()
            for policy in worker._frozen_models.values()
            for weight in policy.parameters()
        ),
        "weights": whole(masters),
        "exported": exported,
        "dtypes": {(p.requires_grad, p.dtype) for p in model.parameters()},
        "saved_and_restored": save_and_restore(case, worker, shared),
    }


def run_rank(cases, rank, count, device_type, folder):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if device_type == "cuda" else torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        store=dist.FileStore(str(folder / f"store-{count}"), count),
        rank=rank,
        world_size=count,
        timeout=timedelta(seconds=90),
    )
    for name, case in cases.items():
        result = run_case(case, rank, device, folder)
        if rank == 0:
            (folder / name).write_bytes(pickle.dumps(result))
    dist.destroy_process_group()


def main():
    cases, device_type = pickle.loads(Path(sys.argv[1]).read_bytes())
    for name in {case["model"] for case in cases.values()}:
        with torch.device("meta"):
            make_model(name)  # imports its code
    for count in sorted({case["ranks"] for case in cases.values()}):
        of_count = {name: case for name, case in cases.items() if case["ranks"] == count}
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(of_count, rank, count, device_type, Path(sys.argv[2]))
            )
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


if __name__ == "__main__":
    main()
