"""predict a config's speed and waste on a virtual clock"""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from xdapo.cli.common import add_config_arguments, load
from xdapo.config.messages import explain
from xdapo.errors import InputError, format_error
from xdapo.monitor.metrics import is_training_row
from xdapo.resources.placement import GPUS_A_NODE, place
from xdapo.simulate.costs import Costs, measured_costs
from xdapo.simulate.run import Simulation
from xdapo.simulate.workload import Workload, like_samples, long_tailed

_WARM_UP_STEPS = 4
_LINES = {
    "step_s": "a step takes {:.4g} s",
    "trained_tokens_per_s": "{:,.0f} trained tokens a second",
    "engines_busy": "the engines are busy {:.0%} of the time",
    "trainer_busy": "the trainer is busy {:.0%} of the time",
    "filtered": "{:.1%} of generated tokens are filtered",
    "expired": "{:.1%} of generated tokens expire",
    "mean_tokens": "a trained response has {:,.0f} tokens",
    "length_bias": "the schedule changes that by {:+.1%}",
}

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--like", type=Path, metavar="RUN_DIR", help="take its responses and costs")
    parser.add_argument("--cost", action="append", default=[], metavar="NAME=VALUE", help="set one")
    parser.add_argument("--steps", type=int, default=20, help="to simulate, after a warm-up")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_config_arguments(parser)


def run(arguments: Namespace) -> None:
    if arguments.like:
        costs, workload, size = _read_run(arguments.like)
        usual_size = (size, f"{arguments.like} had it") if size else None
    else:
        costs, workload = Costs(), long_tailed()
        usual_size = "full", "the default costs are a cluster's"
    experiment = load(arguments, usual_size)
    if workload.cut_at and experiment.sampler.max_tokens > workload.cut_at:
        log.warning("that run cut responses off at %d tokens, so none is longer", workload.cut_at)
    if arguments.steps < 1:
        raise InputError("--steps must be at least 1")
    try:
        costs = costs.replace(**dict(text.partition("=")[::2] for text in arguments.cost))
    except ValidationError as error:
        raise InputError(f"--cost: {explain(error)}") from None
    if not costs.decode_s + costs.sequence_s + costs.cached_token_s:
        raise InputError("--cost: decoding must take some time")
    placement = place(experiment, GPUS_A_NODE)
    figures = Simulation(experiment, placement, costs, workload).run(
        arguments.steps, _WARM_UP_STEPS
    )
    if arguments.json:
        print(json.dumps({"simulated": True, **figures, "costs": dict(costs)}))
        return
    basis = arguments.like or "long-tailed lengths, and estimates for a 7B model on H100s"
    print(f"Simulated, not measured, on {placement}\nfrom {basis}")
    print(*(f"  {line.format(figures[key])}" for key, line in _LINES.items()), sep="\n")
    print("costs:", *(f"{name}={value:.3g}" for name, value in costs))


def _read_run(folder: Path) -> tuple[Costs, Workload, str | None]:
    """Returns a run's costs, its workload, and its `SIZE` if its config had one."""
    steps = [row for row in _rows(folder, "metrics.jsonl") if is_training_row(row)]
    steps = [row for row in steps if "cost/decode_s" in row]  # older runs did not measure costs
    samples = partial(_rows, folder, "samples/step-*.jsonl")
    if not steps or not any(row["fate"] == "trained" for row in samples()):
        raise InputError(
            f"{folder} holds no finished step with its samples and its `cost/` metrics"
        )
    prompts = [tokens for row in steps if (tokens := row["rollout/prompt_tokens"])]
    try:
        stored = json.loads((folder / "config.json").read_bytes())
        limit, size = stored["experiment"]["engine"]["max_requests"], stored["size"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read {folder / 'config.json'}: {format_error(error)}") from None
    workload = like_samples(samples(), round(fmean(prompts or [1])))
    return measured_costs(steps, limit), workload, size.split()[0] if size else None


def _rows(folder: Path, pattern: str) -> Iterator[dict[str, Any]]:
    """Yields the rows of the matching JSONL files, except a line that is still being written."""
    for path in sorted(folder.glob(pattern)):
        try:
            with path.open("rb") as lines:
                yield from (json.loads(line) for line in lines if line.endswith(b"\n"))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
