"""The journal: a file for each step, appended to as things happen. docs/resume.md has its records.

It holds facts, never decisions to make again, so a change in the scheduling rules cannot change
what an old journal means.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from xdapo.checkpoint.codec import apply_progress, decode_group, encode_group, encode_progress
from xdapo.checkpoint.frames import FORMAT_VERSION, Record, check_format, frame, read_frames
from xdapo.errors import RunError
from xdapo.orchestrator.buffer.replay import ReplayBuffer
from xdapo.types import Group, Problem, Rollout
from xdapo.utils.disk import writing

Progress = tuple[int, int, bool, bool]  # tokens, routes, and whether it is finished and judged


@dataclass(frozen=True)
class Segment:
    """One step's file, as far as it is whole."""

    step: int
    path: Path
    header: Record
    size: int
    is_finished: bool
    drawn: int  # one more than the highest draw that it admits


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None
        self._failure: RunError | None = None
        self._noted: WeakKeyDictionary[Rollout, Progress] = WeakKeyDictionary()

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}.msgpack"

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.msgpack"))
        return sorted(int(name) for name in names if name.isdecimal())

    def segments_after(self, step: int) -> list[Segment]:
        """The unbroken run of finished steps from there, and then perhaps an unfinished one."""
        segments: list[Segment] = []
        while not segments or segments[-1].is_finished:
            frames = read_frames(path := self.path(step := step + 1))
            if not (first := next(frames, None)):
                break
            (header, size), kind, drawn = first, "header", 0
            check_format(header["format_version"], path)
            for record, end in frames:
                kind, size, drawn = record["kind"], end, max(drawn, record.get("number", -1) + 1)
            segments.append(Segment(step, path, header, size, kind == "step", drawn))
        return segments

    def begin(self, step: int, header: Record) -> None:
        self._open(step, size=0)
        self.append({"kind": "header", "format_version": FORMAT_VERSION, "step": step, **header})

    def go_on(self, segment: Segment) -> None:
        self._open(segment.step, segment.size)

    def _open(self, step: int, size: int) -> None:
        self.close()
        self._path = self.path(step)
        with writing(self._path):
            self.folder.mkdir(exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.ftruncate(self._descriptor, size)

    def append(self, record: Record) -> None:
        """Unbuffered, so it outlives the process. Nothing is ever added behind a torn record."""
        if self._failure or self._descriptor is None:
            raise self._failure or RunError(f"{self._path} is not open")
        rest = memoryview(frame(record))
        try:
            with writing(self._path):
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
        except RunError as error:
            self._failure = error
            raise

    def admit(self, group: Group) -> None:
        self.append({"kind": "group", **encode_group(group)})

    def note(self, group: Group, rollout: Rollout) -> None:
        """Appends what is new about the rollout, if anything is."""
        noted = self._noted.get(rollout, (0, 0, False, False))
        if (now := _progress(rollout)) != noted:
            place = {"group": group.number, "sibling": group.rollouts.index(rollout)}
            self.append({"kind": "rollout", **place, **encode_progress(rollout, *noted[:2])})
            self._noted[rollout] = now

    def already_holds(self, groups: Iterable[Group]) -> None:
        self._noted.update((r, _progress(r)) for group in groups for r in group.rollouts)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _progress(rollout: Rollout) -> Progress:
    return len(rollout.ids), rollout.routed, rollout.finish is not None, rollout.is_judged


def follow(
    segment: Segment, buffer: ReplayBuffer, problems: Mapping[str, Problem]
) -> tuple[dict[int, Group], Record]:
    """Adds the page's groups and tokens to the buffer. Returns all groups, and the last record."""
    groups = {group.number: group for group in buffer.pending()}
    for record, _ in read_frames(segment.path):
        if record["kind"] == "group":
            group = groups[record["number"]] = decode_group(record, problems)
            buffer.reopen(group)
        elif record["kind"] == "rollout":
            rollout = groups[record["group"]].rollouts[record["sibling"]]
            buffer.ledger.generated += apply_progress(rollout, record)
    return groups, record
