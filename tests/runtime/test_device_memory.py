"""A device's total memory."""

import psutil
import pytest

import lumora as lm
from lumora.runtime.memory import host_memory


@pytest.mark.parametrize(
    ("listed", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("0::/", {"memory.max": "7000\n"}, 7000),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": "6000"}, 6000),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        ("", {}, None),
    ],
)
def test_a_container_limits_the_memory(tmp_path, listed, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listed}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == (expected or psutil.virtual_memory().total)


def test_the_interpreter_has_the_memory_of_the_cpu():
    assert lm.device_memory("reference") == lm.device_memory("cpu") == host_memory()
