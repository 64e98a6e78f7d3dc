"""CUDA C++ to a GPU's machine code, through NVRTC. It needs no GPU."""

from functools import cache
from pathlib import Path
from typing import Any

from lumora.backends.cuda.device import headers
from lumora.errors import LumoraError
from lumora.storage import cached_file, digest

MISSING = "CUDA support is not installed: pip install 'lumora[cuda]'"
# Lumora fuses a product with a sum itself, and only where it knows that to be safe.
_OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "-w")


@cache
def _library() -> tuple[Any, str]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise LumoraError(MISSING) from error
    return nvrtc, f"{major}.{minor}"


def version() -> str:
    return _library()[1]


def compile_source(source: str, capability: int) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    nvrtc, texts, names = _library()[0], [*headers().values()], [x.encode() for x in headers()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"lumora.cu", len(names), texts, names)
    try:
        architecture = f"--gpu-architecture=sm_{capability}{'a' * (capability == 90)}"
        options = [option.encode() for option in (*_OPTIONS, architecture, "--ptxas-options=-v")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        text = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, text)
        log = text.decode(errors="replace").rstrip("\0")
        if status:
            reason = next((line for line in log.splitlines() if "error" in line), status.name)
            raise LumoraError(f"NVRTC {version()} cannot build for sm_{capability} ({reason})")
        cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def build(source: str, capability: int) -> Path:
    """A cubin, from the cache if it is there."""
    key = digest(version(), _OPTIONS, capability, headers(), source)
    return cached_file(
        "kernels",
        f"{key}.cubin",
        lambda path: path.write_bytes(compile_source(source, capability)[0]),
    )
