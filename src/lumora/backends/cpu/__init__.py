"""The CPU back end: kernels printed as C, built by the system's compiler, run on a thread pool."""

from lumora.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
