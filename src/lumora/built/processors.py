"""The processor that a folder is built for: its compiler flags, and whether the host is one."""

import ctypes
import os
import platform
import re
import shlex
from functools import cached_property
from pathlib import Path

from lumora.backends.cpu import CpuBackend
from lumora.backends.cpu.toolchain import Toolchain
from lumora.built import c_source
from lumora.built.cpu_features import FEATURES
from lumora.compiler.backend import Backend
from lumora.errors import LumoraError

SOURCES = Path(__file__).parent
_BASELINES = {"x86_64": "x86-64", "aarch64": "armv8-a"}
_EXAMPLES = {"x86_64": "x86-64-v3 or znver3", "aarch64": "armv8.2-a+dotprod or neoverse-n1"}


class TargetProcessor:
    """`name` is as for `-march` or `-mcpu`. None means what `CC` names, or else the host.

    `toolchain` compiles for it, and `baseline` for any processor of its architecture.
    """

    def __init__(self, name: str | None) -> None:
        command = shlex.split(os.environ.get("CC", "").strip() or "cc")
        generic = [command[0], *(x for x in command[1:] if not x.startswith("-m"))]
        self.architecture, self.baseline = _baseline(shlex.join(generic))
        self._is_foreign = self.architecture != platform.machine()
        target_flags = [x for x in command[1:] if x.startswith(("-march=", "-mcpu="))]
        if name is None and target_flags:
            self.name = target_flags[-1].partition("=")[2]
        else:
            self.name = name or (_BASELINES[self.architecture] if self._is_foreign else "native")
            command = [*(x for x in command if x not in target_flags), self._flag()]
        try:
            self.toolchain = Toolchain(shlex.join(command))
        except LumoraError as error:
            raise self._unknown(f"the C compiler {command[0]!r} does not know") from error
        self.features = [x for macro, x in FEATURES.items() if self.toolchain.has(macro)]

    def _flag(self) -> str:
        if not re.fullmatch(r"[\w.+-]+", self.name, re.ASCII):
            raise self._unknown("no compiler knows")
        if self.name == "native" and self._is_foreign:
            raise self._unknown(f"CC cross-compiles for {self.architecture}, so it cannot target")
        is_core = self.architecture == "aarch64" and not self.name.startswith("armv")
        return f"-mcpu={self.name}" if is_core else f"-march={self.name}"

    def _unknown(self, problem: str) -> LumoraError:
        remedy = f"name one such as {_EXAMPLES[self.architecture]}, or set CC to another compiler"
        return LumoraError(f"{problem} the processor {self.name!r}: {remedy}")

    def backend(self, threads: int | None) -> Backend:
        """The host gets the default toolchain, so it shares cached plans and tuning records."""
        is_host = self.name == "native" and not re.search("-m(arch|cpu)=", os.getenv("CC", ""))
        toolchain = None if is_host else self.toolchain
        # The protocol's `prior` is writable, and this back end's is read-only.
        return CpuBackend(threads, toolchain)  # type: ignore[return-value]

    @property
    def features_as_c(self) -> str:
        rows = [c_source.braces([c_source.string(x.name), *x[1:]]) for x in self.features]
        return c_source.array("Feature", [*rows, "{0}"])

    @cached_property
    def why_not_runnable(self) -> str | None:
        """Why this machine cannot run the processor's code, if it cannot."""
        if self._is_foreign:
            return f"this machine is not {self.architecture}"
        if self.name == "native":
            return None
        source = (SOURCES / "processor.h").read_text("utf-8") + (
            f"static const Feature *features = {self.features_as_c};\n"
            "void missing(char *names, int size) {\n"
            "  find_missing_features(features, names, size);\n"
            "}\n"
        )
        names = ctypes.create_string_buffer(1024)
        ctypes.CDLL(str(self.baseline.build(source))).missing(names, len(names))
        return f"this machine lacks {names.value.decode()}" if names.value else None


def _baseline(command: str) -> tuple[str, Toolchain]:
    """The compiler's architecture, and a toolchain for the oldest processor of that."""
    errors = []
    for architecture in sorted(_BASELINES, key=lambda x: x != platform.machine()):  # Host first.
        try:
            toolchain = Toolchain(f"{command} -march={_BASELINES[architecture]}")
        except LumoraError as error:
            errors.append(error)
            continue
        if not all(map(toolchain.has, ("__linux__", "__LP64__", f"__{architecture}__"))):
            raise LumoraError("folders are built for Linux on x86-64 or AArch64: set CC for one")
        return architecture, toolchain
    raise errors[0]
