"""NVIDIA GPUs, and an emulator that runs the same kernel source on the host.

`printer` writes CUDA C++ and `nvrtc` compiles it. `encoding` turns a plan into the words that the
megakernel of `launch.h` interprets, and `launcher` runs that on a `driver` or an `emulator`.
"""

from lumora.backends.cuda.backend import CudaBackend, CudaEmulatorBackend

__all__ = ["CudaBackend", "CudaEmulatorBackend"]
