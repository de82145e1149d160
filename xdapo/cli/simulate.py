"""predict a config's speed and waste on a virtual clock"""

import json
import logging
import math
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import fmean

from pydantic import ValidationError

from xdapo.cli.common import add_config_arguments, load, stored_rows
from xdapo.config import Experiment
from xdapo.config.messages import explain
from xdapo.errors import InputError, format_error
from xdapo.monitor.metrics import is_training_row
from xdapo.monitor.pass_rates import count_attempts
from xdapo.resources.placement import GPUS_A_NODE, place
from xdapo.simulate.costs import Costs, measured_costs
from xdapo.simulate.resting import forecast_resting
from xdapo.simulate.run import Simulation
from xdapo.simulate.workload import (
    Workload,
    fit_pass_rates,
    like_samples,
    long_tailed,
    with_pass_rates,
)

_WARM_UP_STEPS = 4
_PROBLEMS, _EPOCHS = 2000, 10  # over which resting is simulated
_MAX_RESTING_RESPONSES = 20_000_000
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
    parser.add_argument(
        "--pass-rates", type=float, nargs=2, metavar=("A", "B"), help="draw them from Beta(A, B)"
    )
    parser.add_argument("--problems", type=int, help=f"for filter.rest; {_PROBLEMS} by default")
    parser.add_argument("--epochs", type=int, help=f"for filter.rest; {_EPOCHS} by default")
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
    if pass_rates := _pass_rates(arguments, experiment):
        workload = with_pass_rates(workload, *pass_rates)
    problems, epochs = _resting_size(arguments, experiment)
    forecast = (
        forecast_resting(experiment, workload, problems, epochs) if experiment.rests else None
    )
    sampler = forecast.sampler if forecast else None
    simulation = Simulation(experiment, placement, costs, workload, sampler)
    figures = simulation.run(arguments.steps, _WARM_UP_STEPS)
    if forecast:
        figures |= {"rest_saving": forecast.saving, "rested": forecast.rested}
    if arguments.json:
        print(json.dumps({"simulated": True, **figures, "costs": dict(costs)}))
        return
    basis = arguments.like or "long-tailed lengths, and estimates for a 7B model on H100s"
    print(f"Simulated, not measured, on {placement}\nfrom {basis}")
    if pass_rates:
        print("with pass rates from Beta({:.3g}, {:.3g})".format(*pass_rates))
    if forecast:
        print(
            f"In epochs 2 to {epochs} of {problems:,} problems, {forecast.rested:.0%} of turns "
            f"rest, and a kept group needs {forecast.saving:.2f} times fewer tokens. After that:"
        )
    print(*(f"  {line.format(figures[key])}" for key, line in _LINES.items()), sep="\n")
    print("costs:", *(f"{name}={value:.3g}" for name, value in costs))


def _pass_rates(arguments: Namespace, experiment: Experiment) -> tuple[float, float] | None:
    """Returns the Beta distribution of the problems' pass rates, if the workload is to have one."""
    if arguments.pass_rates:
        alpha, beta = arguments.pass_rates
        if not all(0 < value < math.inf for value in (alpha, beta)):
            raise InputError("--pass-rates needs two positive numbers, such as 0.1 0.3")
        return alpha, beta
    if not (arguments.like and experiment.rests):
        return None
    # Replaying the run's own groups would make each problem fare alike in every epoch.
    counts = count_attempts(stored_rows(arguments.like, "samples/step-*.jsonl"))
    if not (fitted := fit_pass_rates(counts.values())):
        log.warning("that run gives no pass rates, so what resting saves is overstated")
    return fitted


def _resting_size(arguments: Namespace, experiment: Experiment) -> tuple[int, int]:
    """Returns the number of problems and of epochs over which resting is simulated."""
    if not experiment.rests and (arguments.problems, arguments.epochs) != (None, None):
        raise InputError("--problems and --epochs have no effect without filter.rest=true")
    problems = _PROBLEMS if arguments.problems is None else arguments.problems
    epochs = _EPOCHS if arguments.epochs is None else arguments.epochs
    if problems < 1 or epochs < 2:
        raise InputError("--problems must be at least 1, and --epochs at least 2")
    if experiment.rests and problems * epochs * experiment.sampler.samples > _MAX_RESTING_RESPONSES:
        raise InputError(
            f"--problems x --epochs x sampler.samples is above {_MAX_RESTING_RESPONSES:,}: a few "
            "thousand problems predict as well"
        )
    return problems, epochs


def _read_run(folder: Path) -> tuple[Costs, Workload, str | None]:
    """Returns a run's costs, its workload, and its `SIZE` if its config had one."""
    steps = [row for row in stored_rows(folder, "metrics.jsonl") if is_training_row(row)]
    steps = [row for row in steps if "cost/decode_s" in row]  # older runs did not measure costs
    samples = partial(stored_rows, folder, "samples/step-*.jsonl")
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
