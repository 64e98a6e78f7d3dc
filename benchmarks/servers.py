"""Starting a Lumora server for a benchmark, and asking it about itself."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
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
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        command = [sys.executable, "-m", "lumora", "serve", "--port", 0, "--data", folder, *flags]
        process = subprocess.Popen([str(x) for x in command], stderr=log)
        try:
            while not (found := re.search(r"Serving on (\S+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.05)
            yield Server(found[1], psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()
