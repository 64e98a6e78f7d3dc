"""Finds the system's C compiler, asks it about the processor, and caches what it builds."""

import os
import platform
import shlex
import shutil
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from lumora.backends.compilers import Compiler
from lumora.storage import digest
from lumora.storage.cache import cached_file

HEADERS = Path(__file__).parent
_FLAGS = ["-O2", "-std=gnu11", "-shared", "-fPIC", "-fwrapv", "-fno-math-errno"]
# Lumora does its own vectorising and fusing, and only where it knows that they are safe.
_FLAGS += ["-fno-strict-aliasing", "-ffp-contract=off", "-fno-tree-vectorize", "-Wno-psabi"]
# These shorten GCC's work and leave inner loops as they are. Tracking known bits takes a sixth of
# its time. Less than -O2, or no partial redundancy elimination, makes register tiles spill.
_GCC_FLAGS = ["-fno-tree-bit-ccp", "-ftrack-macro-expansion=0", "-pipe"]
# For some processors, and for any that it does not know, GCC would move a vector as two halves.
_GCC_AVX_FLAGS = ["-mno-avx256-split-unaligned-load", "-mno-avx256-split-unaligned-store"]
_IF_ABSENT = (
    "Install gcc or clang (apt install gcc; on macOS, xcode-select --install), set CC, "
    "or pip install ziglang"
)


class Toolchain:
    """A C compiler's command line. It builds for the host, unless it names another processor."""

    def __init__(self, command: str) -> None:
        self.name, *options = shlex.split(command)
        if not any(option.startswith(("-march=", "-mcpu=")) for option in options):
            is_x86 = platform.machine() in ("x86_64", "AMD64")
            options.insert(0, "-march=native" if is_x86 else "-mcpu=native")
        # Zig's compiler comes as a Python package, and takes `cc` as its first argument.
        program = [sys.executable, "-m", "ziglang", "cc"] if self.name == "ziglang" else [self.name]
        self.command = [*program, *_FLAGS, *options]
        # The predefined macros name the compiler's version and each instruction set in use.
        self.macros = self.run(["-dM", "-E", "-x", "c", "-"], "")
        if self.has("__GNUC__") and not self.has("__clang__"):
            own = [*_GCC_FLAGS, *_GCC_AVX_FLAGS] if self.has("__AVX__") else _GCC_FLAGS
            self.command = [*program, *_FLAGS, *own, *options]
        self.fingerprint = digest(self.command, sorted(self.macros.splitlines()))

    def run(self, arguments: list[str], source: str) -> str:
        compiler = Compiler("C", self.name, self.command, _IF_ABSENT, "set CC to gcc or clang")
        return compiler.run(arguments, source)

    def has(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    def key(self, source: str) -> str:
        """The name in the cache of what is built from `source`."""
        return digest(self.fingerprint, _headers_version(), source)

    def build(self, source: str) -> Path:
        """A shared library, from the cache if it is there."""
        return self._cached(source, "so", ["-lm", "-pthread"])

    def build_runtime(self) -> Path:
        """The library with the thread pool, which launches kernels."""
        sources = [(HEADERS / name).read_text(encoding="utf-8") for name in ("pool.c", "call.c")]
        return self.build("\n".join(sources))

    def build_object(self, source: str) -> Path:
        """An object file, whose symbols the library that it is linked into will not export."""
        return self._cached(source, "o", ["-c", "-fvisibility=hidden"])

    def _cached(self, source: str, suffix: str, options: list[str]) -> Path:
        def create(path: Path) -> None:
            self.run(["-I", str(HEADERS), "-x", "c", "-", "-o", str(path), *options], source)

        return cached_file("kernels", f"{self.key(source)}.{suffix}", create)


@cache
def _headers_version() -> str:
    return digest([path.read_bytes() for path in sorted(HEADERS.glob("*.h"))])


_toolchain = cache(Toolchain)


def toolchain() -> Toolchain:
    """The compiler that `CC` names, or else `cc`, or else Zig's if it is installed."""
    default = "ziglang" if not shutil.which("cc") and find_spec("ziglang") else "cc"
    return _toolchain(os.environ.get("CC", "").strip() or default)
