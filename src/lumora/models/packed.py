"""A library model in a `.lumora` file, read as if it were a checkpoint's folder, in place.

The library builds the model again from the file's config and named weights, so an old file gains
from every later improvement. The graph `main` shares those weights, and needs no library.

A language model's names are those of `DecoderConfig.shapes`, whatever its checkpoint called them.
A quantised matrix is stored as it runs, as `NAME.codes`, `NAME.scales` and so on. A layer's experts
are stacked, such as `LAYER.experts.up_proj.weight`, in the order of `LAYER.experts.places`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.formats import Archive
from lumora.models.architectures import families
from lumora.models.architectures.mixtral import EXPERT_WEIGHT, Mixtral
from lumora.models.checkpoints.memory_folder import memory_folder
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.gguf.blocks import BlockQuantized
from lumora.models.kinds import FILE_LAYOUT, KINDS
from lumora.models.layers.config import DecoderConfig
from lumora.models.layers.decoder import Decoder, LowRank
from lumora.models.layers.quantized import BLOCK, Layout, Quantized
from lumora.models.layers.stacking import arrays_of
from lumora.models.source import Signature, Source

Arrays = dict[str, NDArray[Any]]
Shape = tuple[int, ...]
_FLOATS = (lm.bfloat16, lm.float16, lm.float32)
_BLOCK_SIZES = {2: 16, 3: 32, 4: 32, 5: 32, 6: 16}  # By the bits of a code.
_SUPER_BLOCK = 256  # Weights that share a float16 scale in GGUF's K formats.


class PackedSource(Source):
    def __init__(self, archive: Archive) -> None:
        self.name, self.is_remote, self._archive = str(archive.path), False, archive
        if archive.kind == "function":
            raise LumoraError(f"{self.name} holds a function, not a model: use `lumora run`")
        settings = Settings(archive.path, archive.settings)
        is_known = any(archive.kind == kind.name for kind in KINDS)
        if not is_known or settings.size("layout") > FILE_LAYOUT:
            raise LumoraError(f"{self.name} holds a model of a later release: upgrade Lumora")
        self.folder = memory_folder(archive.path, archive.files)
        self.defaults = settings.section("defaults")
        self._weights = _PackedWeights(archive.path, archive.weights, settings)
        self.is_quantized = any(name.endswith(".codes") for name in archive.weights)
        self.archive = archive if "definition" in archive.programs else None
        found = families.kind_of(self).name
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
        self._weights.refuse_unread()  # The adapter, if there is one, has been read before.
        return tensors

    def adapter(self, config: DecoderConfig) -> dict[str, LowRank]:
        return self._weights.adapter(config)

    def check_signature(self, signature: Signature) -> None:
        main = self._archive.function(device="reference")
        found = {name: x.shape for name, x in (main.inputs | main.outputs).items()}
        # A dimension whose maximum is 1 appears as 1 in an output's shape, not by its name.
        ones: dict[int | str, int] = {name: 1 for name, x in main.dims.items() if x.max == 1}
        for name, shape in signature.items():
            allowed = shape, tuple(ones.get(size, size) for size in shape)
            problem = f"the graph's {name} is {found.get(name, 'missing')}, not {shape}"
            self._weights.expect(found.get(name) in allowed, problem)


class _ExpertIndex(NamedTuple):
    position: int
    num_experts: int


def pack(network: Decoder) -> tuple[Arrays, dict[str, Any]]:
    """The named arrays, and the settings that say how to read them."""
    arrays: Arrays = {}
    blocks = {}

    def add(name: str, matrix: Any, parts: Arrays) -> None:
        arrays.update({f"{name}.{part}" if part else name: x for part, x in parts.items()})
        if isinstance(matrix, BlockQuantized):
            blocks[name] = {"bits": matrix.bits, "zero": matrix.zero}

    for name, x in network.weights.items():
        if not (isinstance(network, Mixtral) and EXPERT_WEIGHT.fullmatch(name)):
            add(name, x, arrays_of(x))
    experts = network.experts if isinstance(network, Mixtral) else {}
    for mlp, (stack_indices, stacks) in experts.items():
        arrays[f"{mlp}.experts.places"] = stack_indices
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            first = network.weights[f"{mlp}.experts.0.{part}_proj.weight"]
            add(f"{mlp}.experts.{part}_proj.weight", first, stack.arrays)
    for module, (a, b, _) in network.adapter.items():
        arrays |= {f"{module}.lora_a": np.asarray(a), f"{module}.lora_b": np.asarray(b)}
    scales = {module: x.scale for module, x in network.adapter.items()}
    return arrays, {"blocks": blocks, "adapter": scales}


class _PackedWeights(Weights):
    """The inverse of `pack`. The file is untrusted, so every shape and data type is checked."""

    def __init__(self, path: Path, arrays: Mapping[str, NDArray[Any]], settings: Settings) -> None:
        self._path, self._arrays, self._settings = path, arrays, settings
        self._unread = set(arrays)
        self._matrices: dict[tuple[Any, ...], Quantized | BlockQuantized] = {}
        self.viewed = {}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def view(self, name: str, shape: Shape) -> Any:
        """An array, or a quantised matrix."""
        expert = None
        if (match := EXPERT_WEIGHT.fullmatch(name)) and f"{match[1]}.places" in self:
            experts, number, projection = match.groups()
            name = f"{experts}.{projection}_proj.weight"
            expert = self._find_expert(experts, int(number))
        if f"{name}.codes" in self._arrays:
            return self._quantized(name, shape, expert)
        self.viewed[name] = self._array(name, shape, _FLOATS, expert)
        return self.viewed[name]

    def adapter(self, config: DecoderConfig) -> dict[str, LowRank]:
        scales, adapter = self._settings.section("adapter"), {}
        projections = config.projections() if scales.values else {}
        for module, scale in scales.values.items():
            self.expect(module in projections, f"there is no {module!r:.80} to adapt")
            scales.expect(type(scale) in (int, float), module, "a number")
            (outputs, inputs), rank = projections[module], self._shape(f"{module}.lora_a")[:1]
            a = self._array(f"{module}.lora_a", (*rank, inputs), (lm.float32,))
            b = self._array(f"{module}.lora_b", (outputs, *rank), (lm.float32,))
            adapter[module] = LowRank(a, b, scale)
        return adapter

    def refuse_unread(self) -> None:
        self.expect(not self._unread, f"nothing reads {min(self._unread, default='')}")

    def expect(self, is_valid: bool, problem: str) -> None:
        if not is_valid:
            raise LumoraError(
                f"{self._path} has settings that do not fit its graph and weights ({problem}): "
                "export it again"
            )

    def _shape(self, name: str) -> Shape:
        self.expect(name in self._arrays, f"{name} is missing")
        return self._arrays[name].shape

    def _array(
        self, name: str, shape: Shape, dtypes: tuple[Any, ...], expert: _ExpertIndex | None = None
    ) -> NDArray[Any]:
        """A stored array, or one expert's part of a stack, checked for its shape and data type."""
        expected, found = (expert.num_experts, *shape) if expert else shape, self._shape(name)
        self.expect(found == expected, f"{name} is {found}, not {expected}")
        array = self._arrays[name]
        self.expect(array.dtype in dtypes, f"{name} has the wrong data type, {array.dtype}")
        self._unread.discard(name)
        return array[expert.position] if expert else array

    def _find_expert(self, experts: str, number: int) -> _ExpertIndex:
        name = f"{experts}.places"
        indices = self._array(name, self._shape(name)[:1] or (1,), (lm.int32,)).tolist()
        is_valid = sorted(indices) == list(range(len(indices))) and number < len(indices)
        self.expect(is_valid, f"{name} does not place expert {number}")
        return _ExpertIndex(indices[number], len(indices))

    def _quantized(
        self, name: str, shape: Shape, expert: _ExpertIndex | None
    ) -> Quantized | BlockQuantized:
        """The settings give `bits` and `zero` for GGUF's blocks, and nothing for `Quantized`."""
        self.expect(len(shape) == 2 and shape[1] % BLOCK == 0, f"{name} cannot be quantised")
        form = self._settings.section("blocks").section(name)
        bits, zero = form.only("bits", None, *_BLOCK_SIZES), form.only("zero", 0, 4, 8, 16, 32)
        if bits is None:
            is_8_bits = self._arrays[f"{name}.codes"].dtype == lm.int8
            layout = Quantized.layout(shape, 8 if is_8_bits else 4)
        else:
            layout = self._blocks_layout(name, int(bits), *shape)
        parts = {
            part: self._array(f"{name}.{part}", part_shape, (dtype,), expert)
            for part, (part_shape, dtype) in layout.items()
        }
        matrix = BlockQuantized(int(bits), int(zero), **parts) if bits else Quantized(**parts)
        # Tied matrices become one object again.
        key = bits, zero, *((part, x.ctypes.data) for part, x in parts.items())
        return self._matrices.setdefault(key, matrix)

    def _blocks_layout(self, name: str, bits: int, outputs: int, inputs: int) -> Layout:
        size, group = _BLOCK_SIZES[bits], _SUPER_BLOCK if f"{name}.block_scales" in self else BLOCK
        self.expect(inputs % group == 0, f"{name} cannot have groups of {group}")
        groups, blocks = (outputs, inputs // group), (outputs, inputs // group, group // size)
        factors = (*groups, 16) if bits == 3 else blocks  # At 3 bits, a block has two factors.
        layout = {"codes": ((*blocks, size * bits // 8), lm.uint8), "scales": (groups, lm.float16)}
        optional: Layout = {"minima": (groups, lm.float16)}
        optional |= {"block_scales": (factors, lm.int8), "block_minima": (factors, lm.int8)}
        return layout | {part: x for part, x in optional.items() if f"{name}.{part}" in self}
