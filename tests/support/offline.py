"""Compiling for a GPU that is not there: as far as machine code, which is then not run."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from lumora.backends.cuda import CudaBackend, nvrtc
from lumora.backends.cuda.device import gpu_of
from lumora.backends.cuda.printer import print_module
from lumora.backends.hip.architectures import ARCHITECTURES
from lumora.runtime import program

# Multiprocessors, and the shared memory for one block: an A100, an RTX 4090 and an H100.
GPUS = {80: (108, 163 << 10), 89: (128, 99 << 10), 90: (132, 227 << 10)}


class Absent:
    def __init__(self, gpu, name):
        self.gpu = gpu
        self.description = self.fingerprint = f"{name}, absent"


class Built(NamedTuple):
    source: str
    capability: int

    def machine_code(self):
        """The cubin, its bytes of spills, and the assembler's report."""
        cubin, report = nvrtc.compile_source(self.source, self.capability)
        return cubin, sum(map(int, re.findall(r"(\d+) bytes spill", report))), report


def compile_for(monkeypatch, capability):
    """From now on `device="cuda"` adds each program's megakernel to the list that this gives."""
    absent = Absent(gpu_of(capability, *GPUS[capability]), f"sm_{capability}")
    return _offline(monkeypatch, absent, lambda source: Built(source, capability))


def compile_for_amd(monkeypatch, architecture):
    return _offline(monkeypatch, Absent(ARCHITECTURES[architecture].gpu(104), architecture), str)


def _offline(monkeypatch, absent, kept):
    built = []

    class Offline(CudaBackend):
        zeros = memory_bytes = None

        def _open(self):
            return absent

        def build(self, sources):
            built.append(kept(print_module(sources, separate=False)))

        def empty(self, shape, dtype):
            return np.empty(0)

        def hold(self, array):
            return array

        def weights(self, panels):
            return {}

        def load(self, *args, **kwargs):
            return lambda *_: pytest.fail("there is no device to launch on")

    monkeypatch.setattr(program, "open_backend", lambda device, threads: Offline(threads))
    return built
