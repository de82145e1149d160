"""score a model or an export on a config's evaluation sets, and train nothing"""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from xdapo.checkpoint.folder import RunFolder
from xdapo.cli.common import add_config_arguments, load, print_line
from xdapo.errors import InputError
from xdapo.monitor.console import show_evaluation
from xdapo.utils.disk import write_whole


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--samples", type=Path, metavar="FILE", help="save the responses as JSONL")
    add_config_arguments(parser)


def run(arguments: Namespace) -> None:
    config, file = load(arguments), arguments.samples
    if not config.experiment.evaluator:
        raise InputError("the config's evaluator is off: evaluator.samples=1 turns it on")
    if file and (file.exists() or not file.parent.is_dir()):
        raise InputError(f"--samples needs a new file in a folder that exists, not {file}")
    from xdapo.orchestrator.scoring import score_model

    evaluation = score_model(config.experiment, RunFolder(config).path / "logs" / "eval")
    for name, figures in evaluation.by_set.items():
        show_evaluation(name if evaluation.has_names else "eval", figures)
    print_line(evaluation.metrics)
    if file:
        write_whole(file, (json.dumps(row).encode() + b"\n" for row in evaluation.samples))
