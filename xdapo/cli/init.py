"""write a config to start from"""

import logging
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from string import Template

from xdapo.errors import InputError

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path)


def run(arguments: Namespace) -> None:
    target = arguments.file
    starter = Path(__file__).with_name("starter.py.txt").read_text()
    text = Template(starter).substitute(name=re.sub(r"\W", "_", target.stem), file=target.name)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    log.info("wrote %s; run it with: python -m xdapo.launch %s", target, target)
