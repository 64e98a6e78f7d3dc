"""Reads a model's file, and its tensors: embedded, sparse, or in external data files."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import numpy_helper

from lumora.errors import LumoraError
from lumora.onnx.dtypes import NARROW_DTYPES, Array, dtype_from_code
from lumora.storage import map_file

_PAGE_BYTES = 4096  # A tensor that fits in one page gains nothing from being mapped.


def read_model(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise LumoraError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise LumoraError(f"{path} is not an ONNX model, or is damaged or cut short") from error
    if not model.graph.output or not model.opset_import:
        raise LumoraError(f"{path} is not a complete ONNX model: it has no outputs or no opset")
    return model


class TensorReader:
    """Converts a model's tensors to arrays. External data is mapped, and only from `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[str, Array] = {}

    def dense(self, tensor: onnx.TensorProto) -> Array:
        dtype, shape = dtype_from_code(tensor.data_type), tuple(tensor.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError(f"its shape is {shape}")
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            if dtype not in NARROW_DTYPES or "float8" in dtype.name:
                data = self._external_bytes(tensor, math.prod(shape) * dtype.itemsize)
                return data.view(dtype).reshape(shape)
            # Types under 8 bits are packed in the file, and the onnx package unpacks them.
            packed = self._external_bytes(tensor, None).tobytes()
            embedded = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=packed)
            return numpy_helper.to_array(embedded)
        except (ValueError, TypeError, OverflowError) as error:
            raise LumoraError(f"the tensor {tensor.name!r} is damaged: {error}") from error

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        try:
            array = np.zeros(tuple(tensor.dims), values.dtype)
            if indices.ndim == 1:
                array.flat[indices] = values
            else:
                array[tuple(indices.T)] = values
        except (ValueError, IndexError) as error:
            raise LumoraError(f"the tensor {tensor.values.name!r} is damaged: {error}") from error
        return array

    def _external_bytes(self, tensor: onnx.TensorProto, expected_bytes: int | None) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, start = fields.get("location", ""), int(fields.get("offset", 0))
        if location not in self._files:
            self._files[location] = self._map_file(location)
        file = self._files[location]
        default_length = len(file) - start if expected_bytes is None else expected_bytes
        length = int(fields.get("length", default_length))
        if min(start, length) < 0 or expected_bytes not in (None, length):
            raise ValueError(f"its offset {start} or length {length} in {location} is invalid")
        if start + length > len(file):
            raise LumoraError(
                f"{location} is cut short: it has {len(file)} bytes, and the tensor "
                f"{tensor.name!r} ends at {start + length}. Download it again"
            )
        data = file[start : start + length]
        # Tracing reads small tensors, such as shapes, and the file may be overwritten before then.
        return data.copy() if length <= _PAGE_BYTES else data

    def _map_file(self, location: str) -> Array:
        if self._folder is None:
            raise LumoraError(f"the model keeps data in {location!r}: load it by its path")
        path = (self._folder / location).resolve()
        is_inside = any(map(path.is_relative_to, _allowed_folders(self._folder.resolve())))
        if Path(location).is_absolute() or not is_inside:
            raise LumoraError(f"the external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise LumoraError(f"the external data {location!r} is missing from {self._folder}")
        try:
            return map_file(path)
        except OSError as error:
            raise LumoraError(f"cannot read {path}: {error.strerror}") from error


def _allowed_folders(folder: Path) -> list[Path]:
    # The Hugging Face cache keeps a snapshot's files as links into its repository's `blobs`.
    blobs = [above.parent / "blobs" for above in folder.parents if above.name == "snapshots"]
    return [folder, *blobs]
