"""AMD GPUs. They use the CUDA printer and launcher, and differ in headers, compiler and driver."""

from lumora.backends.hip.backend import Emulator32, Emulator64, HipBackend

__all__ = ["Emulator32", "Emulator64", "HipBackend"]
