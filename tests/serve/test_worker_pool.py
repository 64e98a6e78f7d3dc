from functools import partial

from lumora.runtime import memory
from lumora.serve.worker_pool import default_budget


def test_the_default_budget_keeps_within_a_nested_cgroups_limit(tmp_path, monkeypatch):
    """systemd's `MemoryMax` and Slurm set the limit on the process's group, and not on the root."""
    files = {"proc/self/cgroup": "0::/lumora\n", "sys/fs/cgroup/lumora/memory.max": "4000000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "host_memory", partial(memory.host_memory, tmp_path))
    assert default_budget() == 3_000_000
