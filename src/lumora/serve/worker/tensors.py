"""Decodes and encodes the Open Inference Protocol's bodies: JSON, then any binary tensor data."""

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
from lumora.serve.errors import ApiError
from lumora.serve.limits import MAX_REQUEST_BYTES, MIB
from lumora.serve.parsing import parse
from lumora.serve.worker.handler import JSON_HEADERS

_UNSUPPORTED_PARAMETERS = ("classification", "shared_memory_region", "sequence_id")
_MAX_SHAPE_PRODUCT = 2**48  # NumPy rejects a huge shape even if one of its sizes is zero.


class _WithParameters(BaseModel, strict=True):
    parameters: dict[str, Any] | None = None

    def parameter(self, name: str, default: Any = None) -> Any:
        return (self.parameters or {}).get(name, default)


class _RequestedOutput(_WithParameters):
    name: str


class _InferInput(_WithParameters):
    name: str
    shape: Annotated[list[Annotated[int, Field(ge=0, lt=2**40)]], Field(max_length=32)]
    datatype: str
    data: Any = None


class InferRequest(_WithParameters):
    id: str | None = None
    inputs: Annotated[list[_InferInput], Field(fail_fast=True)]
    outputs: Annotated[list[_RequestedOutput], Field(fail_fast=True)] | None = None


def _datatype(dtype: np.dtype[Any]) -> str:
    """The protocol's name for a type, such as FP32 or BF16."""
    return dtype.name.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP")


def tensor_metadata(ports: Mapping[str, Port]) -> list[dict[str, Any]]:
    """The names, types and shapes of inputs or outputs, with -1 for a dynamic size."""
    return [
        {"name": name, "datatype": _datatype(port.dtype)}
        | {"shape": [size if isinstance(size, int) else -1 for size in port.shape]}
        for name, port in ports.items()
    ]


def decode(
    body: bytes, fields: Mapping[str, Any], ports: Mapping[str, Port]
) -> tuple[InferRequest, dict[str, NDArray[Any]]]:
    """Return the request and its input arrays. `fields` has the values of its HTTP headers."""
    body = _decompress(body, fields["encoding"])
    length = fields["json_size"] or str(len(body))
    if not (length.isascii() and length.isdigit() and len(length) < 20) or int(length) > len(body):
        raise LumoraError("Inference-Header-Content-Length must be a length within the body")
    offset = int(length)  # Where the next binary tensor starts.
    request, arrays = parse(InferRequest, body[:offset]), {}
    for part in (request, *request.inputs, *(request.outputs or ())):
        if unsupported := [name for name in _UNSUPPORTED_PARAMETERS if part.parameter(name)]:
            raise LumoraError(f"the parameter {unsupported[0]} is not implemented: leave it out")
    for tensor in request.inputs:
        label = f"the input {tensor.name[:80]!r}"
        if tensor.name not in ports or tensor.name in arrays:
            problem = "is given twice" if tensor.name in arrays else "is unknown"
            raise LumoraError(f"{label} {problem}: the model takes {', '.join(ports)}")
        dtype, size = ports[tensor.name].dtype, tensor.parameter("binary_data_size")
        if tensor.datatype != _datatype(dtype):
            raise LumoraError(f"{label} must be {_datatype(dtype)}, not {tensor.datatype[:20]!r}")
        if size is None:
            flat = _from_json(label, tensor.data, dtype)
        else:
            flat = _from_bytes(label, memoryview(body)[offset:], size, dtype)
            offset += size
        is_too_large = prod(filter(None, tensor.shape)) >= _MAX_SHAPE_PRODUCT
        if flat.size != prod(tensor.shape) or is_too_large:
            raise LumoraError(f"{label} has {flat.size} elements, but the shape {tensor.shape}")
        arrays[tensor.name] = flat.reshape(tensor.shape)
        tensor.data = None  # The Python lists need not stay in memory while the request waits.
    if offset != len(body):
        raise LumoraError(f"the body has {len(body) - offset} bytes more than its inputs take")
    return request, arrays


def encode(
    request: InferRequest, results: Mapping[str, NDArray[Any]], model: str, version: int
) -> tuple[bytes, dict[str, str]]:
    """Return the response's body and headers."""
    outputs, binary_data = list[dict[str, Any]](), []
    for output in request.outputs or [_RequestedOutput(name=name) for name in results]:
        array = results[output.name]
        outputs.append(dict(name=output.name, datatype=_datatype(array.dtype), shape=array.shape))
        if output.parameter("binary_data", request.parameter("binary_data_output")):
            binary_data.append(array.tobytes())
            outputs[-1]["parameters"] = {"binary_data_size": array.nbytes}
        else:
            outputs[-1]["data"] = array.ravel().tolist()
    response = {"model_name": model, "model_version": str(version), "outputs": outputs}
    text = to_json(response if request.id is None else response | {"id": request.id})
    if not binary_data:
        return text, JSON_HEADERS
    length = {"inference-header-content-length": str(len(text))}
    return b"".join([text, *binary_data]), {"content-type": "application/octet-stream", **length}


def _decompress(body: bytes, encoding: str | None) -> bytes:
    if encoding in (None, "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise ApiError(415, "the Content-Encoding must be gzip or deflate")
    decompressor = zlib.decompressobj(zlib.MAX_WBITS + 32)  # Adding 32 accepts either header.
    try:
        body = decompressor.decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise LumoraError(f"the body is not valid {encoding}: {error}") from error
    if len(body) > MAX_REQUEST_BYTES:
        raise ApiError(413, f"the body decompresses to over {MAX_REQUEST_BYTES // MIB} MiB")
    if not decompressor.eof:
        raise LumoraError(f"the body's {encoding} stream is truncated")
    return body


def _from_bytes(label: str, data: memoryview, size: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat array from the first `size` bytes of `data`."""
    if type(size) is not int or not 0 <= size <= len(data) or size % dtype.itemsize:
        raise LumoraError(f"{label} has a binary_data_size that does not fit its type or the body")
    if dtype.kind == "b":  # Generated code assumes that a boolean is exactly 0 or 1.
        return np.frombuffer(data[:size], np.uint8) != 0
    return np.frombuffer(data[:size], dtype).copy()  # The copy is aligned.


def _from_json(label: str, data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat array from nested lists. Unlike NumPy, it converts no value of the wrong type."""
    if data is None:
        raise LumoraError(f"{label} has no data")
    flat = data if isinstance(data, list) else [data]
    while (types := set(map(type, flat))) == {list}:
        if len(set(map(len, flat))) > 1:
            raise LumoraError(f"{label} has rows of different lengths")
        flat = list(chain.from_iterable(flat))
    is_float = dtype.kind not in "biu"
    exact_type: type = bool if dtype.kind == "b" else int
    if not types <= ({int, float} if is_float else {exact_type}):
        raise LumoraError(f"{label} has data that is not all {_datatype(dtype)}")
    try:
        with np.errstate(over="raise"):
            return np.array(flat, np.float64 if is_float else dtype).astype(dtype)
    except (OverflowError, FloatingPointError) as error:
        raise LumoraError(f"{label} has a value outside the range of {_datatype(dtype)}") from error
