"""File writes that a crash or a full disk leaves whole or absent, never half done."""

import asyncio
import os
import shutil
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from xdapo.errors import InputError, RunError

_BLOCK_BYTES = 1 << 24
_READERS = 16


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turns a failure to write inside the block into a RunError that names `path`."""
    try:
        yield
    except Exception as error:
        # Libraries written in Rust report the system's errors in types of their own.
        if not isinstance(error, OSError) and "(os error" not in str(error):
            raise
        raise RunError(
            f"cannot write {path}: {getattr(error, 'strerror', None) or error}. Once that is "
            "mended, the same command goes on from what was saved"
        ) from None


def fsync(*paths: Path) -> None:
    """Flushes files, or a folder's list of names, to the disk, so that they survive a power cut."""
    for path in paths:
        with explain_write_errors(path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError:
                if not path.is_dir():  # some network file systems cannot sync a folder
                    raise
            finally:
                os.close(descriptor)


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Writes a file atomically: to a scratch file first, which is synced and renamed."""
    scratch = _scratch(path)
    with explain_write_errors(path):
        try:
            with scratch.open("wb") as file:
                file.writelines(chunks)
            fsync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    fsync(path.parent)


@asynccontextmanager
async def atomic_folder(target: Path) -> AsyncIterator[Path]:
    """Yields a scratch folder to fill, and then renames it atomically to `target`.

    If the folder is left empty, or the block raises, `target` stays as it was.
    """
    scratch = _scratch(target)
    try:
        with explain_write_errors(target):
            scratch.mkdir(parents=True)
        yield scratch
        await asyncio.to_thread(_publish, scratch, target)
    finally:
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)


def _publish(scratch: Path, target: Path) -> None:
    if files := list(scratch.iterdir()):
        fsync(*files, scratch)
        with explain_write_errors(target):
            remove(target)
            scratch.rename(target)
        fsync(target.parent)


def remove(folder: Path) -> None:
    """Deletes a folder. It is renamed first, so that half of it never stands under its name."""
    if folder.exists():
        shutil.rmtree(folder.rename(_scratch(folder)), ignore_errors=True)


def remove_scratch(folder: Path) -> None:
    """Deletes the unfinished writes that a killed process left in a folder."""
    for path in folder.glob(".*.partial"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _scratch(path: Path) -> Path:
    """Returns a hidden path beside `path`, to write to before a rename.

    It is unique, since a killed run's ranks may write for a moment longer, and absolute, since
    ranks may have another working directory.
    """
    return path.absolute().with_name(f".{path.name}.{os.urandom(4).hex()}.partial")


def file_damage(folder: Path, checksums: dict[str, int]) -> str | None:
    """Says which of a folder's files is missing or has another checksum, if any is or has."""

    def check(name: str) -> str | None:
        try:
            is_same = file_checksum(folder / name) == checksums[name]
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            raise InputError(f"cannot read {folder / name}: {error.strerror}") from None
        return None if is_same else f"{name} has changed"

    with ThreadPoolExecutor(_READERS) as readers:
        return next(filter(None, readers.map(check, checksums)), None)


def file_checksum(path: Path) -> int:
    """Returns the CRC-32 of a file."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
