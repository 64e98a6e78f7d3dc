"""Starting one of Lumora's modules as a child process that does not outlive its parent."""

import os
import subprocess
import sys
import threading
import time
from typing import Any


def start_module(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """The module gets this process's id, then `arguments`. Ctrl-C reaches only the parent."""
    command = [sys.executable, "-P", "-m", module, str(os.getpid()), *arguments]
    path = os.pathsep.join(str(folder) for folder in sys.path if folder)  # Some may be a `Path`.
    # BLAS threads that spin after a reference is computed would disturb the search's timings.
    extra = {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=os.environ | extra, start_new_session=True, **options)


def exit_with_parent(parent: int) -> None:
    """For the child. It ends even if it is busy or hangs, and so never sees a pipe close."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
