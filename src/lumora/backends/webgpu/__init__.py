"""GPUs through WebGPU: Metal, Vulkan and Direct3D 12."""

from lumora.backends.webgpu.backend import WebGpuBackend

__all__ = ["WebGpuBackend"]
