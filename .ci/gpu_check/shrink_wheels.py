"""Replaces each wheel in a folder by a smaller `.tar.xz` of what the check imports: `FOLDER`."""

import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

# Notebook widgets, pictures for rendering, and lists of components.
UNUSED = ("egglog/visualizer*", "egglog/exp/*", "gymnasium/envs/*/img/*", "*.dist-info/sboms/*")


def shrink(wheel: Path) -> None:
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(wheel) as archive:
        folder = Path(name)
        used = [x for x in archive.namelist() if not any(fnmatch(x, y) for y in UNUSED)]
        archive.extractall(folder, used)
        for library in folder.rglob("*.so"):  # Nine tenths of egglog's is debugging information.
            subprocess.run([os.environ.get("STRIP", "strip"), library], check=True)
        with tarfile.open(wheel.with_suffix(".tar.xz"), "w:xz") as packed:
            for path in sorted(folder.iterdir()):
                packed.add(path, path.name)
    wheel.unlink()


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*.whl")):
        shrink(path)
