"""Starting Lumora's server or llama.cpp's for a benchmark, and asking it about itself."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import psutil


class Server(NamedTuple):
    url: str
    process: psutil.Process

    @property
    def port(self) -> int:
        return int(self.url.rpartition(":")[2])

    def api(self, path: str) -> Any:
        return httpx2.get(f"{self.url}/api/{path}", trust_env=False).json()

    def megabytes(self) -> float:
        """Resident, with its workers."""
        return sum(x.memory_info().rss for x in [self.process, *self.process.children()]) / 1e6


@contextmanager
def lumora_server(*flags: object) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lumora", "serve", "--port", 0, "--data", folder, *flags]
        with _started(command, r"Serving on (\S+)\n") as server:
            yield server


def llama_server(program: Path, *flags: object) -> AbstractContextManager[Server]:
    command = [program, "--host", "127.0.0.1", "--port", 0, "--offline", *flags]
    return _started(command, r"(?s)model loaded.*listening on (http\S+)")


@contextmanager
def _started(command: list[object], announcement: str) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([str(x) for x in command], stderr=log, stdout=log)
        try:
            while not (found := re.search(announcement, Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.05)
            yield Server(found[1], psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()
