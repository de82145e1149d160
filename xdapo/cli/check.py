"""check a config, its data and this machine"""

import json
import math
from argparse import ArgumentParser, Namespace

from xdapo.checkpoint.checkpoints import checkpoint_steps
from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.origin import find_origin
from xdapo.checkpoint.resume_point import open_start_checkpoint
from xdapo.cli.common import add_config_arguments, load
from xdapo.config import Experiment
from xdapo.data.locate import is_on_hub, locate
from xdapo.errors import InputError
from xdapo.resources.gpu import Gpu


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--download", action="store_true", help="fetch the model and the data for offline use"
    )
    parser.add_argument(
        "--gpu-gb", metavar="SIZE", help="check for GPUs of this labelled size, not this machine"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_config_arguments(parser)


def run(arguments: Namespace) -> None:
    gpu = None if arguments.gpu_gb is None else _gpu(arguments.gpu_gb)
    experiment = load(arguments, ("full", "--gpu-gb is given") if gpu else None)
    # Only now, since torch is slow to import and a bad config should be told first.
    from xdapo.cli.check_report import as_text, make_report
    from xdapo.orchestrator.setup import check_fits_memory, prepare

    if arguments.download:  # first: a machine with a network often lacks the run's devices
        _download(experiment)
    if not checkpoint_steps(RunFolder(experiment).path):  # a fork that has begun needs no other run
        open_start_checkpoint(experiment, checks_files=False)
    spec, task = prepare(experiment, gpu=gpu)
    report = make_report(experiment, spec, task.corpus)
    print(json.dumps(report) if arguments.json else as_text(report), flush=True)
    check_fits_memory(experiment, spec, may_refuse=bool(gpu))


def _gpu(text: str) -> Gpu:
    try:
        gpu = Gpu.labelled(float(text))
    except ValueError:
        gpu = Gpu(math.nan)
    if not 0 < gpu.total < math.inf:
        raise InputError(f"--gpu-gb needs a GPU's size as a positive number, like 80, not {text!r}")
    return gpu


def _download(experiment: Experiment) -> None:
    from xdapo.algo.terms import advantage_terms, frozen_models
    from xdapo.model.source import find_model

    data = experiment.data
    named = [source for item in experiment.eval_sets.values() for source in data.listed(item.data)]
    for sources, held_out in ((data.sources("train"), False), (data.sources("eval") + named, True)):
        for source in filter(is_on_hub, sources):
            locate(source, held_out=held_out)
    frozen = [config.as_model() for config in frozen_models(advantage_terms(experiment)).values()]
    pinned = find_origin(experiment).commits
    for model in (experiment.model, *frozen):
        if model.path:
            find_model(model, needs_weights=False, pinned=pinned).fetch_weights()
