"""A `.lumora` file, read as if it were a checkpoint's folder. Nothing is unpacked to disk.

The library builds the model again from the file's config and named weights, so an old file gains
from every later improvement. The graph `main` shares those weights, and needs no library.
"""

from collections.abc import Mapping
from pathlib import Path, PosixPath
from typing import Any

from lumora.errors import LumoraError
from lumora.formats import Archive
from lumora.models.architectures import families
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.kinds import FILE_LAYOUT
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import LowRank
from lumora.models.packed.weights import PackedWeights
from lumora.models.source import Signature, Source


class PackedSource(Source):
    def __init__(self, archive: Archive) -> None:
        self.name, self.is_remote, self._archive = str(archive.path), False, archive
        if archive.kind == "function":
            raise LumoraError(f"{self.name} holds a function, not a model: use `lumora run`")
        settings = Settings(archive.path, archive.settings)
        is_known = any(archive.kind == family.kind.name for family in families.FAMILIES.values())
        if not is_known or settings.size("layout") > FILE_LAYOUT:
            raise LumoraError(f"{self.name} holds a model of a later release: upgrade Lumora")
        self.folder = _folder(archive.path, archive.files)
        self.defaults = settings.section("defaults")
        self._weights = PackedWeights(archive.path, archive.weights, settings)
        self.is_quantized = self._weights.is_quantized
        found = families.kind_of(self.config).name
        self._weights.expect(found == archive.kind, f"it is marked as {archive.kind}, not {found}")

    def side_files(self) -> dict[str, bytes]:
        return self._archive.files

    def fetch(self, *files: str) -> None:
        """There is nothing to download."""

    def weights(self, name: str = "") -> Weights:
        return self._weights

    def tensors(self, config: DecoderConfig) -> dict[str, Any]:
        tensors = {name: self._weights.view(name, shape) for name, shape in config.shapes()}
        for name, x in tensors.items():
            is_plain = hasattr(x, "dtype")
            self._weights.expect(is_plain or config.may_quantize(name), f"{name} is quantised")
        return tensors

    def adapter(self, config: DecoderConfig) -> dict[str, LowRank]:
        return self._weights.adapter(config)

    def check_signature(self, signature: Signature) -> None:
        main = self._archive.function(device="reference")
        found = {name: x.shape for name, x in (main.inputs | main.outputs).items()}
        # An output shows a dimension that can only be 1 as that number.
        ones: dict[int | str, int] = {name: 1 for name, x in main.dims.items() if x.max == 1}
        for name, shape in signature.items():
            allowed = shape, tuple(ones.get(size, size) for size in shape)
            problem = f"the graph's {name} is {found.get(name, 'missing')}, not {shape}"
            self._weights.expect(found.get(name) in allowed, problem)

    def check_all_read(self) -> None:
        self._weights.refuse_unread()


def _folder(path: Path, files: Mapping[str, bytes]) -> Path:
    """A folder whose paths, such as `model.lumora/config.json`, read `files` from memory."""

    class PackedPath(PosixPath):
        def is_file(self, **options: Any) -> bool:
            return self.relative_to(path).as_posix() in files

        exists = is_file

        def read_bytes(self) -> bytes:
            return files[self.relative_to(path).as_posix()]

    return PackedPath(path)
