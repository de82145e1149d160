"""write a config to start from"""

import logging
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from xdapo.errors import InputError

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path)


def run(arguments: Namespace) -> None:
    package, target = Path(__file__).parent.parent, arguments.file
    packaged = package / "config" / "starter.py.txt"  # a wheel's copy of the checkout's config
    source = packaged if packaged.exists() else package.parent / "configs" / "dapo_math_async.py"
    name = re.sub(r"\W", "_", target.stem)
    parts = source.read_text().split("configs/dapo_math_async.py")
    text = target.name.join(part.replace("dapo_math_async", name) for part in parts)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    log.info("wrote %s; run it with: python -m xdapo.launch %s", target, target)
