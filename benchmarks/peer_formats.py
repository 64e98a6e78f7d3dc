"""The weight formats that the peers are raced in, and the ways in which each can be run.

A peer's library is imported only when one of its formats is used.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import ClassVar, Protocol

import numpy as np

from checkpoint import Checkpoint

WIDTHS = ("16", "q8", "q4")


class Engine(Protocol):
    weight_bytes: int

    def reset(self) -> None: ...
    def generate(self, ids: Sequence[int], *, max_tokens: int) -> Iterator[int]: ...
    def logits(self, ids: Sequence[int]) -> np.ndarray: ...
    def close(self) -> None: ...


Loaders = dict[str, Callable[[], Engine]]
"""How to load each way of running a format. The first is the one whose divergence is measured."""


@dataclass(frozen=True)
class LlamaCpp:
    kind: str

    key: ClassVar = "llama"
    peer: ClassVar = "llama.cpp"

    def __str__(self) -> str:
        return self.kind

    def loaders(self, checkpoint: Checkpoint, context: int, threads: int, scoring: bool) -> Loaders:
        import llama_peer
        from gguf_files import gguf_file

        llama_peer.start()
        path = gguf_file(checkpoint, self.kind)
        load = partial(llama_peer.Peer, path, context=context, threads=threads)
        # Flash attention sums in float16, which would count against the format's divergence.
        return {"no flash": partial(load, flash=False), "flash": partial(load, flash=True)}


@dataclass(frozen=True)
class OpenVino:
    """A `group` of -1 is a whole row. An `activation_group` of 0 leaves activations in float32."""

    mode: str
    group: int
    activation_group: int = 32
    kv_cache: str = "u8"

    key: ClassVar = "openvino"
    peer: ClassVar = "OpenVINO GenAI"

    def __str__(self) -> str:
        weights = f"groups of {self.group}" if self.group > 0 else "by rows"
        activations = f"int8 in {self.activation_group}s" if self.activation_group else "float32"
        return f"{self.mode} {weights}, activations {activations}, {self.kv_cache} cache"

    def loaders(self, checkpoint: Checkpoint, context: int, threads: int, scoring: bool) -> Loaders:
        from openvino_files import openvino_folder
        from openvino_peer import Peer

        load = partial(
            Peer,
            openvino_folder(checkpoint, self.mode, self.group),
            threads=threads,
            DYNAMIC_QUANTIZATION_GROUP_SIZE=self.activation_group,
            KV_CACHE_PRECISION=self.kv_cache,
        )
        return {"stateful": partial(load, paged=False), "paged": partial(load, paged=True)}


@dataclass(frozen=True)
class OnnxRuntime:
    bits: int
    block: int
    head_bits: int

    key: ClassVar = "onnxruntime"
    peer: ClassVar = "ONNX Runtime GenAI"

    def __str__(self) -> str:
        return f"int{self.bits} blocks of {self.block}, {self.head_bits}-bit head"

    def loaders(self, checkpoint: Checkpoint, context: int, threads: int, scoring: bool) -> Loaders:
        from onnxruntime_files import onnxruntime_folder
        from onnxruntime_peer import Peer

        folder = onnxruntime_folder(checkpoint, self.bits, self.block, self.head_bits, scoring)
        return {"shared buffer": partial(Peer, folder, context=context, threads=threads)}


Format = LlamaCpp | OpenVino | OnnxRuntime
PEERS = (LlamaCpp.key, OpenVino.key, OnnxRuntime.key)
# For each peer, its fastest format, and the fastest that is about as exact as Lumora's.
FORMATS: dict[str, list[Format]] = {
    "16": [LlamaCpp("F16")],
    "q8": [
        LlamaCpp("Q8_0"),
        OpenVino("int8_asym", -1),
        OpenVino("int8_asym", -1, activation_group=0, kv_cache="f16"),
        OnnxRuntime(8, 32, 8),
    ],
    "q4": [
        LlamaCpp("Q4_0"),
        OpenVino("int4_sym", -1),
        OpenVino("int4_sym", 32),
        OnnxRuntime(4, 32, 8),
    ],
}


def formats(width: str, sides: Collection[str]) -> list[Format]:
    return [x for x in FORMATS[width] if x.key in sides]


def version(format: Format) -> str:
    return import_module(f"{format.key}_peer").VERSION
