"""train a model (also: python -m xdapo.launch)"""

from argparse import ArgumentParser, Namespace

from xdapo.api import train
from xdapo.cli.common import add_config_arguments, load


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--accept-changes", action="store_true", help="resume although what is learnt has changed"
    )
    parser.add_argument(
        "--no-replay", action="store_true", help="resume from a checkpoint, without the journal"
    )


def run(arguments: Namespace) -> None:
    train(load(arguments), accept_changes=arguments.accept_changes, replay=not arguments.no_replay)
