"""HIP C++ to a GPU's machine code, through HIP's runtime compiler. It needs no GPU."""

from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from functools import cache
from pathlib import Path
from typing import Any

from lumora.backends.cuda.device import headers
from lumora.backends.hip import api
from lumora.errors import LumoraError
from lumora.storage import cached_file, digest

# Lumora fuses a product with a sum itself, and only where it knows that to be safe.
_OPTIONS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-w")


@cache
def _library() -> CDLL:
    return api.library("hiprtc", api.COMPILER)


def version() -> str:
    major, minor = c_int(), c_int()
    _library().hiprtcVersion(byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def compile_source(source: str, architecture: str, flags: tuple[str, ...]) -> bytes:
    rtc, program = _library(), c_void_p()
    texts, names = _strings(*headers().values()), _strings(*map(str.encode, headers()))
    rtc.hiprtcCreateProgram(
        byref(program), source.encode(), b"lumora.hip", len(names), texts, names
    )

    def fetched(what: str) -> bytes:
        size = c_size_t()
        getattr(rtc, f"hiprtcGet{what}Size")(program, byref(size))
        getattr(rtc, f"hiprtcGet{what}")(program, data := create_string_buffer(size.value + 1))
        return data.raw[: size.value]

    try:
        options = _strings(*map(str.encode, (*_OPTIONS, *flags, f"--offload-arch={architecture}")))
        if status := rtc.hiprtcCompileProgram(program, len(options), options):
            lines = fetched("ProgramLog").decode(errors="replace").splitlines()
            reason = next((line for line in lines if "error" in line), f"status {status}")
            raise LumoraError(f"HIP's compiler cannot build for {architecture} ({reason})")
        return fetched("Code")
    finally:
        rtc.hiprtcDestroyProgram(byref(program))


def build(source: str, architecture: str, flags: tuple[str, ...]) -> Path:
    """A code object, from the cache if it is there."""
    key = digest(version(), _OPTIONS, flags, architecture, headers(), source)
    return cached_file(
        "kernels",
        f"{key}.hsaco",
        lambda path: path.write_bytes(compile_source(source, architecture, flags)),
    )


def _strings(*texts: bytes) -> Any:
    return (c_char_p * len(texts))(*texts)
