"""Runs a config module and applies the environment's and the command line's overrides."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from pydantic import ValidationError

from xdapo.config.experiment import Experiment
from xdapo.config.messages import explain
from xdapo.config.overrides import apply_overrides
from xdapo.errors import InputError, format_error
from xdapo.user_code import CONFIG_MODULE

ENVIRONMENT = {
    "MODEL_PATH": "model.path",
    "DATA_PATH": "data.train",
    "EVAL_DATA_PATH": "data.eval",
    "WORK_DIR": "work_dir",
}


def load_experiment(
    path: Path, arguments: Sequence[str] = (), size: str | None = None, because: str | None = None
) -> Experiment:
    """Returns a config file's experiment, with the environment's overrides and then `arguments`.

    `size` takes the place of SIZE in a config that has two sizes, and `because` tells the user why.
    """
    typed = [_split(argument) for argument in arguments]
    # A config that looks at DATA_PATH must also see it when it is given as data.train=...
    mirrored = {name: text for name, key in ENVIRONMENT.items() for k, text in typed if k == key}
    with _environment(mirrored | {"SIZE": size} if size else mirrored):
        experiment = _execute(path)

    overrides, shown = [], []
    for name, key in ENVIRONMENT.items():
        if name not in mirrored and (text := os.environ.get(name)):
            overrides.append((key, text))
            shown.append(f"{key}={text} (from {name})")
    overrides += typed
    shown += arguments
    keys = {key for key, _ in overrides}
    if "data.train" in keys and "data.eval" not in keys and experiment.data.eval:
        overrides.append(("data.eval", "none"))
        shown.append("data.eval=none (it belonged to the config's own training data)")
    try:
        loaded = apply_overrides(experiment, overrides).model_copy()
    except ValidationError as error:
        raise InputError(explain(error)) from None
    loaded._overrides = tuple(shown)
    loaded._size = (
        f"{size} size, because {because}" if experiment._size and because else experiment._size
    )
    return loaded


def _split(argument: str) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    if not equals or not key:
        raise InputError(f"{argument!r} is not an override: write key=value, as in steps=3")
    return key, text


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _execute(path: Path) -> Experiment:
    """Runs the config file, and returns its `experiment`. An error names its line in the file."""
    if not path.is_file():
        raise InputError(f"no config file at {path}; `xdapo init FILE` writes one to start from")
    module = ModuleType(CONFIG_MODULE)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look their module up
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that a config can import the files beside it
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    except InputError:
        raise
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        cause = explain(error) if isinstance(error, ValidationError) else format_error(error)
        raise InputError(f"{where}: {cause}") from None
    experiment = getattr(module, "experiment", None)
    if not isinstance(experiment, Experiment):
        raise InputError(f"{path} must define `experiment = c.Experiment(...)`")
    return experiment
