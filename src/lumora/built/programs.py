"""A file's programs, with a finished plan for each of their buckets."""

from typing import Any, NamedTuple

from lumora.compiler.backend import Backend
from lumora.compiler.constants import fold_constants
from lumora.compiler.executable import loop_lengths
from lumora.formats.archive import Archive, Port
from lumora.formats.archive.interface import ProgramInterface, Variant
from lumora.graph.data_sizes import refuse_data_sizes
from lumora.graph.index import Index
from lumora.runtime.options import Options
from lumora.runtime.plan_cache import plan_for


class Bucket:
    """One graph's executable. It is never loaded, since it may target another processor."""

    def __init__(
        self, variant: Variant, backend: Backend, seconds: float | None, allows_checks: bool = True
    ) -> None:
        graph, options = fold_constants(variant.graph), Options(backend.name, seconds)
        ready = plan_for(
            graph, variant.sample, backend, options, load=False, allows_checks=allows_checks
        )
        self.graph, self.sizes = ready.graph, list(variant.sample)
        self.has_checks = bool(self.graph.checks)
        self.lengths = loop_lengths(self.graph)
        executable = ready.cached.executable
        self.plan, self.sources, self.scratch_bytes, _ = executable
        layouts = executable.layouts(self.graph)
        self.layouts = {node: layout for node, layout in layouts.items() if node.op != "input"}

    @property
    def derived(self) -> list[Index]:
        """What a call computes from its sizes, in the order that `tables.h` gives."""
        margins = (margin for margin, _ in self.graph.conditions)
        return [*margins, *self.lengths, *(n for x in self.graph.outputs for n in x.shape)]


class EntryPoint(NamedTuple):
    name: str
    interface: ProgramInterface
    buckets: list[Bucket]

    @property
    def sizes(self) -> dict[str, int]:
        """The upper bound of each dynamic size."""
        return {name: dim.max for name, dim in self.interface.dims.items()}

    @property
    def arrays(self) -> dict[str, Port]:
        """The array inputs. The other inputs are integers that only give a size."""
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


def _plan(variant: Variant, backend: Backend, seconds: float | None) -> list[Bucket]:
    """A built folder cannot recompile when a law's check fails, so it gets a fallback plan."""
    refuse_data_sizes(variant.graph, "a built folder")
    bucket = Bucket(variant, backend, seconds)
    if not bucket.has_checks:
        return [bucket]
    return [bucket, Bucket(variant, backend, 0, allows_checks=False)]


def plan_programs(archive: Archive, backend: Backend, seconds: float | None) -> list[EntryPoint]:
    """The buckets share the time for the search evenly."""
    count = sum(len(variants) for _, variants in archive.programs.values())
    share = seconds and seconds / max(count, 1)
    return [
        EntryPoint(name, interface, [x for each in variants for x in _plan(each, backend, share)])
        for name, (interface, variants) in archive.programs.items()
    ]
