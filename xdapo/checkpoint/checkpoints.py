"""Checkpoint folders: writing one, proving one whole, and which to keep."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from xdapo import config as c
from xdapo.checkpoint.frames import FORMAT_VERSION, Record, check_format, frame, read_frames
from xdapo.errors import InputError
from xdapo.utils.disk import file_damage, write_atomically

_STATE = "state.msgpack"


class DamageError(InputError):
    """A checkpoint is not as it was written."""

    @classmethod
    def of(cls, path: Path, damage: str) -> Self:
        return cls(f"the checkpoint {path} is damaged: {damage}")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been opened: its folder, its header and its buffer's groups."""

    path: Path
    header: Record
    groups: list[Record]

    @property
    def step(self) -> int:
        return int(self.header["step"])


def write_state(folder: Path, header: Record, groups: list[Record]) -> None:
    """Writes the part of a checkpoint that is not tensors."""
    first = {"format_version": FORMAT_VERSION, "groups": len(groups), **header}
    write_atomically(folder / _STATE, map(frame, [first, *groups]))


def is_checkpoint(path: Path) -> bool:
    """Returns whether a folder is a checkpoint, whole or not."""
    return (path / _STATE).exists() or any(path.glob("weights-*"))


def read_state(path: Path) -> tuple[Record, list[Record]]:
    """Returns a checkpoint's header and groups, as far as they are whole."""
    records = (record for record, _ in read_frames(path / _STATE))
    header, groups = next(records, {}), list(records)
    check_format(header.get("format_version", 0), path)
    return header, groups


def open_checkpoint(path: Path, checks_files: bool = True) -> Checkpoint:
    """Reads a checkpoint's state and checks every file's checksum, or raises DamageError.

    Without `checks_files` it sees only that the files are there.
    """
    header, groups = read_state(path)
    damage: str | None
    if header.get("groups") != len(groups):
        damage = f"{_STATE} is missing or not whole"
    elif checks_files:
        damage = file_damage(path, header["files"])
    else:
        damage = next((f"{n} is missing" for n in header["files"] if not (path / n).exists()), None)
    if damage:
        raise DamageError.of(path, damage)
    return Checkpoint(path.absolute(), header, groups)


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def checkpoint_steps(run: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in run.glob("checkpoints/step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def best_step(steps: Iterable[int], scores: Mapping[int, float]) -> int | None:
    """Returns the one of `steps` with the highest score; among equals, the earliest."""
    return max(sorted(scores.keys() & set(steps)), key=scores.__getitem__, default=None)


def steps_to_keep(steps: list[int], config: c.Checkpoint, scores: Mapping[int, float]) -> set[int]:
    """Returns which checkpoints `keep_last`, `keep_every` and `keep_best` spare."""
    kept = set(steps[-config.keep_last :])
    if config.keep_every:
        kept.update(step for step in steps if step % config.keep_every == 0)
    if config.keep_best and (best := best_step(steps, scores)) is not None:
        kept.add(best)
    return kept
