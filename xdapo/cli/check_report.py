"""What `xdapo check` reports about a run, as one JSON object or as text."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from xdapo.config import Experiment
from xdapo.config.paper import differences
from xdapo.data.corpus import Corpus
from xdapo.data.overlap import near_copies
from xdapo.data.problems import LoadedSource
from xdapo.memory.auto import chosen_settings
from xdapo.memory.estimate import MemoryEstimate, estimate_memory, in_gb
from xdapo.orchestrator.setup import memory_inputs
from xdapo.resources.spec import RuntimeSpec

Report = dict[str, Any]

_LABELS = {
    "empty": "dropped: rows with no question or answer",
    "distinct": "distinct problems",
    "conflicts": "dropped: conflicting answers",
    "beyond_limit": "dropped: beyond data.limit",
    "in_earlier_source": "dropped: in an earlier source",
    "too_long": "dropped: over-long prompts",
    "unreadable_golds": "dropped: golds that the judger cannot read",
    "overlap": "dropped: overlap with the evaluation data",
    "held_out": "held out for evaluation",
    "problems": "problems in use",
    "near_overlap": "in use, but nearly the same in training and evaluation",
    "no_answer_format": "in use, but asking for no answer format",
    "share": "share of the draws",
}

log = logging.getLogger(__name__)


def make_report(requested: Experiment, spec: RuntimeSpec, corpus: Corpus) -> Report:
    """Returns the report. `requested` is the experiment before memory settled any of its fields."""
    experiment, placement = spec.experiment, spec.placement
    return {
        "model": spec.model.path,
        "device": spec.hardware.device.type,
        "dtype": str(spec.hardware.dtype).removeprefix("torch."),
        "engine": experiment.engine.kind,
        "nodes": placement.nodes,
        "ranks": placement.trainers,
        "engines": len(placement.engines),
        "train_problems": len(corpus.train),
        "eval_problems": len(corpus.held_out),
        "data_digest": corpus.digest,
        "sources": list(_sources(corpus)),
        "memory_estimate": _memory(estimate_memory(experiment, memory_inputs(spec))),
        "chosen_settings": chosen_settings(requested, experiment),
        "differences_from_paper": differences(experiment),
    }


def _sources(corpus: Corpus) -> Iterator[Report]:
    """Yields the report of each source, and warns of evaluation problems that are trained on."""
    sources = corpus.training + corpus.evaluation
    questions = {key: text for loaded in sources for key, text in loaded.questions.items()}
    trained, evaluated = near_copies(
        {problem.id: questions[problem.id] for problem in corpus.train},
        {problem.id: questions[problem.id] for problem in corpus.held_out},
    )
    if evaluated:
        log.warning(
            "%d evaluation problems are also trained on, in other wrapping, such as %.80r",
            len(evaluated),
            questions[min(evaluated)],
        )
    near = trained | evaluated
    weights = [loaded.source.weight or len(loaded.problems) for loaded in corpus.training]
    for loaded, weight in zip(corpus.training, weights, strict=True):
        fraction = round(weight / sum(weights), 6)
        yield _source(loaded, "train", near, corpus.ids_without_format) | {"share": fraction}
    for loaded in corpus.evaluation:
        yield _source(loaded, "eval", near, corpus.ids_without_format)


def _source(loaded: LoadedSource, use: str, near: set[str], ids_without_format: set[str]) -> Report:
    ids = {problem.id for problem in loaded.problems}
    return {
        "source": loaded.source.name,
        "use": use,
        "question_columns": list(dict.fromkeys(name for name, _ in loaded.columns if name)),
        "answer_columns": list(dict.fromkeys(name for _, name in loaded.columns if name)),
        **asdict(loaded.counts),
        "problems": len(ids),
        "near_overlap": len(ids & near),
        "no_answer_format": len(ids & ids_without_format),
    }


def _memory(estimate: MemoryEstimate) -> Report:
    return {
        "parameters": estimate.parameters,
        "training_gb": in_gb(estimate.training_total),
        "training_parts_gb": {name: in_gb(size) for name, size in estimate.training.items()},
        "generating_gb": in_gb(estimate.generating_total),
        "generating_parts_gb": {name: in_gb(size) for name, size in estimate.generating.items()},
        "full_cache_gb": in_gb(estimate.full_cache),
        "host_gb": in_gb(estimate.host),
        "available_gb": in_gb(estimate.available) if estimate.available else None,
        "fits": estimate.fits,
    }


def as_text(report: Report) -> str:
    lines = [f"{key}: {value}" for key, value in report.items() if isinstance(value, str | int)]
    for source in report["sources"]:
        lines += ["", f"{source['use']}: {source['source']}"]
        for key, value in source.items():
            unused = source["use"] == "eval" and key in ("beyond_limit", "overlap", "held_out")
            if key not in ("source", "use") and not unused:
                shown = ", ".join(value) or "none" if isinstance(value, list) else value
                lines.append(f"  {_LABELS.get(key, key.replace('_', ' '))}: {shown}")
    memory = report["memory_estimate"]
    lines += ["", f"memory per device, an estimate for {memory['parameters']:,} parameters"]
    for phase in ("training", "generating"):
        parts = memory[f"{phase}_parts_gb"].items()
        shown = ", ".join(f"{name.replace('_', ' ')} {size:g}" for name, size in parts)
        lines.append(f"  {phase}: {memory[f'{phase}_gb']:g} GB ({shown})")
    lines.append(
        f"  a cache for engine.max_requests: {memory['full_cache_gb']:g} GB, if there is room"
    )
    lines.append(f"  host memory of the largest process: {memory['host_gb']:g} GB")
    if memory["fits"] is not None:
        answer = "it fits" if memory["fits"] else "it does not fit"
        lines.append(f"  available: {memory['available_gb']:g} GB, and {answer}")
    for field, value in report["chosen_settings"].items():
        lines.append(f"  chosen: {field}={str(value).lower()}")
    changes = report["differences_from_paper"]
    lines += ["", f"differences from the DAPO paper, data aside: {len(changes) or 'none'}"]
    lines += [f"  {key}: {pair['here']} (paper: {pair['paper']})" for key, pair in changes.items()]
    return "\n".join(lines)
