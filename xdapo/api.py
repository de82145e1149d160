"""The functions that start a run from Python. The command line calls them too.

Each imports the orchestrator only when it is called: torch takes seconds to import, and neither
`import xdapo` nor the message about a bad config should wait for it.
"""

import asyncio
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from xdapo.checkpoint.folder import RunFolder
from xdapo.config import Experiment
from xdapo.config.loading import load_experiment
from xdapo.errors import InputError, XdapoError
from xdapo.monitor.console import show_config, show_evaluation, show_notices
from xdapo.types import Metrics
from xdapo.utils.disk import write_atomically
from xdapo.utils.process import drop_locals, prefer_huge_pages, release_gpu_memory
from xdapo.utils.tasks import run_blocking, run_to_completion
from xdapo.utils.threads import in_own_thread

if TYPE_CHECKING:
    from xdapo.orchestrator.setup import PreparedRun

# Messages give their advice in the command line's terms. These are the same in Python's.
_IN_PYTHON = {
    "MODEL_PATH": "model=c.Model(path=...)",
    "DATA_PATH": "data=c.Data(train=..., eval=...)",
    "WORK_DIR": "the experiment's work_dir",
    "--accept-changes": "accept_changes=True",
    "--samples": "samples=",
    "--no-replay": "replay=False",
}


@dataclass(frozen=True)
class TrainResult:
    """What a finished run has left on disk."""

    folder: Path
    """The run folder, with the metrics, samples and checkpoints."""
    model_path: Path
    """The model after the last step, for `from_pretrained`."""
    best_model_path: Path | None
    """The model with the best evaluation, `hf/best`, or None if none was evaluated."""
    metrics: list[Metrics] = field(repr=False)
    """The rows of metrics.jsonl: one for each step, after one for the first evaluation."""


def train(
    experiment: Experiment, *, accept_changes: bool = False, replay: bool = True
) -> TrainResult:
    """Trains the experiment's model, or resumes the run that its folder holds.

    It works in a script, a thread and a notebook. Ctrl-C saves the run before it raises
    KeyboardInterrupt, and the same call then goes on. A bad config, data set or model raises
    `InputError`, and a run that cannot go on raises `RunError`.

    `accept_changes` resumes although a setting that affects learning has changed.
    `replay=False` resumes from the last checkpoint, and gives up the steps after it.
    """
    with _entry_point(experiment):
        from xdapo.orchestrator.setup import open_run

        # Set-up happens on this thread, where Ctrl-C can cut it short.
        return run_blocking(_train(open_run(experiment, accept_changes, replay)))


async def train_async(
    experiment: Experiment, *, accept_changes: bool = False, replay: bool = True
) -> TrainResult:
    """Does what `train` does, on the caller's event loop. Cancelling it saves the run first.

    Async judgers, tools and callbacks run on that loop too, so they can share its connections.
    """
    with _entry_point(experiment), ExitStack() as opened:

        def set_up() -> "PreparedRun":
            from xdapo.orchestrator.setup import open_run

            run = open_run(experiment, accept_changes, replay)
            opened.callback(run.resources.close)  # in case the caller cancels meanwhile
            return run

        return await _train(await run_to_completion(in_own_thread(set_up)))


async def _train(run: "PreparedRun") -> TrainResult:
    from xdapo.orchestrator.exporter import add_missing_best
    from xdapo.orchestrator.loop import train_run

    if run.resume_point:
        await train_run(run)
    else:
        try:
            await run_to_completion(add_missing_best(run.spec, run.folder))
        finally:
            await run_to_completion(asyncio.to_thread(run.resources.close))
    folder = run.folder
    best = folder.export_path("best")
    return TrainResult(
        folder=folder.path,
        model_path=folder.export_path("final"),
        best_model_path=best if best.exists() else None,
        metrics=folder.rows,
    )


def evaluate(experiment: Experiment, *, samples: str | os.PathLike[str] | None = None) -> Metrics:
    """Scores the experiment's model, or its `checkpoint.start_from`, and trains nothing.

    It returns the metrics that `xdapo eval` prints, such as `eval/accuracy`. `samples` names a
    new file, which gets a JSON line for each response.
    """
    with _entry_point(experiment):
        if not experiment.evaluator:
            raise InputError("the config's evaluator is off: evaluator.samples=1 turns it on")
        file = None if samples is None else Path(samples)
        if file and (file.exists() or not file.parent.is_dir()):
            raise InputError(f"--samples needs a new file in a folder that exists, not {file}")
        from xdapo.orchestrator.evaluate_only import evaluate_model

        evaluation = evaluate_model(experiment, logs=RunFolder(experiment).path / "logs" / "eval")
        for name, figures in evaluation.by_title.items():
            show_evaluation(name, figures)
        if file:
            write_atomically(file, (json.dumps(row).encode() + b"\n" for row in evaluation.samples))
        return evaluation.metrics


def load_config(path: str | os.PathLike[str], *overrides: str) -> Experiment:
    """Runs a config file and returns its experiment, as the command line would train it.

    MODEL_PATH, DATA_PATH, EVAL_DATA_PATH and WORK_DIR apply first, and then the overrides:
    `load_config("configs/dapo_math_async.py", "steps=3", "trainer.lr=2e-6")`.
    """
    show_notices()
    if not all(isinstance(override, str) for override in overrides):
        raise InputError('each override is a string of its own: load_config(path, "steps=3", ...)')
    file = Path(path).expanduser()
    experiment = load_experiment(file, overrides)
    if experiment._size and not os.environ.get("SIZE"):
        # A resume keeps its size, as on a machine that now has no GPU.
        size = RunFolder(experiment).size_so_far()
        if size and not experiment._size.startswith(size):
            experiment = load_experiment(file, overrides, size, because="the run began with it")
    show_config(experiment)
    return experiment


@contextmanager
def _entry_point(experiment: Experiment) -> Iterator[None]:
    """Readies the process for a run and tidies up after it. Errors get advice in Python's terms."""
    if not isinstance(experiment, Experiment):
        raise InputError(
            f"expected a c.Experiment, not {experiment!r:.80}; xdapo.load_config reads a file"
        )
    prefer_huge_pages()
    show_notices()
    try:
        yield
    except BaseException as error:
        drop_locals(error)
        for name, equivalent in _IN_PYTHON.items():
            if isinstance(error, XdapoError) and name in str(error):
                error.add_note(f"From Python, use {equivalent} in place of {name}.")
        raise
    finally:
        release_gpu_memory()
