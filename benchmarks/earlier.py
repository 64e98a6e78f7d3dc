"""Lumora's source at an earlier commit, for a process that has it first on its path."""

import io
import subprocess
import tarfile
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]


def source_at(commit: str, folder: Path) -> Path:
    command = ["git", "-C", str(REPOSITORY), "archive", commit, "src", "pyproject.toml"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as files:
        files.extractall(folder, filter="data")
    # Devices are found through entry points, which must name that commit's modules.
    project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata := folder / "src" / "lumora-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lumora\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    return folder / "src"
