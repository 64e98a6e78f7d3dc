"""A `.pt2` file, read as data: its JSON and its plain tensors, and no pickle or compiled code."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._export.serde.schema import SCHEMA_VERSION

from lumora.errors import LumoraError
from lumora.torch.captured import Captured, Setting, arguments, container, examples, traced
from lumora.torch.guards import conditions, parse
from lumora.torch.replay import DTYPES, Replay, unknown_operations, value_of

_HELD = ("parameter", "buffer", "tensor_constant")
_MUTATIONS = ("buffer_mutation", "parameter_mutation")
_DAMAGED = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, StopIteration),
    *(TypeError, ValueError, zipfile.BadZipFile),
)


def read(path: Path) -> Captured:
    try:
        with zipfile.ZipFile(path) as archive:
            return _capture(_Package(archive, path))
    except LumoraError:
        raise
    except OSError as error:
        raise LumoraError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGED as error:
        problem = "is not a .pt2 file, or is damaged or cut short"
        raise LumoraError(f"{path} {problem}: write it with torch.export.save") from error


class _Package:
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
        self._payloads = {
            name: (folder, payload)
            for folder in ("constants", "weights")
            for name, payload in self._json(f"data/{folder}/model_{folder}_config.json")[
                "config"
            ].items()
        }

    def refusal(self, problem: str) -> LumoraError:
        way = "save it with this PyTorch's torch.export.save, or give the model to lumora.export"
        return LumoraError(f"{self._path} {problem}: {way}")

    def tensor(self, name: str) -> torch.Tensor:
        folder, payload = self._payloads[name]
        if payload["use_pickle"]:
            problem = f"keeps {name!r} as a pickle, which could run code and is never read"
            raise LumoraError(f"{self._path} {problem}: export the model with plain tensors")
        facts = payload["tensor_meta"]
        shape, strides = ([int(n["as_int"]) for n in facts[key]] for key in ("sizes", "strides"))
        if 0 in shape:
            return torch.zeros(shape, dtype=DTYPES[facts["dtype"]])
        flat = self._storage(f"data/{folder}/{payload['path_name']}").view(DTYPES[facts["dtype"]])
        return flat.as_strided(shape, strides, int(facts["storage_offset"]["as_int"]))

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


def _capture(package: _Package) -> Captured:
    module = package.program["graph_module"]
    graph, specs = module["graph"], module["signature"]
    if unknown := unknown_operations(graph):
        listed = ", ".join(x if x.isprintable() else repr(x) for x in sorted(unknown))
        raise LumoraError(f"Lumora cannot export {listed}: write the model another way")
    held: dict[int, Any] = {}
    positions: dict[str, int] = {}
    declared: list[Any] = []
    leaves: list[int | Setting] = []
    for position, spec in enumerate(specs["input_specs"]):
        ((kind, facts),) = spec.items()
        if kind in _HELD:
            name = facts[f"{kind}_name"]
            held[position], positions[name] = package.tensor(name), position
        elif kind == "constant_input":
            held[position] = value_of(facts["value"], {})
            leaves.append(Setting(held[position]))
        elif kind == "user_input" and "as_tensor" in facts["arg"]:
            name = facts["arg"]["as_tensor"]["name"]
            positions[f"input {name}"] = position
            leaves.append(len(declared))
            declared.append(graph["tensor_values"][name])
        else:
            raise LumoraError(f"Lumora cannot export an input that is no tensor, but a {kind!r}")
    written: dict[int, int] = {}
    for position, spec in enumerate(specs["output_specs"]):
        ((kind, facts),) = spec.items()
        if kind in _MUTATIONS:
            written[position] = positions[facts[kind.replace("mutation", "name")]]
        elif kind == "user_input_mutation":
            written[position] = positions[f"input {facts['user_input_name']}"]
        elif kind != "user_output":
            raise LumoraError(f"Lumora cannot export a result that is a {kind!r}")
    shapes = [[_size(n) for n in facts["sizes"]] for facts in declared]
    ranges = {
        sympy.Symbol(name, positive=True, integer=True): tuple(
            None if ends[key] is None else int(ends[key]) for key in ("min_val", "max_val")
        )
        for name, ends in package.program["range_constraints"].items()
    }
    replay = Replay(graph, held, written, shapes, ranges)  # type: ignore[arg-type]
    open_axes = [[axis for axis, n in enumerate(shape) if n.free_symbols] for shape in shapes]
    found = traced(replay, (tuple(map(_example, declared)), {}), open_axes)
    for node in found.program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It shows the replay, and not the user's lines.
    call, fields = module["module_call_graph"][0]["signature"], module["treespec_namedtuple_fields"]
    nested = _nest(json.loads(call["in_spec"])[1], iter(leaves), fields)
    inputs = arguments(nested, call["forward_arg_names"])
    outputs = _nest(json.loads(call["out_spec"])[1], count(), fields)
    assumed = conditions(package.program.get("guards_code", []), inputs, examples(found.program))
    return Captured(found.program, inputs, outputs, [*found.conditions, *assumed])


def _size(size: Mapping[str, Any]) -> Any:
    if "as_int" in size:
        return sympy.Integer(int(size["as_int"]))
    return parse(size["as_expr"]["expr_str"])


def _example(facts: Mapping[str, Any]) -> torch.Tensor:
    """Its memory is never touched."""
    sizes = [
        int(n["as_int"]) if "as_int" in n else max(int(n["as_expr"]["hint"]["as_int"]), 2)
        for n in facts["sizes"]
    ]
    return torch.empty(sizes, dtype=DTYPES[facts["dtype"]])


def _nest(spec: Mapping[str, Any], leaves: Iterator[Any], fields: Mapping[str, Any]) -> Any:
    """No class is looked up, so a model's own containers need not be installed."""
    if spec["type"] is None:
        return next(leaves)
    children, context = [_nest(x, leaves, fields) for x in spec["children_spec"]], spec["context"]
    if spec["type"] == "collections.namedtuple":
        context = fields[context]["field_names"]
    elif spec["type"] == "collections.defaultdict":
        context = context["dict_context"]
    elif isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    return container(context, children, spec["type"] == "builtins.list")
