"""Opening a `.lumora` file. It is untrusted, so all of it is checked before any is compiled."""

import json
import os
import re
from math import prod
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.formats.archive import container, nesting, validation
from lumora.formats.archive.decoding import GraphDecoder
from lumora.formats.archive.function import LoadedFunction
from lumora.formats.archive.interface import Port, ProgramInterface, Variant, output_ports
from lumora.formats.archive.validation import MAX_SIDE_BYTES, as_dtype, as_int, as_text, expect
from lumora.graph import depends_on_data, dtypes
from lumora.graph.index import Index, concrete
from lumora.graph.tensor import State
from lumora.records import transfer
from lumora.records.validation import record_problem
from lumora.runtime.garbage import with_less_garbage_collection
from lumora.runtime.options import Options
from lumora.runtime.signature import Dim, bucket_of

_MAX_STATES = 10_000  # Each is a memory mapping, and a process may have only so many.
# What Python raises when it meets JSON of the wrong form.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Archive:
    """A verified `.lumora` file. Its programs share its weights and its states.

    `kind`, `settings`, `files` and `weights` are as they were given to `save`. `programs` has each
    program's interface and variants, by name.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._tensors = container.read(self.path)
        self.weight_bytes = sum(x.nbytes for name, x in self._tensors.items() if "/" in name)
        try:
            self._read_manifest()
        except _MALFORMED as error:
            # A constructor's error ends in the caller's line, which here is Lumora's own.
            reason = re.sub(r" \(\w+\.py:\d+\)$", "", str(error))[:200]
            reason = f"{reason} is missing" if isinstance(error, KeyError) else reason
            raise container.damaged(self.path, f"its graph is not valid: {reason}") from error

    def function(
        self,
        name: str = "main",
        *,
        device: str = "cpu",
        threads: int | None = None,
        search: float | None = None,
    ) -> LoadedFunction:
        """One of the programs, ready to be called."""
        if name not in self.programs:
            raise LumoraError(f"{self.path} has no program {name!r}: it has {[*self.programs]}")
        return LoadedFunction(*self.programs[name], Options(device, search, threads))

    @with_less_garbage_collection
    def _read_manifest(self) -> None:
        stored, limit = self._tensors["manifest"], validation.MAX_MANIFEST_BYTES
        expect(stored.nbytes <= limit, f"it has over {limit:,} bytes")
        manifest = json.loads(stored.tobytes())
        self.kind = as_text(manifest["kind"])
        self.settings: dict[str, Any] = {**manifest["settings"]}
        self.files = self._read_side_files()
        weight_names = manifest.get("weight_names", {})
        self.weights = {as_text(name): self._tensors[x] for name, x in weight_names.items()}
        expect(len(manifest["states"]) <= _MAX_STATES, f"it has over {_MAX_STATES:,} states")
        self._states = [self._read_state(i, x) for i, x in enumerate(manifest["states"])]
        self.programs = {as_text(k): self._read_program(x) for k, x in manifest["programs"].items()}
        expect(isinstance(manifest["records"], list), "its tuning records are not a list")
        for record in manifest["records"]:
            if problem := record_problem("winners", record, "a tuning record"):
                raise ValueError(problem)
        if manifest["records"]:
            transfer.insert({"winners": manifest["records"]}, replace=False)

    def _read_side_files(self) -> dict[str, bytes]:
        files = {name: x for name, x in self._tensors.items() if name.startswith("files/")}
        total = sum(x.nbytes for x in files.values())
        expect(total <= MAX_SIDE_BYTES, f"its side files have over {MAX_SIDE_BYTES:,} bytes")
        contents = {name.removeprefix("files/"): x.tobytes() for name, x in files.items()}
        for name in contents:
            expect(validation.SIDE_FILE_NAME.fullmatch(name), "a side file has a bad name")
        return contents

    def _read_state(self, number: int, fields: Any) -> State:
        shape, dtype = tuple(map(as_int, fields["shape"])), as_dtype(fields["dtype"])
        expect(len(shape) <= validation.MAX_AXES, "a state has too many axes")
        expect(prod(shape) * dtype.itemsize <= validation.MAX_ARRAY_BYTES, "a state is too large")
        try:
            state = State.zeros(shape, dtype)
        except OSError as error:
            raise LumoraError(f"{self.path} has a state of {shape}: too large here") from error
        if (initial := self._tensors.get(f"states/{number}")) is not None:
            fits = (initial.dtype, initial.shape) == (state.array.dtype, shape)
            expect(fits, "a state's initial value has the wrong type or shape")
            state.array[...] = initial
        return state

    def _read_program(self, fields: Any) -> tuple[ProgramInterface, list[Variant]]:
        validation.check_dim_names(fields["dims"])
        dims = {
            name: Dim(name, as_int(maximum, 1), tuple(as_int(end, 1) for end in buckets))
            for name, (maximum, buckets) in fields["dims"].items()
        }
        inputs = {as_text(name): _read_port(x, dims) for name, x in fields["inputs"].items()}
        given = {size for port in inputs.values() for size in (*port.shape, port.size)}
        expect(given >= dims.keys(), "no input gives one of the dimensions")
        parameters = {as_text(name): nest for name, nest in fields["parameters"].items()}
        nested = nesting.port_names(parameters.values())
        expect(nested == list(inputs), "the parameters are not the inputs")
        count = len(fields["variants"])
        expect(0 < count <= validation.MAX_VARIANTS, "there are no graphs, or too many")
        variants = [self._read_variant(x, dims, inputs) for x in fields["variants"]]
        validation.check_array_sizes(x.graph for x in variants)
        results, batch = fields["results"], fields["batch"]
        expect(batch is None or batch in dims, "the batch is not a dimension")
        outputs = output_ports(results, variants)
        seed = fields.get("seed")
        is_seed = seed in parameters and inputs.get(seed) == Port(dtypes.int64, ())
        expect(seed is None or is_seed, "the seed is not an integer input")
        return ProgramInterface(inputs, outputs, dims, batch, parameters, results, seed), variants

    def _read_variant(self, fields: Any, dims: dict[str, Dim], inputs: dict[str, Port]) -> Variant:
        by_name = {name: as_int(fields["sample"][name], 1) for name in dims}
        sample = {bucket_of(dims[name], size): size for name, size in by_name.items()}
        sizes: dict[Any, Index] = {var.name: var.index for var in sample}
        graph = GraphDecoder(self._tensors, self._states, sizes).decode(fields["graph"])
        arrays = (port for port in inputs.values() if not port.size)
        wanted = [(port.dtype, tuple(sizes.get(n, n) for n in port.shape)) for port in arrays]
        expect([(x.dtype, x.shape) for x in graph.inputs] == wanted, "the inputs differ")
        margins = concrete(tuple(x for x, _ in graph.conditions if not depends_on_data(x)), sample)
        expect(min(margins, default=0) >= 0, "its own sizes break its conditions")
        return Variant(graph, sample)


def _read_port(fields: Any, dims: dict[str, Dim]) -> Port:
    """An array is `[dtype, shape]`, and an integer that gives a size is that dimension's name."""
    if isinstance(fields, str):
        return Port(dtypes.int64, (), dims[fields].name)
    dtype, shape = fields
    sizes = (dims[size].name if isinstance(size, str) else as_int(size) for size in shape)
    return Port(as_dtype(dtype), tuple(sizes))
