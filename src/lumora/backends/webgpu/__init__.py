"""GPUs through WebGPU: Metal, Vulkan and Direct3D 12.

`printer` writes WGSL, with `dialect` for types and operations and `buffers` for memory. `launcher`
binds and dispatches kernels on an `adapter`, and `interface` is what it needs to know of each.
"""

from lumora.backends.webgpu.backend import WebGpuBackend

__all__ = ["WebGpuBackend"]
