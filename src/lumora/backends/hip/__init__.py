"""AMD GPUs. They use the CUDA printer and launcher, and differ in headers, compiler and driver."""

from lumora.backends.hip.backend import HipBackend, HipEmulator32Backend, HipEmulator64Backend

__all__ = ["HipBackend", "HipEmulator32Backend", "HipEmulator64Backend"]
