"""Finds how much host memory is free to this process, within a container or a Slurm job too."""

from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By cgroup controller, of which version 2 names none: the limit's file, and the counters in
# memory.stat of what the kernel cannot reclaim.
_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def available_host_memory() -> int:
    """Returns the bytes that can be taken before the machine or any cgroup runs out."""
    free = [psutil.virtual_memory().available]
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller in _FILES:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError, KeyError):  # it has no limit
                    free.append(_room_in(_CGROUPS / controller / group, *_FILES[controller]))
    return int(min(free))


def _room_in(group: Path, limit_file: str, counters: tuple[str, ...]) -> int:
    used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int((group / limit_file).read_text()) - sum(int(used[name]) for name in counters)
