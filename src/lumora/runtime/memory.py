"""How much memory a device has in all. It is the same from run to run, unlike what is free."""

import re
from pathlib import Path

import psutil

from lumora.compiler.backend import open_backend
from lumora.runtime.options import Options


def device_memory(device: str = "cpu") -> int | None:
    """A device's total memory in bytes, within a container's limit. None if it is unknown."""
    if device == "reference" or (name := Options(device).device) == "cpu":
        return host_memory()
    return getattr(open_backend(name, None), "memory_bytes", None)


def host_memory(root: Path = Path("/")) -> int:
    """The least of the machine's memory and the limits of its cgroups (version 2 or 1)."""
    memberships, groups = read_system_file(root / "proc/self/cgroup"), root / "sys/fs/cgroup"
    limits = [psutil.virtual_memory().total]
    for controller, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        own = re.search(rf"^\d+:{controller}:/(.*)", memberships, re.MULTILINE)
        group = Path(own[1] if own else "")
        files = (groups / controller / x / file for x in (group, *group.parents))
        texts = (read_system_file(path).strip() for path in files)
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def read_system_file(path: str | Path) -> str:
    """The text of a file under `/proc` or `/sys`. It is empty if this system has no such file."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
