"""Asks the operating system about the processor: its name, its caches and its usable cores."""

import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil

from lumora.runtime.memory import read_system_file


@cache
def _sysctl(name: str) -> str:
    """A value from macOS, and nothing elsewhere. Its `perflevel0` means the performance cores."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", name]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def processor_name() -> str:
    found = re.search(r"model name\s*:\s*(.+)", read_system_file("/proc/cpuinfo"))
    return found[1] if found else _sysctl("machdep.cpu.brand_string") or platform.machine()


def usable_cores(root: Path = Path("/sys")) -> int:
    """Physical cores within the affinity mask and the container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return int(_sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1)
    topology = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cpus = os.sched_getaffinity(0)
    cores = {read_system_file(root / topology.format(cpu)) or str(cpu) for cpu in cpus}
    return max(min([len(cores), *_quotas(root / "fs/cgroup")]), 1)


def _quotas(groups: Path) -> list[int]:
    """The CPU limits, in cores, of this process's cgroup and its parents (version 2 or 1)."""
    own = re.search(r"^0::/(.*)", read_system_file("/proc/self/cgroup"), re.MULTILINE)
    group = Path(own[1] if own else "")
    limits = [read_system_file(groups / folder / "cpu.max") for folder in (group, *group.parents)]
    version_1 = (groups / "cpu" / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    limits.append("".join(map(read_system_file, version_1)))
    pairs = (limit.split() for limit in limits)
    return [int(p[0]) // int(p[1]) for p in pairs if len(p) == 2 and p[0].isdigit()]


def cache_bytes(level: int, default: int) -> int:
    """The size of a core's data cache of level 1 or 2."""
    if level == 1 and (size := _sysctl("hw.perflevel0.l1dcachesize")):
        return int(size)
    index = 0 if level == 1 else level  # Index 1 is the instruction cache.
    text = read_system_file(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size")
    return int(text.strip()[:-1]) << 10 if re.fullmatch(r"\d+K\s*", text) else default
