"""The Open Inference Protocol's bodies: JSON, with any binary tensors after it."""

import zlib
from collections.abc import Mapping
from itertools import chain
from math import prod
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from pydantic_core import to_json

from lumora.errors import LumoraError
from lumora.formats import Port
from lumora.serve.parsing import parse
from lumora.serve.refusals import RefusalError
from lumora.serve.settings import MIB, MOST_REQUEST_BYTES

_NOT_IMPLEMENTED = ("classification", "shared_memory_region", "sequence_id")


class _Output(BaseModel, strict=True):
    name: str
    parameters: dict[str, Any] | None = None

    def parameter(self, name: str, default: Any = None) -> Any:
        return (self.parameters or {}).get(name, default)


class _Input(_Output):
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=2**40)]], Field(max_length=32)]
    datatype: str
    data: Any = None


class Request(BaseModel, strict=True):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: Annotated[list[_Input], Field(fail_fast=True)]
    outputs: Annotated[list[_Output], Field(fail_fast=True)] | None = None


def datatype(dtype: np.dtype[Any]) -> str:
    return dtype.name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")


def described(ports: Mapping[str, Port]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": datatype(x.dtype)}
        | {"shape": [n if isinstance(n, int) else -1 for n in x.shape]}
        for name, x in ports.items()
    ]


def decode(
    body: bytes, fields: Mapping[str, Any], ports: Mapping[str, Port]
) -> tuple[Request, dict[str, NDArray[Any]]]:
    body, length = _inflated(body, fields["encoding"]), fields["json_bytes"] or ""
    is_number = length.isascii() and length.isdigit() and len(length) < 20
    if length and not (is_number and int(length) <= len(body)):
        raise LumoraError("Inference-Header-Content-Length must be a length within the body")
    offset = int(length) if length else len(body)
    request, arrays = parse(Request, body[:offset]), {}
    parts = [*request.inputs, *(request.outputs or ())]
    for parameters in (request.parameters, *(x.parameters for x in parts)):
        if refused := [name for name in _NOT_IMPLEMENTED if (parameters or {}).get(name)]:
            raise LumoraError(f"the parameter {refused[0]} is not implemented: leave it out")
    for given in request.inputs:
        label = f"the input {given.name[:80]!r}"
        if given.name not in ports or given.name in arrays:
            problem = "is given twice" if given.name in arrays else "is unknown"
            raise LumoraError(f"{label} {problem}: the model takes {', '.join(ports)}")
        if given.datatype != datatype(dtype := ports[given.name].dtype):
            raise LumoraError(f"{label} must be {datatype(dtype)}, not {given.datatype[:20]!r}")
        if (size := given.parameter("binary_data_size")) is None:
            flat = _from_json(label, given.data, dtype)
        else:
            flat, offset = _from_bytes(label, body, offset, size, dtype), offset + size
        if flat.size != prod(given.shape) or prod(n or 1 for n in given.shape) >= 2**48:
            raise LumoraError(f"{label} has {flat.size} elements, and the shape {given.shape}")
        arrays[given.name], given.data = flat.reshape(given.shape), None
    if offset != len(body):
        raise LumoraError(f"the body has {len(body) - offset} bytes more than its inputs take")
    return request, arrays


def encode(
    request: Request, results: Mapping[str, NDArray[Any]], name: str, version: int
) -> tuple[bytes, dict[str, str]]:
    """A response's body and headers."""
    is_binary, outputs, pieces = (request.parameters or {}).get("binary_data_output"), [], []
    for wanted in request.outputs or [_Output(name=name) for name in results]:
        x = results[wanted.name]
        output: dict[str, Any] = dict(name=wanted.name, datatype=datatype(x.dtype), shape=x.shape)
        if wanted.parameter("binary_data", is_binary):
            pieces.append(x.tobytes())
            output["parameters"] = {"binary_data_size": x.nbytes}
        else:
            output["data"] = x.ravel().tolist()
        outputs.append(output)
    response = {"model_name": name, "model_version": str(version), "outputs": outputs}
    text = to_json(response if request.id is None else response | {"id": request.id})
    if not pieces:
        return text, {"content-type": "application/json"}
    headers = {"content-type": "application/octet-stream"}
    return b"".join([text, *pieces]), headers | {"inference-header-content-length": str(len(text))}


def _inflated(body: bytes, encoding: str | None) -> bytes:
    if encoding in (None, "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise RefusalError(415, "the Content-Encoding must be gzip or deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS + 32)  # Either header.
    try:
        body = inflater.decompress(body, MOST_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise LumoraError(f"the body is not valid {encoding}: {error}") from error
    if len(body) > MOST_REQUEST_BYTES:
        raise RefusalError(413, f"the body unpacks to over {MOST_REQUEST_BYTES // MIB} MiB")
    if not inflater.eof:
        raise LumoraError(f"the body's {encoding} stream is cut short")
    return body


def _from_bytes(label: str, body: bytes, at: int, size: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if type(size) is not int or not 0 <= size <= len(body) - at or size % dtype.itemsize:
        raise LumoraError(f"{label} has a binary_data_size that does not fit its type or the body")
    if dtype.kind == "b":  # Generated code takes a boolean to be exactly 0 or 1.
        return np.frombuffer(body, np.uint8, size, at) != 0
    return np.frombuffer(body, dtype, size // dtype.itemsize, at).copy()  # The copy is aligned.


def _from_json(label: str, data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if data is None:
        raise LumoraError(f"{label} has no data")
    flat = data if isinstance(data, list) else [data]
    while (kinds := set(map(type, flat))) == {list}:
        if len(set(map(len, flat))) > 1:
            raise LumoraError(f"{label} has rows of different lengths")
        flat = list(chain.from_iterable(flat))
    allowed: set[type] = {bool} if dtype.kind == "b" else {int}
    if not kinds <= (allowed if dtype.kind in "biu" else {int, float}):
        raise LumoraError(f"{label} has data that is not all {datatype(dtype)}")
    try:
        with np.errstate(over="raise"):
            return np.array(flat, dtype if dtype.kind in "biu" else np.float64).astype(dtype)
    except (OverflowError, FloatingPointError) as error:
        raise LumoraError(f"{label} has a number outside the range of {datatype(dtype)}") from error
