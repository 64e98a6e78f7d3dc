"""Compiles CUDA C++ to a cubin with NVRTC, NVIDIA's run-time compiler. It needs no GPU."""

from functools import cache
from pathlib import Path
from typing import Any

from lumora.backends.compilers import first_error
from lumora.backends.cuda.device import HOPPER, cached_binary, headers
from lumora.errors import LumoraError

NOT_INSTALLED = (
    "CUDA support is not installed: pip install 'cuda-bindings==13.*' 'nvidia-cuda-nvrtc==13.*'"
)
# Lumora emits fused multiply-adds itself, and only where it knows them to be safe.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "-w")


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The bindings load the shared library at the first call.
    except (ImportError, RuntimeError, OSError) as error:
        raise LumoraError(NOT_INSTALLED) from error
    return nvrtc


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


def compile_source(source: str, capability: int) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    nvrtc, texts, names = _library(), list(headers().values()), [x.encode() for x in headers()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"lumora.cu", len(names), texts, names)

    def output(what: str) -> bytes:
        # Not `bytes`: CPython interns those of length one, which NVRTC would then corrupt.
        data = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return bytes(data)

    try:
        target = "sm_90a" if capability == HOPPER else f"sm_{capability}"  # "a" enables wgmma.
        options = [*_OPTIONS, f"--gpu-architecture={target}", "--ptxas-options=-v"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = output("ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            reason = first_error(log, status.name)
            raise LumoraError(f"NVRTC {version()} cannot build for sm_{capability} ({reason})")
        return output("CUBIN"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(source: str, capability: int) -> Path:
    """The path of a cubin in the cache."""

    def create(path: Path) -> None:
        path.write_bytes(compile_source(source, capability)[0])

    return cached_binary(source, ".cubin", (version(), _OPTIONS, capability), create)
