"""Finds the day on which a run began, if the release that wrote it did not store that.

A chat template that calls `strftime_now` has put that day into every prompt.
"""

import logging
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from xdapo.checkpoint.origin import stored_problem
from xdapo.config import Experiment
from xdapo.data.chat_template import read_chat_template, reads_clock
from xdapo.envs.agent_setup import build_renderer
from xdapo.model.source import ModelSource

_DAYS_SEARCHED = 1100  # on each side of the folder's own date, which a copy may have changed

log = logging.getLogger(__name__)


def find_first_day(run: Path, experiment: Experiment, model: ModelSource) -> datetime:
    """Returns the day that gives a stored prompt again, or else that of the run's oldest file."""
    files = [run / "config.json", *run.glob("samples/*.jsonl")]
    oldest = datetime.fromtimestamp(min(path.stat().st_mtime for path in files))
    if not reads_clock(read_chat_template(experiment.data, model.tokenizer)):
        return oldest
    if problem := stored_problem(run):
        for offset in sorted(range(-_DAYS_SEARCHED, _DAYS_SEARCHED), key=abs):
            day = oldest + timedelta(days=offset)
            renderer = build_renderer(experiment, model.tokenizer, day, is_legacy=True)
            [prompt] = renderer.encode([problem])
            if np.array_equal(prompt, problem.prompt):
                return day
    log.warning(
        "the chat template reads the date, and no stored prompt shows the run's first day: "
        "taking %s, from its oldest file",
        oldest.date(),
    )
    return oldest
