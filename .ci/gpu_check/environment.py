"""Makes the checkout and the carried wheels importable, without installing anything."""

import lzma
import os
import sys
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def worker_environment(wheels: Path, scratch: Path) -> dict[str, str]:
    """The environment variables for a worker. All that it leaves behind goes to `scratch`."""
    packages = scratch / "packages"
    describe_checkout(packages)
    unpack_missing(wheels, packages)
    paths = [ROOT / "src", packages, os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "TMPDIR": str(scratch),
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's own plug-ins could change results.
    }


def unpack_missing(wheels: Path, packages: Path) -> None:
    """The machine's own packages are kept, since its PyTorch and Transformers rely on them."""
    for wheel in sorted(wheels.glob("*.tar.xz")):
        name = wheel.name.partition("-")[0]
        if not any(metadata.distributions(name=name)):
            try:
                with tarfile.open(wheel) as archive:
                    archive.extractall(packages, filter="data")
            except (tarfile.TarError, lzma.LZMAError, EOFError):
                sys.exit(f"{wheel} is damaged: run `make gpu-wheels` and copy it again")


def describe_checkout(packages: Path) -> None:
    """Write Lumora's package metadata, which is how `torch.compile` finds its back end."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    folder = packages / f"lumora-{project['version']}.dist-info"
    folder.mkdir(parents=True)
    fields = ["Metadata-Version: 2.1", "Name: lumora", f"Version: {project['version']}"]
    (folder / "METADATA").write_text("\n".join(fields) + "\n", "utf-8")
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines) + "\n", "utf-8")
