"""Reads a `.pt2` file as data: its JSON graph and plain tensors, never pickles or compiled code.

`torch.export.load` can run code from the file. Here the graph is instead replayed as a module
(`replay.py`), which is exported again.
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch._export.serde.schema import SCHEMA_VERSION

from lumora.errors import LumoraError
from lumora.torch import capture, replay
from lumora.torch.capture import CapturedProgram, StaticArgument
from lumora.torch.guards import parse_guards

# JSON of the wrong form fails in any of these ways.
_DAMAGE_ERRORS = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, StopIteration),
    *(TypeError, ValueError, zipfile.BadZipFile),
)


def read(path: Path) -> CapturedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            return _capture(_Pt2Archive(archive, path))
    except LumoraError:
        raise
    except OSError as error:
        raise LumoraError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE_ERRORS as error:
        problem = "is not a .pt2 file, or is damaged or cut short"
        raise LumoraError(f"{path} {problem}: write it with torch.export.save") from error


class _Pt2Archive:
    """The members of the ZIP file. `program` is the JSON of the exported program."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self._archive, self._path = archive, path
        self._members = {x.filename.partition("/")[2]: x for x in archive.infolist()}
        self._storage = cache(self._read_storage)  # Tied weights share one.
        needed = ["models/model.json", "data/weights/model_weights_config.json"]
        if not all(name in self._members for name in needed):
            is_compiled = any(name.startswith("data/aotinductor/") for name in self._members)
            has = "compiled code, which is never loaded" if is_compiled else "no exported program"
            raise self.refusal(f"holds {has}, or is cut short, or is of an older, pickled form")
        self.program = self._json(needed[0])
        if (version := self.program["schema_version"]["major"]) != SCHEMA_VERSION[0]:
            raise self.refusal(f"has version {int(version)} of the schema, not {SCHEMA_VERSION[0]}")
        self._payloads: dict[str, Any] = {}
        for folder in ("constants", "weights"):
            config = self._json(f"data/{folder}/model_{folder}_config.json")["config"]
            self._payloads |= {name: (folder, payload) for name, payload in config.items()}

    def refusal(self, problem: str) -> LumoraError:
        advice = "save it with this PyTorch's torch.export.save, or give the model to lumora.export"
        return LumoraError(f"{self._path} {problem}: {advice}")

    def tensor(self, name: str) -> torch.Tensor:
        folder, payload = self._payloads[name]
        if payload["use_pickle"]:
            problem = f"keeps {name!r} as a pickle, which could run code and is never read"
            raise LumoraError(f"{self._path} {problem}: export the model with plain tensors")
        meta = payload["tensor_meta"]
        dtype = replay.DTYPES_BY_CODE[meta["dtype"]]
        shape, strides = ([int(n["as_int"]) for n in meta[key]] for key in ("sizes", "strides"))
        if 0 in shape:
            return torch.zeros(shape, dtype=dtype)
        flat = self._storage(f"data/{folder}/{payload['path_name']}").view(dtype)
        return flat.as_strided(shape, strides, int(meta["storage_offset"]["as_int"]))

    def _read_storage(self, name: str) -> torch.Tensor:
        if not (data := bytearray(self._bytes(name))):
            raise self.refusal("was saved without the values of its weights")
        return torch.frombuffer(data, dtype=torch.uint8)

    def _json(self, name: str) -> Any:
        return json.loads(self._bytes(name))

    def _bytes(self, name: str) -> bytes:
        # PyTorch compresses nothing, and a small file could otherwise unpack to any size.
        if self._members[name].compress_type != zipfile.ZIP_STORED:
            raise self.refusal("has been compressed")
        return self._archive.read(self._members[name])


def _capture(archive: _Pt2Archive) -> CapturedProgram:
    module = archive.program["graph_module"]
    if unknown := replay.unknown_operations(module["graph"]):
        names = ", ".join(x if x.isprintable() else repr(x) for x in sorted(unknown))
        raise LumoraError(f"Lumora cannot export {names}: write the model another way")
    graph, leaves = _read_signature(archive, module)
    metas = graph.user_tensors
    dynamic_axes = [[i for i, n in enumerate(x["sizes"]) if "as_int" not in n] for x in metas]
    example_call: Any = tuple(map(_example, metas)), {}
    replayed = capture.export_module(replay.ReplayModule(graph), example_call, dynamic_axes)
    for node in replayed.program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It shows the replay, and not the user's lines.
    call, fields = module["module_call_graph"][0]["signature"], module["treespec_namedtuple_fields"]
    args_and_kwargs = _unflatten(json.loads(call["in_spec"])[1], iter(leaves), fields)
    inputs = capture.by_name(args_and_kwargs, call["forward_arg_names"])
    outputs = _unflatten(json.loads(call["out_spec"])[1], count(), fields)
    examples = capture.input_examples(replayed.program)
    guards = parse_guards(archive.program.get("guards_code", []), inputs, examples)
    return CapturedProgram(replayed.program, inputs, outputs, [*replayed.size_guards, *guards])


def _read_signature(archive: _Pt2Archive, module: Any) -> tuple[replay.SerializedGraph, list[Any]]:
    """The graph to replay, and each flat argument: a tensor's position, or a `StaticArgument`."""
    graph = replay.SerializedGraph(module["graph"], archive.program["range_constraints"])
    positions: dict[str, int] = {}  # Of the inputs that a result may overwrite.
    leaves: list[int | StaticArgument] = []
    for position, spec in enumerate(module["signature"]["input_specs"]):
        ((kind, fields),) = spec.items()
        if kind in ("parameter", "buffer", "tensor_constant"):
            name = fields[f"{kind}_name"]
            graph.constants[position], positions[name] = archive.tensor(name), position
        elif kind == "constant_input":
            graph.constants[position] = replay.decode_argument(fields["value"], {})
            leaves.append(StaticArgument(graph.constants[position]))
        elif kind == "user_input" and "as_tensor" in fields["arg"]:
            name = fields["arg"]["as_tensor"]["name"]
            positions[f"input {name}"] = position
            leaves.append(len(graph.user_tensors))
            graph.user_tensors.append(graph.json["tensor_values"][name])
        else:
            raise LumoraError(f"Lumora cannot export an input of the kind {kind!r}: pass a tensor")
    for position, spec in enumerate(module["signature"]["output_specs"]):
        ((kind, fields),) = spec.items()
        if kind in ("buffer_mutation", "parameter_mutation"):
            graph.mutations[position] = positions[fields[kind.replace("mutation", "name")]]
        elif kind == "user_input_mutation":
            graph.mutations[position] = positions[f"input {fields['user_input_name']}"]
        elif kind != "user_output":
            raise LumoraError(f"Lumora cannot export a result of the kind {kind!r}")
    return graph, leaves


def _example(meta: Mapping[str, Any]) -> torch.Tensor:
    """An uninitialised tensor to trace with. PyTorch would specialise a dynamic size of 1."""
    sizes = [
        int(n["as_int"]) if "as_int" in n else max(int(n["as_expr"]["hint"]["as_int"]), 2)
        for n in meta["sizes"]
    ]
    return torch.empty(sizes, dtype=replay.DTYPES_BY_CODE[meta["dtype"]])


def _unflatten(spec: Mapping[str, Any], leaves: Iterator[Any], fields: Mapping[str, Any]) -> Any:
    """Builds the tree of a serialised `TreeSpec` from plain containers, so no class is imported."""
    if spec["type"] is None:
        return next(leaves)
    children = [_unflatten(x, leaves, fields) for x in spec["children_spec"]]
    context = spec["context"]
    if spec["type"] == "collections.namedtuple":
        context = fields[context]["field_names"]
    elif spec["type"] == "collections.defaultdict":
        context = context["dict_context"]
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    return capture.plain_container(context, children, spec["type"] == "builtins.list")
