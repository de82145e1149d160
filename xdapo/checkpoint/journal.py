"""The journal: a file for each step, appended to as things happen. docs/resume.md has its records.

It holds facts, never decisions to make again, so a change in the scheduling rules cannot change
what an old journal means.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from xdapo.checkpoint.codec import NOTHING_RECORDED, Progress, encode_group, encode_progress
from xdapo.checkpoint.frames import FORMAT_VERSION, Record, check_format, frame, read_frames
from xdapo.errors import RunError
from xdapo.types import Group, Rollout
from xdapo.utils.disk import explain_write_errors


@dataclass(frozen=True)
class Segment:
    """One step's file of the journal, up to its last whole record."""

    step: int
    path: Path
    header: Record
    size: int
    is_finished: bool
    drawn: int  # one more than the highest draw that it admits


class Journal:
    """Appends records to the current step's segment, and lists the segments on disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None
        self._failure: RunError | None = None
        self._recorded: WeakKeyDictionary[Rollout, Progress] = WeakKeyDictionary()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}.msgpack"

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.msgpack"))
        return sorted(int(name) for name in names if name.isdecimal())

    def segments_after(self, step: int) -> list[Segment]:
        """Returns the unbroken run of finished steps after `step`, and one unfinished at most."""
        segments: list[Segment] = []
        while not segments or segments[-1].is_finished:
            step += 1
            path = self.path(step)
            frames = read_frames(path)
            if not (first := next(frames, None)):
                break
            (header, size), kind, drawn = first, "header", 0
            check_format(header["format_version"], path)
            for record, end in frames:
                kind, size, drawn = record["kind"], end, max(drawn, record.get("number", -1) + 1)
            segments.append(Segment(step, path, header, size, kind == "step", drawn))
        return segments

    def begin(self, step: int, header: Record) -> None:
        """Starts a step's segment, in place of any that is there."""
        self._open(step, size=0)
        self.append({"kind": "header", "format_version": FORMAT_VERSION, "step": step, **header})

    def reopen(self, segment: Segment) -> None:
        """Goes on with an unfinished segment, after cutting off a torn record."""
        self._open(segment.step, segment.size)

    def _open(self, step: int, size: int) -> None:
        self.close()
        self._path = self.path(step)
        with explain_write_errors(self._path):
            self.folder.mkdir(exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.ftruncate(self._descriptor, size)

    def append(self, *records: Record) -> None:
        """Writes records at once and unbuffered, to outlive a kill. None follows a torn one."""
        if self._failure or self._descriptor is None:
            raise self._failure or RunError(f"{self._path} is not open")
        rest = memoryview(b"".join(map(frame, records)))
        try:
            with explain_write_errors(self._path):
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
        except RunError as error:
            self._failure = error
            raise

    def record_group(self, group: Group) -> None:
        self.append({"kind": "group", **encode_group(group)})

    def record_progress(self, group: Group, *rollouts: Rollout) -> None:
        """Appends what is new about these rollouts, if anything is."""
        records = []
        for rollout in rollouts:
            recorded = self._recorded.get(rollout, NOTHING_RECORDED)
            if (now := Progress.of(rollout)) != recorded:
                place = {"group": group.number, "sibling": group.rollouts.index(rollout)}
                records.append({"kind": "rollout", **place, **encode_progress(rollout, recorded)})
                self._recorded[rollout] = now
        if records:
            self.append(*records)

    def mark_recorded(self, groups: Iterable[Group]) -> None:
        """Notes that what these recovered groups hold so far needs no record."""
        self._recorded.update((r, Progress.of(r)) for group in groups for r in group.rollouts)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
