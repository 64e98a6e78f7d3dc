"""Compiles HIP C++ to a code object with hipRTC, AMD's run-time compiler. It needs no GPU."""

from collections.abc import Collection
from ctypes import CDLL, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from functools import cache
from pathlib import Path
from typing import Any

from lumora.backends.compilers import first_error
from lumora.backends.cuda.device import cached_binary, headers
from lumora.backends.hip import api
from lumora.errors import LumoraError

# Lumora emits fused multiply-adds itself, and only where it knows them to be safe.
_OPTIONS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-w")


@cache
def _library() -> CDLL:
    return api.load_library("hiprtc", api.COMPILER)


def version() -> str:
    major, minor = c_int(), c_int()
    _library().hiprtcVersion(major, minor)
    return f"{major.value}.{minor.value}"


def compile_source(source: str, target: str, flags: tuple[str, ...]) -> bytes:
    rtc, program = _library(), c_void_p()
    texts, names = _c_strings(headers().values()), _c_strings([x.encode() for x in headers()])
    rtc.hiprtcCreateProgram(program, source.encode(), b"lumora.hip", len(names), texts, names)

    def output(what: str) -> bytes:
        size = c_size_t()
        getattr(rtc, f"hiprtcGet{what}Size")(program, size)
        data = create_string_buffer(size.value + 1)
        getattr(rtc, f"hiprtcGet{what}")(program, data)
        return data.raw[: size.value]

    try:
        options = _c_strings([x.encode() for x in (*_OPTIONS, *flags, f"--offload-arch={target}")])
        if status := rtc.hiprtcCompileProgram(program, len(options), options):
            reason = first_error(output("ProgramLog").decode(errors="replace"), f"status {status}")
            raise LumoraError(f"HIP's compiler cannot build for {target} ({reason})")
        return output("Code")
    finally:
        rtc.hiprtcDestroyProgram(program)


def build(source: str, target: str, flags: tuple[str, ...]) -> Path:
    """The path of a code object in the cache."""

    def create(path: Path) -> None:
        path.write_bytes(compile_source(source, target, flags))

    return cached_binary(source, ".hsaco", (version(), _OPTIONS, flags, target), create)


def _c_strings(texts: Collection[bytes]) -> Any:
    return (c_char_p * len(texts))(*texts)
