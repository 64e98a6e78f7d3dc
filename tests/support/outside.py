"""Launching plans through `driver.c`, for code that this Python process cannot load."""

import os
import shlex
import subprocess
import threading
from pathlib import Path

import numpy as np

from lumora.backends.cpu import CpuBackend
from lumora.backends.cpu.encoding import encode
from lumora.backends.cpu.launcher import on_host, read_trace, trace_buffer
from lumora.backends.cpu.toolchain import HEADERS
from lumora.storage import code_version, digest
from lumora.storage.cache import cached_file

# The sleep, a second by default, lets a worker that is late come back to a launch that has ended.
SANITIZER_OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "atexit_sleep_ms=20"}


ARM = (
    "aarch64-linux-gnu-gcc -march=armv8.2-a+dotprod",
    ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
)
_BAD_INDEX = 1
_one_at_a_time = threading.Lock()


def launch_outside(monkeypatch, folder, compiler, runner=()):
    """Build kernels with `compiler`, and run each launch in a new process, behind `runner`."""
    source = Path(__file__).with_name("driver.c")
    build = [*shlex.split(compiler), "-O1", "-I", HEADERS, source, "-pthread", "-ldl", "-o"]
    name = digest(compiler, code_version("backends/cpu"), source.read_bytes())
    driver = cached_file("kernels", name, lambda x: subprocess.run([*build, x], check=True))
    driver.chmod(0o755)

    def load(backend, plan, binaries, scratch_bytes, memory, rehearse):
        def launch(*call):
            with _one_at_a_time:
                return run(*call)

        def run(arrays, sizes, spans=None):
            trace = trace_buffer(backend.threads)[:, : 0 if spans is None else None]
            (folder / "trace").write_bytes(trace.tobytes())
            given = map(on_host, arrays)
            slots = [next(given) if array is None else array for array in memory]
            for number, array in enumerate(slots):
                (folder / str(number)).write_bytes(array.tobytes())
            # The driver finds the functions. A prefetch may have any address.
            words = encode(plan.steps, [(0, 0)] * len(binaries), [0] * len(slots))
            np.array(words, np.int64).tofile(folder / "plan")
            np.array([*sizes, *[0] * plan.size_count], np.int64).tofile(folder / "sizes")
            settings = map(str, (backend.target.workers, scratch_bytes, len(slots)))
            command = [*runner, driver, folder, *settings]
            for x in binaries:
                command += [x.library, x.symbol("lumora_tile"), x.symbol("lumora_count")]
            environment = os.environ | SANITIZER_OPTIONS
            done = subprocess.run(command, capture_output=True, text=True, env=environment)
            assert done.returncode in (0, _BAD_INDEX) and not done.stderr, done.stderr
            if spans is not None:
                spans += read_trace(np.fromfile(folder / "trace", trace.dtype).reshape(trace.shape))
            for number, array in enumerate(slots):
                if array.flags.writeable:
                    array.reshape(-1).view(np.uint8)[:] = np.fromfile(
                        folder / str(number), np.uint8
                    )
            return not done.returncode

        return launch

    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(CpuBackend, "load", load)
