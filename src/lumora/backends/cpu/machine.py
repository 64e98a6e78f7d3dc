"""What the system says about the processor, and how much of it this process may use."""

import os
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import psutil


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""  # Not every system has these files.


@cache
def _apple(name: str) -> str:
    """What macOS says, where Linux has files. Level 0 is that of the fast cores."""
    if sys.platform != "darwin":
        return ""
    return subprocess.run(
        ["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True
    ).stdout.strip()


def processor_name() -> str:
    found = re.search(r"model name\s*:\s*(.+)", _read("/proc/cpuinfo"))
    return found[1] if found else _apple("machdep.cpu.brand_string") or platform.machine()


def usable_cores(root: Path = Path("/sys")) -> int:
    """Physical cores within the affinity mask and the container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return int(_apple("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1)
    cores = {
        _read(root / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return max(min([len(cores), *_quotas(root / "fs/cgroup")]), 1)


def _quotas(groups: Path) -> list[int]:
    own = re.search(r"^0::/(.*)", _read("/proc/self/cgroup"), re.MULTILINE)
    group = Path(own[1] if own else "")
    limits = [_read(groups / folder / "cpu.max") for folder in (group, *group.parents)]
    limits.append(_read(groups / "cpu/cpu.cfs_quota_us") + _read(groups / "cpu/cpu.cfs_period_us"))
    pairs = (limit.split() for limit in limits)
    return [int(p[0]) // int(p[1]) for p in pairs if len(p) == 2 and p[0].isdigit()]


def cache_bytes(level: int, default: int) -> int:
    """The size of a core's data cache of level 1 or 2."""
    if level == 1 and (size := _apple("hw.perflevel0.l1dcachesize")):
        return int(size)
    text = _read(f"/sys/devices/system/cpu/cpu0/cache/index{0 if level == 1 else level}/size")
    return int(text.strip()[:-1]) << 10 if re.fullmatch(r"\d+K\s*", text) else default
