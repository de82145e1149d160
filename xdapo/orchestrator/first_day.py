"""Finds the day on which a run began, if the release that wrote it did not store that.

A chat template that calls `strftime_now` has put that day into every prompt.
"""

import logging
from datetime import datetime, timedelta
from pathlib import Path

from xdapo.checkpoint.origin import stored_prompts
from xdapo.config import Data
from xdapo.data.prompts import Renderer
from xdapo.model.source import ModelSource

_DAYS_SEARCHED = 3650  # on each side of the folder's own date

log = logging.getLogger(__name__)


def find_first_day(run: Path, data: Data, model: ModelSource) -> datetime:
    """Returns the day that the run's stored prompts show, or else that of its oldest file."""
    files = [run / "config.json", *run.glob("samples/*.jsonl")]
    oldest = datetime.fromtimestamp(min(path.stat().st_mtime for path in files))
    formats = Renderer(data, model.tokenizer).time_formats()
    if not formats:
        return oldest
    prompts = [model.decode(prompt) for prompt in stored_prompts(run)]
    offsets = sorted(range(-_DAYS_SEARCHED, _DAYS_SEARCHED), key=abs) if prompts else []
    days = (oldest + timedelta(days=offset) for offset in offsets)
    shown = [day for day in days if all(day.strftime(f) in p for f in formats for p in prompts)]
    # The longest, since "1 May" is also part of "21 May".
    day = max(shown, key=lambda day: sum(len(day.strftime(f)) for f in formats), default=oldest)
    evidence = "its prompts show" if shown else "is the date of its oldest file"
    log.info("the chat template reads the date: the run gets %s, which %s", day.date(), evidence)
    return day
