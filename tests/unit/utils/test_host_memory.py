from types import SimpleNamespace

import psutil
import pytest

from xdapo.utils import host_memory

V2 = {"memory.stat": "anon 300\nfile 900\nshmem 100\n"}
V1 = {"memory.stat": "rss 1\ntotal_rss 300\ntotal_cache 900\ntotal_shmem 100\n"}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/job/step", {"job": V2 | {"memory.max": "1000"}, "job/step": V2}, 600),
        ("0::/", {".": V2 | {"memory.max": "1000"}}, 600),
        ("0::/job", {"job": V2 | {"memory.max": "max"}}, 5000),
        ("4:memory:/unseen\n1:cpu:/", {"memory": V1 | {"memory.limit_in_bytes": "1000"}}, 600),
        ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": str(2**63)}}, 5000),
        (None, {}, 5000),
    ],
)
def test_the_tightest_limit_counts_and_cached_files_do_not(
    membership, groups, expected, tmp_path, monkeypatch
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    if membership:
        (tmp_path / "cgroup").write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / group / name).write_text(text)
    assert host_memory.available_host_memory() == expected
