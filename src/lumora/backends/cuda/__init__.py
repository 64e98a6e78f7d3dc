"""NVIDIA GPUs, and an emulator that runs the same kernel text on the host."""

from lumora.backends.cuda.backend import CudaBackend, EmulatorBackend

__all__ = ["CudaBackend", "EmulatorBackend"]
