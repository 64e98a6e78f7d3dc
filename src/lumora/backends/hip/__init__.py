"""AMD GPUs: the CUDA printer's text in HIP's dialect, and its emulator."""

from lumora.backends.hip.backend import Emulator32, Emulator64, HipBackend

__all__ = ["Emulator32", "Emulator64", "HipBackend"]
