"""Safetensors files as read-only views of mapped memory. No weight is read or copied here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.formats import StoredTensor, read_safetensors
from lumora.models.checkpoints.settings import damaged, missing


class Weights:
    """The tensors of a checkpoint, by name. `viewed` has those that a model has asked for."""

    is_narrowed = False  # Whether some are float32 in the checkpoint, but held in 16 bits here.

    def __init__(self, name: str, files: Mapping[Path, list[str] | None]) -> None:
        """`files` gives the tensors that an index places in each file, or None for all of them."""
        self._name = name
        self.viewed: dict[str, NDArray[Any]] = {}
        self._stored: dict[str, tuple[Path, StoredTensor]] = {}
        for path, indexed in files.items():
            found = _read_tensors(path)
            for tensor in found if indexed is None else indexed:
                if tensor not in found:
                    raise damaged(path, f"it lacks {tensor}, which the index places there")
                self._stored[tensor] = path, found[tensor]

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, (_, stored) in self._stored.items()}

    def raw(self) -> dict[str, NDArray[Any]]:
        """The bytes of each tensor, whatever its data type."""
        return {name: stored.data for name, (_, stored) in self._stored.items()}

    def view(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A tensor in its stored data type. It must have the shape that the config implies."""
        remedy = "take the weights and config.json from the same model"
        if name not in self._stored:
            raise LumoraError(f"{self._name} lacks the tensor {name}: {remedy}")
        path, stored = self._stored[name]
        if stored.dtype not in ("BF16", "F16", "F32"):
            raise LumoraError(
                f"{path}: {name} is stored as {stored.dtype}, which is not implemented: "
                "choose a checkpoint in bfloat16, float16 or float32"
            )
        if stored.shape != shape:
            raise LumoraError(
                f"{path}: {name} has the shape {stored.shape}, but config.json implies {shape}: "
                f"{remedy}"
            )
        self.viewed[name] = stored.array()
        return self.viewed[name]

    def refuse_unread(self) -> None:
        """GGUF and `.lumora` files raise here for an unused tensor. A checkpoint does not."""


def _read_tensors(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        raise missing(path)
    try:
        return read_safetensors(path).tensors
    except ValueError as error:
        raise damaged(path, error) from error
