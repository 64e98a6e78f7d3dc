"""A file's programs, with a finished plan for each of their buckets."""

from typing import Any, NamedTuple

from lumora.compiler.backend import Backend
from lumora.compiler.ir.plan import Plan
from lumora.formats.archive import Archive, Port
from lumora.formats.archive.function import Interface, Variant
from lumora.graph.index import Index
from lumora.runtime.options import Options
from lumora.runtime.program import _Built


class Bucket(_Built):
    """Finds or makes its plan as any program does, but loads nothing: it may not run here."""

    def __init__(self, variant: Variant, backend: Backend, seconds: float | None) -> None:
        self.sizes = [*variant.sample]
        super().__init__(*variant, backend, Options(backend.name, seconds))

    def _load(self, built: dict[str, Any]) -> None:
        self.plan = Plan.from_json(built["plan"])
        self.sources: list[str] = built["sources"]
        self.scratch_bytes: int = built["scratch_bytes"]
        self.held = {x: panel for x, panel in self._arguments(built).items() if x.op != "input"}

    @property
    def derived(self) -> list[Index]:
        """What a call computes from its sizes, in the order that `tables.h` gives."""
        margins = (margin for margin, _ in self.graph.conditions)
        return [*margins, *self.lengths, *(n for x in self.graph.outputs for n in x.shape)]


class EntryPoint(NamedTuple):
    name: str
    interface: Interface
    buckets: list[Bucket]

    @property
    def sizes(self) -> dict[str, int]:
        """The most that each dynamic size may be."""
        return {name: dim.max for name, dim in self.interface.dims.items()}

    @property
    def arrays(self) -> dict[str, Port]:
        """The inputs, but for the integers that only give a size."""
        return {name: port for name, port in self.interface.inputs.items() if not port.size}

    @property
    def outputs(self) -> dict[str, Port]:
        return self.interface.outputs

    def describe(self) -> dict[str, Any]:
        def ports(listed: dict[str, Port]) -> dict[str, Any]:
            return {name: x._asdict() | {"dtype": x.dtype.name} for name, x in listed.items()}

        return {
            "sizes": self.sizes,
            "inputs": ports(self.interface.inputs),
            "outputs": ports(self.outputs),
            "parameters": self.interface.parameters,
            "results": self.interface.results,
        }


def plan_programs(archive: Archive, backend: Backend, seconds: float | None) -> list[EntryPoint]:
    """The buckets share the time for the search evenly."""
    functions = {name: archive.function(name) for name in archive.programs}
    count = sum(len(function._variants) for function in functions.values())
    share = seconds and seconds / max(count, 1)
    return [
        EntryPoint(name, x._interface, [Bucket(variant, backend, share) for variant in x._variants])
        for name, x in functions.items()
    ]
