"""score a model, an export or a checkpoint on a config's evaluation sets, and train nothing"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from xdapo.api import evaluate
from xdapo.cli.common import add_config_arguments, load, print_line


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--samples", type=Path, metavar="FILE", help="save the responses as JSONL")
    add_config_arguments(parser)


def run(arguments: Namespace) -> None:
    print_line(evaluate(load(arguments), samples=arguments.samples))
