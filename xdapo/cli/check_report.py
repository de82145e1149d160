"""What `xdapo check` reports about a plan, as one JSON object or as text."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from xdapo.config.paper import differences
from xdapo.data.corpus import Corpus
from xdapo.data.overlap import near_copies
from xdapo.data.problems import LoadedSource
from xdapo.memory.auto import chosen_settings
from xdapo.memory.estimate import MemoryEstimate, in_gb
from xdapo.orchestrator.setup import Plan

Report = dict[str, Any]

_LABELS = {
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


def make_report(plan: Plan) -> Report:
    return {
        **plan.summary(),
        "data_digest": plan.data_digest,
        "sources": list(_sources(plan.corpus)),
        "memory_estimate": _memory(plan.estimate_memory()),
        "chosen_settings": chosen_settings(plan.requested, plan.experiment),
        "differences_from_paper": differences(plan.experiment),
    }


def _sources(corpus: Corpus) -> Iterator[Report]:
    readings = corpus.training + corpus.evaluation
    questions = {key: text for reading in readings for key, text in reading.questions.items()}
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
    weights = [reading.source.weight or len(reading.problems) for reading in corpus.training]
    for reading, weight in zip(corpus.training, weights, strict=True):
        share = round(weight / sum(weights), 6)
        yield _source(reading, "train", near, corpus.formatless) | {"share": share}
    for reading in corpus.evaluation:
        yield _source(reading, "eval", near, corpus.formatless)


def _source(reading: LoadedSource, use: str, near: set[str], formatless: set[str]) -> Report:
    ids = {problem.id for problem in reading.problems}
    return {
        "source": reading.source.name,
        "use": use,
        "question_columns": list(dict.fromkeys(name for name, _ in reading.columns)),
        "answer_columns": list(dict.fromkeys(name for _, name in reading.columns if name)),
        **asdict(reading.counts),
        "problems": len(ids),
        "near_overlap": len(ids & near),
        "no_answer_format": len(ids & formatless),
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
        "available_gb": estimate.available and in_gb(estimate.available),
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
    lines += [f"  {key}: {own['here']} (paper: {own['paper']})" for key, own in changes.items()]
    return "\n".join(lines)
