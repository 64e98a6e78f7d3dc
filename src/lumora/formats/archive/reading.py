"""Opening a file: everything in it is checked before any of it is compiled."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.formats.archive import container, nesting
from lumora.formats.archive.decoding import (
    MOST_AXES,
    MOST_ELEMENTS,
    Decoder,
    dtype_of,
    expect,
    integer,
    item,
    text,
)
from lumora.formats.archive.function import Function, Interface, Port, Variant
from lumora.formats.archive.limits import MOST_ARRAY_BYTES, check_arrays, check_dims
from lumora.graph import dtypes
from lumora.graph.index import Index, concrete
from lumora.graph.tensor import State
from lumora.records import transfer
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.runtime.options import Options
from lumora.runtime.signature import Dim, bucket_of

MOST_MANIFEST_BYTES = 128 << 20
MOST_SIDE_BYTES = 128 << 20
MOST_VARIANTS = 81
MOST_STATES = 10_000
FILE_NAME = re.compile(r"(\w[\w.-]{0,99}/)?\w[\w.-]{0,99}", re.ASCII)
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Archive:
    """A verified `.lumora` file. Its functions share its weights and its states."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._tensors = container.read(self.path)
        self.weight_bytes = sum(x.nbytes for name, x in self._tensors.items() if "/" in name)
        with self._checking():
            self._read()

    def function(
        self,
        name: str = "main",
        *,
        device: str = "cpu",
        threads: int | None = None,
        search: float | None = None,
    ) -> Function:
        if name not in self._programs:
            raise LumoraError(f"{self.path} has no program {name!r}: it has {self.programs}")
        return Function(*self._programs[name], Options(device, search, threads))

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            reason = re.sub(r" \(\w+\.py:\d+\)$", "", str(error))[:200]
            reason = f"{reason} is missing" if isinstance(error, KeyError) else reason
            raise container.damaged(self.path, f"its graph is not valid: {reason}") from error

    @with_less_garbage_collection
    def _read(self) -> None:
        stored = self._tensors["manifest"]
        expect(stored.nbytes <= MOST_MANIFEST_BYTES, f"it has over {MOST_MANIFEST_BYTES:,} bytes")
        manifest = json.loads(stored.tobytes())
        self.kind = text(manifest["kind"])
        self.settings: dict[str, Any] = {**manifest["settings"]}
        side = sum(x.nbytes for name, x in self._tensors.items() if name.startswith("files/"))
        expect(side <= MOST_SIDE_BYTES, f"its side files have over {MOST_SIDE_BYTES:,} bytes")
        self.weights = {
            text(name): self._tensors[x] for name, x in manifest.get("weight_names", {}).items()
        }
        self.files = {
            name.removeprefix("files/"): x.tobytes()
            for name, x in self._tensors.items()
            if name.startswith("files/")
        }
        expect(all(map(FILE_NAME.fullmatch, self.files)), "a side file has a bad name")
        expect(len(manifest["states"]) <= MOST_STATES, f"it has over {MOST_STATES:,} states")
        self._states = [self._state(i, fields) for i, fields in enumerate(manifest["states"])]
        self.states = {text(k): item(self._states, i) for k, i in manifest["state_names"].items()}
        self._programs = {text(k): self._program(x) for k, x in manifest["programs"].items()}
        self.programs = list(self._programs)
        expect(isinstance(manifest["records"], list), "its tuning records are no list")
        for record in manifest["records"]:
            expect(not (fault := transfer.winner_fault(record)), f"a tuning record{fault}")
        transfer.adopt(manifest["records"])

    def _state(self, number: int, fields: Any) -> State:
        shape = tuple(integer(size, 0, MOST_ELEMENTS) for size in fields["shape"])
        dtype = dtype_of(fields["dtype"])
        is_small = len(shape) <= MOST_AXES and prod(shape) * dtype.itemsize <= MOST_ARRAY_BYTES
        expect(is_small, "a state is too large")
        try:
            state = State.zeros(shape, dtype)
        except OSError as error:
            raise LumoraError(f"{self.path} has a state of {shape}: too large here") from error
        if (initial := self._tensors.get(f"states/{number}")) is not None:
            expect((initial.dtype, initial.shape) == (state.array.dtype, shape), "a state differs")
            state.array[...] = initial
        return state

    def _program(self, fields: Any) -> tuple[Interface, list[Variant]]:
        check_dims(fields["dims"])
        dims = {
            name: Dim(name, _size(most), tuple(map(_size, buckets)))
            for name, (most, buckets) in fields["dims"].items()
        }
        inputs = {text(name): _port(port, dims) for name, port in fields["inputs"].items()}
        named = {n for port in inputs.values() for n in (*port.shape, port.size)}
        expect(named >= dims.keys(), "no input gives one of the dimensions")
        parameters = {text(name): nest for name, nest in fields["parameters"].items()}
        nested = [name for nest in parameters.values() for name in nesting.ports(nest)]
        expect(nested == list(inputs), "the parameters are not the inputs")
        expect(0 < len(fields["variants"]) <= MOST_VARIANTS, "there are no graphs, or too many")
        variants = [self._variant(x, dims, inputs) for x in fields["variants"]]
        check_arrays(variants)
        names = list(nesting.ports(fields["results"]))
        expect(len(set(names)) == len(names), "two outputs have one name")
        outputs = dict(zip(names, output_ports(variants), strict=True))
        interface = Interface(inputs, outputs, dims, fields["batch"], parameters, fields["results"])
        expect(interface.batch is None or interface.batch in dims, "the batch is no dimension")
        return interface, variants

    def _variant(self, fields: Any, dims: dict[str, Dim], inputs: dict[str, Port]) -> Variant:
        given = {name: _size(fields["sample"][name]) for name in dims}
        sample = {bucket_of(dims[name], size): size for name, size in given.items()}
        sizes: dict[Any, Index] = {var.name: var.index for var in sample}
        graph = Decoder(self._tensors, self._states, sizes).program(fields["graph"])
        arrays = (port for port in inputs.values() if not port.size)
        wanted = [(port.dtype, tuple(sizes.get(n, n) for n in port.shape)) for port in arrays]
        expect([(x.dtype, x.shape) for x in graph.inputs] == wanted, "the inputs differ")
        margins = concrete(tuple(margin for margin, _ in graph.conditions), sample)
        expect(min(margins, default=0) >= 0, "its own sizes break its conditions")
        return Variant(graph, sample)


def output_ports(variants: Sequence[Variant]) -> list[Port]:
    """What holds of each output in all of the graphs."""
    dims = [{var.name: var.index for var in x.sample} for x in variants]
    ports = []
    for nodes in zip(*(x.graph.outputs for x in variants), strict=True):
        expect(
            len({(x.dtype, len(x.shape)) for x in nodes}) == 1, "an output changes with the size"
        )
        shape: list[int | str | None] = []
        for sizes in zip(*(x.shape for x in nodes), strict=True):
            is_fixed = len(set(sizes)) == 1 and isinstance(sizes[0], int)
            names = (name for name in dims[0] if sizes == tuple(own[name] for own in dims))
            shape.append(sizes[0] if is_fixed else next(names, None))
        ports.append(Port(nodes[0].dtype, tuple(shape)))
    return ports


def _size(x: Any) -> int:
    return integer(x, 1, MOST_ELEMENTS)


def _port(fields: Any, dims: dict[str, Dim]) -> Port:
    if isinstance(fields, str):
        return Port(dtypes.int64, (), dims[fields].name)
    dtype, shape = fields
    sizes = (dims[n].name if isinstance(n, str) else integer(n, 0, MOST_ELEMENTS) for n in shape)
    return Port(dtype_of(dtype), tuple(sizes))
