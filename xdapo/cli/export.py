"""turn a checkpoint, or a run's best, into a model for from_pretrained"""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", type=Path, metavar="RUN_OR_CHECKPOINT", help="a run folder, or one's checkpoint"
    )
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder for the model")
    parser.add_argument(
        "--base", metavar="MODEL", help="the model that the run began with, if it has moved"
    )
    parser.add_argument(
        "--merge", action="store_true", help="merge LoRA's adapters, whatever model.lora.export was"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of the weights, in place of the run's checkpoint.export_dtype",
    )


def run(arguments: Namespace) -> None:
    # Only now, since torch is slow to import and every command loads this module.
    from xdapo.orchestrator.export_checkpoint import export_to_new_folder

    source, out = arguments.source.expanduser(), arguments.out.expanduser()
    export_to_new_folder(source, out, arguments.base, arguments.merge, arguments.dtype)
