"""Records on disk: a length and a CRC-32, four little-endian bytes each, and then msgpack."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack

from xdapo.errors import InputError

FORMAT_VERSION = 3  # of the run folder, its checkpoints and its journal

Record = dict[str, Any]

_PREFIX = struct.Struct("<II")
_TEXT = {"unicode_errors": "surrogatepass"}  # a judger may return any string


def _pack_large_integer(value: object) -> Any:
    """Returns an integer beyond 64 bits, which a tool call may hold, as an extension type."""
    if not isinstance(value, int):
        raise TypeError(f"a record cannot hold {value!r:.80}")
    return msgpack.ExtType(0, hex(value).encode())


def _unpack_large_integer(code: int, digits: bytes) -> int:
    return int(digits, 16)


def frame(record: Record) -> bytes:
    """Returns a record's bytes, as they are written to disk."""
    payload: bytes = msgpack.packb(record, default=_pack_large_integer, **_TEXT)
    return _PREFIX.pack(len(payload), zlib.crc32(payload)) + payload


def read_frames(path: Path) -> Iterator[tuple[Record, int]]:
    """Yields each record and the offset of its end, up to the first that is torn or damaged."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            while len(prefix := file.read(_PREFIX.size)) == _PREFIX.size:
                length, checksum = _PREFIX.unpack(prefix)
                if not 0 < length <= size - file.tell():
                    return
                if zlib.crc32(payload := file.read(length)) != checksum:
                    return
                yield msgpack.unpackb(payload, ext_hook=_unpack_large_integer, **_TEXT), file.tell()
    except FileNotFoundError:
        return
    except OSError as error:  # no proof of damage, so no reason to fall back
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def check_format(version: int, path: Path) -> None:
    """Refuses a file that a later release wrote."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade xdapo"
        )
