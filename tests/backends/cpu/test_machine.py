import os

import pytest

from lumora.backends.cpu.machine import usable_cores


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000\n"}, 6),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 6),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_threads_follow_cores_affinity_and_quota(monkeypatch, tmp_path, files, expected):
    # Eight cores of two threads each. The mask has both threads of four, and one of two more.
    for cpu in range(16):
        siblings = tmp_path / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        write(siblings, f"{cpu % 8},{cpu % 8 + 8}\n")
    allowed = {0, 1, 2, 3, 4, 5, 8, 9, 10, 11}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    for name, text in files.items():
        write(tmp_path / "fs/cgroup" / name, text)
    assert usable_cores(tmp_path) == expected
