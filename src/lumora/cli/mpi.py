"""Runs a command on several MPI ranks, which `launch` or the user's `mpiexec` or `srun` starts."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lumora.cli import output
from lumora.errors import LumoraError

FOLDER_VARIABLE = "LUMORA_RANKS_FOLDER"
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", FOLDER_VARIABLE)


def is_rank() -> bool:
    """Whether an MPI launcher started this process."""
    return any(name in os.environ for name in _RANK_VARIABLES)


def launch(count: int, arguments: Sequence[str], stdin_text: str) -> None:
    """Run the command line on `count` ranks, and pass on their output.

    Arguments and results go through files, because `mpiexec` would interpret the arguments and
    add its own text to the results.
    """
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    mpiexec = shutil.which("mpiexec", path=search_path)
    if mpiexec is None or not find_spec("mpi4py"):
        raise LumoraError("several ranks need mpiexec and mpi4py: pip install mpi4py mpich")
    with tempfile.TemporaryDirectory(prefix="lumora-") as name, ThreadPoolExecutor(1) as pool:
        folder = Path(name)
        (folder / "arguments").write_text(json.dumps(list(arguments)))
        (folder / "input").write_text(stdin_text + "\n", "utf-8")
        os.mkfifo(folder / "output")
        fifo = os.open(folder / "output", os.O_RDONLY | os.O_NONBLOCK)
        # A reader sees the end of a FIFO that has no writer, so one stays open until the job ends.
        with open(fifo, "rb", buffering=0) as reader, (folder / "output").open("wb") as writer:
            os.set_blocking(fifo, True)
            job = subprocess.Popen(
                [mpiexec, "-n", str(count), sys.executable, "-P", "-m", "lumora.cli.mpi_rank"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
                env=os.environ | {FOLDER_VARIABLE: name, "HYDRA_LAUNCHER": "fork"},
            )
            first_error = pool.submit(_forward_stderr, job.stderr or ())
            first_error.add_done_callback(lambda _: writer.close())
            try:
                while chunk := reader.read(1 << 16):
                    sys.stdout.buffer.write(chunk)
                    sys.stdout.buffer.flush()
            except BaseException:
                job.terminate()
                raise
            finally:
                job.wait()
    if job.returncode:
        problem = f"a rank ended unexpectedly, with status {job.returncode}: is memory short?"
        raise LumoraError(first_error.result() or problem)


def join_mesh(tensor: int, pipeline: int, device: str) -> Any:
    """Return this rank's `Mesh`. From here on, only rank 0 prints results."""
    from lumora.distributed import Mesh

    mesh = Mesh(1, tensor, pipeline, device=device)
    output.is_muted = mesh.rank > 0
    return mesh


def _forward_stderr(lines: Iterable[str]) -> str:
    """Print each distinct line once, up to the first error. Return that error's message."""
    seen, first_error = set[str](), ""
    for line in lines:
        if line.startswith(output.ERROR_PREFIX):
            first_error = first_error or line.removeprefix(output.ERROR_PREFIX)
        elif line not in seen and not first_error:
            seen.add(line)
            output.note(line.rstrip("\n"))
    return first_error
