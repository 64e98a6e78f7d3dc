"""Running a function of `support.mesh_programs` on several MPI ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lumora

MPIEXEC = Path(sys.executable).with_name("mpiexec")
# A shell with no network but its own loopback. Every process that it starts ends with it.
ALONE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(
        [str(Path(__file__).parents[1]), str(Path(lumora.__file__).parents[1])]
    ),
    "OPENBLAS_NUM_THREADS": "1",
}


def launch(count, name, *arguments, around=(), launcher=(), environment=None):
    command = [MPIEXEC, *launcher, "-n", str(count), sys.executable, "-m", "support.mesh_programs"]
    return subprocess.run(
        [*around, *command, name, json.dumps(arguments, default=str)],
        env=os.environ | ENVIRONMENT | (environment or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )


def on_ranks(count, name, *arguments, **options):
    """What each rank gave."""
    done = launch(count, name, *arguments, **options)
    assert done.returncode == 0, done.stderr[-4000:] + done.stdout[-1000:]
    return json.loads(done.stdout)
