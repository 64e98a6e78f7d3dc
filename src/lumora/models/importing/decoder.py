"""An imported language model, as a network that the engine runs like one of the library's."""

import dataclasses
from collections import Counter
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.graph import high, walk
from lumora.models.checkpoints.weights import Weights
from lumora.models.importing.definition import Definition, LibraryOp, NotImportableError
from lumora.models.importing.replay import ROWS, STEP, Replay
from lumora.models.importing.token_axes import KEYS, TokenAxes
from lumora.models.layers.attention import attention
from lumora.models.layers.config import HEAD, DecoderConfig, EncoderConfig, KVShape, Shapes
from lumora.models.layers.decoder import Decoder
from lumora.models.layers.experts import apply_experts
from lumora.models.layers.kv_cache import KVCache
from lumora.models.layers.stacking import arrays_of

_ALL_ROWS = slice(None)


class ImportedConfig(DecoderConfig):
    """Each call of attention is one layer of the KV cache."""

    takes_adapters = True
    has_narrowed_weights = False

    def __init__(self, definition: Definition) -> None:
        self.definition, self.model_type = definition, definition.settings.get("model_type")
        self.length = definition.inputs["ids"].shape[1]
        self.attentions = definition.of_kind("attention")
        self.cross_attentions = definition.of_kind("cross_attention")
        self.head = _head(definition)
        self.vocab_size = high(definition.output.shape[-1])
        self.hidden_size = high(self.head.operands["x"].shape[-1])
        self.num_hidden_layers = len(self.attentions)
        self.num_attention_heads = high(self.attentions[0].operands["q"].shape[1])
        self.num_key_value_heads, self.head_dim, _ = self.kv_shapes()[0]
        self.max_position_embeddings = high(self.length)
        self.windows = [
            x.settings.get("window") and x.settings.size("window") for x in self.attentions
        ]
        if (source := definition.inputs.get("source")) is not None:
            features = tuple(map(high, source.shape[1:])) if source.dtype == lm.float32 else None
            positions = high(self.cross_attentions[0].operands["k"].shape[2])
            self.encoder = EncoderConfig(
                [*map(_kv_shape, self.cross_attentions)], positions, features
            )
        self._read_fractions = self._find_read_fractions()
        self._unquantized = self._find_unquantized()

    @property
    def network(self) -> type["ImportedDecoder"]:
        return ImportedDecoder

    def prove_incremental(self) -> None:
        """Raises unless a step, given the KV cache, gives what the whole sequence would."""
        axes = TokenAxes(self.definition, self.length)
        cached = (
            x.operands[name] for x in (*self.attentions, *self.cross_attentions) for name in "kv"
        )
        axes.prove([axes.select(x, STEP) for x in (self.definition.output, *cached)])

    def kv_shapes(self) -> list[KVShape]:
        return [*map(_kv_shape, self.attentions)]

    def shapes(self) -> Shapes:
        yield from self.definition.shapes.items()

    def select(self, weights: Weights) -> dict[str, NDArray[Any]]:
        self.has_narrowed_weights = weights.is_narrowed
        return {name: weights.view(name, shape) for name, shape in self.shapes()}

    def projections(self) -> dict[str, tuple[int, ...]]:
        if self.encoder:
            raise LumoraError(
                f"LoRA adapters are not implemented for {self.model_type}, which has an encoder: "
                "train one with PEFT, and merge it into the model with merge_and_unload"
            )
        names = (x.weight for x in self.definition.of_kind("linear") if x is not self.head)
        return {name.removesuffix(".weight"): self.definition.shapes[name] for name in names}

    def may_quantize(self, name: str) -> bool:
        return name not in self._unquantized

    def read_fraction(self, name: str) -> float:
        return self._read_fractions[name]

    def _find_read_fractions(self) -> Counter[str]:
        """The fraction of each weight that a decode step reads. It reads none of the encoder."""
        fractions: Any = Counter()
        for op in self.definition.ops:
            if op.kind == "experts":
                fractions[op.weight] += high(op.result.shape[1]) / op.settings.size("experts")
            elif op.kind == "weight" or (op.kind == "linear" and self.length in op.result.shape):
                fractions[op.weight] += 1
        return fractions

    def _find_unquantized(self) -> set[str]:
        """Routers (a small error picks another expert), small tables, and non-matmul weights."""
        definition = self.definition
        choices = {op.operands["experts"] for op in definition.of_kind("experts")}
        routers = [op for choice in choices for op in definition.ops_under(choice)]
        tables = [
            x
            for x in definition.of_kind("embedding")
            if definition.shapes[x.weight][0] < self.vocab_size
        ]
        return {op.weight for op in (*routers, *tables, *definition.of_kind("weight"))}


def _kv_shape(op: LibraryOp) -> KVShape:
    k, v = op.operands["k"], op.operands["v"]
    return KVShape(high(k.shape[1]), high(k.shape[3]), high(v.shape[3]))


def _head(definition: Definition) -> LibraryOp:
    """The LM head. The logits must depend on it alone, so that a step can skip tokens."""
    ops = [op for op in definition.ops_under(definition.output) if op.kind != "weight"]
    length = definition.inputs["ids"].shape[1]
    uses_tokens = any(
        x in definition.inputs.values() or (x.op == "arange" and x.shape == (length,))
        for x in walk([definition.output])
    )
    if [op.weight for op in ops] != [HEAD] or uses_tokens:
        raise NotImportableError("its logits do not come from one last linear layer")
    return ops[0]


class ImportedDecoder(Decoder):
    config: ImportedConfig

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # This is a float32 model stored in 16 bits, so prefill must not round its activations.
        if self.config.has_narrowed_weights:
            self.activations = self.activations or "float32"

    def hidden_states(
        self, tokens: lm.Tensor, cache: KVCache, rows: slice = _ALL_ROWS
    ) -> lm.Tensor:
        config, definition = self.config, self.config.definition
        count = tokens[rows].shape[0]
        wanted = STEP if count == tokens.shape[0] else ROWS
        positions: Any = {STEP: cache.positions(tokens.shape[0]), ROWS: cache.positions(count)}
        replay = Replay(definition, partial(self._supply, cache), config.length, positions, rows)
        replay.bind(definition.inputs["ids"], tokens)
        for layer, op in enumerate(config.attentions):
            cache.write(layer, *(replay.value(op.operands[name])[0] for name in "kv"))
            if "bias" in op.operands:
                replay.positions[KEYS] = lm.arange(cache.read(layer)[0].shape[-2])
            # The last layer needs keys and values for every token, but results only for `rows`.
            replay.value(op.result, wanted if op is config.attentions[-1] else STEP)
        return replay.value(config.head.operands["x"], wanted).reshape(count, config.hidden_size)

    def head(self, x: lm.Tensor) -> lm.Tensor:
        config = self.config
        positions: Any = {STEP: lm.arange(x.shape[0])}
        replay = Replay(config.definition, partial(self._supply, None), config.length, positions)
        replay.bind(config.head.result, self.product(x, self.weights[HEAD]))
        return replay.value(config.definition.output).reshape(x.shape[0], config.vocab_size)

    def encode(self, source: lm.Tensor) -> list[tuple[lm.Tensor, lm.Tensor]]:
        definition = self.config.definition
        replay = Replay(definition, partial(self._supply, None))
        replay.bind(definition.inputs["source"], source)
        operands = (op.operands for op in self.config.cross_attentions)
        return [(replay.value(x["k"])[0], replay.value(x["v"])[0]) for x in operands]

    def block(self, x: lm.Tensor, layer: int, cache: KVCache, rows: slice) -> lm.Tensor:
        raise NotImplementedError("a definition is one graph, and has no blocks")

    def _supply(self, cache: Any, op: LibraryOp, operands: list[lm.Tensor]) -> lm.Tensor:
        if op.kind.endswith("attention"):
            return self._attention(cache, op, operands)
        if op.kind == "weight":
            return self.weight(op.weight)
        matrix, x = self.weights[op.weight], operands[0]
        if op.kind == "embedding":
            ids = x.reshape(prod(x.shape))
            return lm.asarray(matrix)[ids] if isinstance(matrix, np.ndarray) else matrix.rows(ids)
        if op.kind == "experts":
            return self._experts(x, operands[1], matrix, op.settings.size("experts"))
        x, module = x.reshape(prod(x.shape[:-1]), x.shape[-1]), op.weight.removesuffix(".weight")
        y = self.product(x, matrix)
        return y + self.adapter[module].product(x) if module in self.adapter else y

    def _experts(self, x: lm.Tensor, chosen: lm.Tensor, matrix: Any, count: int) -> lm.Tensor:
        """`[tokens, top_k, outputs]`. `x` has a row for each token, or for each of its experts."""
        stacks = {name: a.reshape(count, -1, *a.shape[1:]) for name, a in arrays_of(matrix).items()}

        def expert(rows: lm.Tensor, index: lm.Tensor) -> lm.Tensor:
            picked = {name: lm.asarray(stack)[index] for name, stack in stacks.items()}
            one = picked[""] if "" in picked else dataclasses.replace(matrix, **picked)
            return self.product(rows, one)

        return apply_experts(expert, x, chosen, count)

    def _attention(self, cache: KVCache, op: LibraryOp, operands: list[lm.Tensor]) -> lm.Tensor:
        """Transformers has `[1, heads, tokens, dim]`. The library splits the heads in groups."""
        is_encoder = op.kind == "encoder_attention"
        names = (x for x in op.operands if is_encoder or x not in ("k", "v"))
        given, kv_heads = dict(zip(names, operands, strict=True)), op.operands["k"].shape[1]
        _, heads, tokens, head_dim = given["q"].shape
        groups = kv_heads, heads // high(kv_heads)
        q, scale = given["q"].reshape(*groups, tokens, head_dim), op.settings.number("scale")
        extras: dict[str, Any] = {}
        if op.settings.get("softcap"):
            extras["softcap"] = op.settings.number("softcap")
        if "bias" in given:
            extras["bias"] = given["bias"].reshape(*groups, *given["bias"].shape[2:])
        if "sinks" in given:
            extras["sinks"] = given["sinks"].reshape(groups)
        if op.kind == "attention":
            return self.attend(q, self.config.attentions.index(op), cache, scale, **extras)
        mask = None
        if is_encoder:
            k, v = (given[name][0, :, None] for name in "kv")
        else:
            assert cache.source
            k, v = cache.source.read(self.config.cross_attentions.index(op))
            q = q[..., None, :] if k.ndim > q.ndim else q
            if cache.source.lengths is not None:
                mask = lm.arange(k.shape[-2]) < cache.source.lengths[:, None, None]
        y = attention(q, k, v, mask, scale, **extras)
        return y.reshape(heads, tokens, v.shape[-1]).transpose(1, 0, 2)
