"""What a run's first launch settles for all later ones. config.json keeps it as `origin`."""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from xdapo.checkpoint.checkpoints import checkpoint_path, checkpoint_steps, read_state
from xdapo.checkpoint.codec import decode_group
from xdapo.checkpoint.folder import RunFolder
from xdapo.checkpoint.frames import Record, read_frames
from xdapo.checkpoint.journal import Journal
from xdapo.config import Experiment
from xdapo.types import Problem

READING = 2  # counts the corrections that change what a data file gives; docs/resume.md lists them


@dataclass(frozen=True)
class Origin:
    """How a run began. A resume makes its prompts from this, so that they never change."""

    time: datetime | None  # local, for a chat template's `strftime_now`; None if it was not stored
    model_path: str | None  # the weights of step 0; None until the run has a step
    uses_adapter_tokenizer: bool  # earlier releases took the base model's
    run: Path | None = None  # the folder that this was read from
    reading: int = READING  # how its data is read
    commits: dict[str, str] = field(default_factory=dict)  # of hub models, by name@revision

    @property
    def has_legacy_reading(self) -> bool:
        return self.reading < READING

    def as_record(self) -> Record:
        return {
            "time": self.time.isoformat() if self.time else None,
            "model_path": self.model_path,
            "uses_adapter_tokenizer": self.uses_adapter_tokenizer,
            "reading": self.reading,
            "commits": self.commits,
        }


def find_origin(experiment: Experiment) -> Origin:
    """Returns the origin of the experiment's run, else of the run that it forks, else a new one."""
    origin = read_origin(RunFolder(experiment).path)
    if not origin and (checkpoint := experiment.checkpoint.start_from):
        origin = read_origin(Path(checkpoint).expanduser().absolute().parent.parent)
        origin = origin and replace(origin, reading=READING)  # a fork is a new run
    origin = origin or Origin(datetime.now(), None, uses_adapter_tokenizer=True)
    if origin.model_path is None:
        return replace(origin, model_path=experiment.model.path)
    paths = (origin.model_path, experiment.model.path or "")
    if len({Path(path).expanduser().resolve() for path in paths}) > 1:  # it is another model
        return replace(origin, uses_adapter_tokenizer=True)
    return origin


def read_origin(run: Path) -> Origin | None:
    """Returns the origin of the run in a folder, or None if it holds no run to go on with."""
    try:
        stored = json.loads((run / "config.json").read_bytes())
        model_path = stored["experiment"]["model"]["path"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    has_steps = checkpoint_steps(run) or max(Journal(run / "journal").steps(), default=0) > 1
    if not (origin := stored.get("origin")):
        return Origin(None, model_path, False, run, reading=1) if has_steps else None
    return Origin(
        time=datetime.fromisoformat(origin["time"]) if origin["time"] else None,
        model_path=origin["model_path"] if has_steps else None,
        uses_adapter_tokenizer=origin["uses_adapter_tokenizer"],
        run=run,
        reading=origin.get("reading", 1) if has_steps else READING,
        commits=origin.get("commits", {}) if has_steps else {},
    )


def stored_problem(run: Path) -> Problem | None:
    """Returns a problem from a run's journal or checkpoints, with the prompt that it was given."""
    journal = Journal(run / "journal")
    for step in reversed(journal.steps()):
        for record, _ in read_frames(journal.path(step)):
            if record["kind"] == "group":
                return decode_group(record, {}).problem
    for step in reversed(checkpoint_steps(run)):
        if groups := read_state(checkpoint_path(run, step))[1]:
            return decode_group(groups[0], {}).problem
    return None
