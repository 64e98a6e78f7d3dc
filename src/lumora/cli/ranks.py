"""A command on several MPI ranks: started here, or by `mpiexec` or `srun` around `lumora`."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from lumora.cli import output
from lumora.errors import LumoraError

_LAUNCHED = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
_JOB = "LUMORA_RANKS_FOLDER"
_RANK = "import sys; from lumora.cli import ranks; sys.exit(ranks.run())"


def is_one() -> bool:
    return any(name in os.environ for name in (*_LAUNCHED, _JOB))


def start(count: int, arguments: Sequence[str], given: str) -> None:
    """Arguments and results pass through files: a launcher reads the one, and adds to the other."""
    from lumora.distributed.world import require_mpi

    require_mpi()
    places = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (launcher := shutil.which("mpiexec", path=places)) is None:
        raise LumoraError("there is no mpiexec on the path: pip install 'lumora[mpi]'")
    with tempfile.TemporaryDirectory(prefix="lumora-") as name, ThreadPoolExecutor(1) as pool:
        folder = Path(name)
        (folder / "arguments").write_text(json.dumps(list(arguments)))
        (folder / "input").write_text(given + "\n", "utf-8")
        os.mkfifo(folder / "output")
        results = os.open(folder / "output", os.O_RDONLY | os.O_NONBLOCK)
        # It is held open for writing until the job has ended, even if no rank ever opens it.
        with open(results, "rb", buffering=0) as reader, (folder / "output").open("wb") as holder:
            os.set_blocking(results, True)
            job = subprocess.Popen(
                [launcher, "-n", str(count), sys.executable, "-P", "-c", _RANK],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                errors="replace",
                env=os.environ | {_JOB: name, "HYDRA_LAUNCHER": "fork"},
            )
            notes = pool.submit(_pass_on_once, job.stderr or ())
            notes.add_done_callback(lambda _: holder.close())
            try:
                while piece := reader.read(1 << 16):
                    sys.stdout.buffer.write(piece)
                    sys.stdout.buffer.flush()
            except BaseException:
                job.terminate()
                raise
            finally:
                job.wait()
    if job.returncode:
        problem = f"a rank ended unexpectedly, with status {job.returncode}: is memory short?"
        raise LumoraError(notes.result() or problem)


def run() -> int:
    """What each rank that `start` launches does."""
    from lumora.cli.app import main

    folder = Path(os.environ[_JOB])
    with (folder / "input").open() as sys.stdin, (folder / "output").open("w") as sys.stdout:
        return main(json.loads((folder / "arguments").read_text()))


def join(
    tensor: int, pipeline: int, device: str, read: Callable[[], str]
) -> tuple[Any, Callable[[], str]]:
    """The mesh, and what reads standard input for all. From here on, only rank 0 is heard."""
    from lumora.distributed import Mesh

    mesh = Mesh(1, tensor, pipeline, device=device)
    output.is_muted = mesh.rank > 0
    return mesh, lambda: mesh.agree(read() if mesh.rank == 0 else "")


def _pass_on_once(lines: Iterable[str]) -> str:
    """It keeps back the first complaint, which every rank may have made, and gives that."""
    seen, complaint = set[str](), ""
    for line in lines:
        if line.startswith(output.PREFIX):
            complaint = complaint or line.removeprefix(output.PREFIX)
        elif line not in seen and not complaint:
            seen.add(line)
            output.note(line.rstrip("\n"))
    return complaint
