"""A language model's compiled programs: prefill, decode, and decode for a batch of sequences."""

from collections.abc import Sequence
from functools import cached_property
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.layers.decoder import PREFILL_CHUNK, Decoder
from lumora.models.layers.kv_cache import BatchCache, KVPool, SequenceCache

MAX_BATCH = 32  # Sequences in one decode step.
_TYPICAL_BATCH = 8  # The batch size that the kernels are chosen for.

Indices = NDArray[np.int32]


class CompiledStep(NamedTuple):
    """A compiled function, and example arguments at the sizes that the autotuner should time."""

    function: Any
    example: tuple[Any, ...]


class StepPrograms:
    """The programs, and the KV cache that they share.

    `last(tokens, slots)` runs some tokens of one sequence, whose positions have those cache slots.
    It returns a tuple: the last token's logits, and on an accelerator their maximum and argmax.
    It is two programs: decode for one token, and prefill for more.
    """

    def __init__(self, network: Decoder, num_slots: int, **options: Any) -> None:
        self._network, self._options, self._num_slots = network, options, num_slots
        self._length = lm.Dim("length", max=network.context, buckets=())
        # A bucket of 2 to 2 tokens would be a constant, which the length is not known to reach.
        self.chunk = min(PREFILL_CHUNK, network.context) if network.context > 2 else 1
        self._build()

    @property
    def can_widen(self) -> bool:
        return bool(self._network.cache_dtype != lm.float32)

    def widen(self) -> None:
        """Replaces a float16 cache by an empty float32 one, and compiles the programs again."""
        self._network.cache_dtype, old_pool = lm.float32, self.pool
        self._build()
        old_pool.free()
        self.prepare()

    def prepare(self) -> None:
        for function, example in self.programs().values():
            function.prepare(*example)

    def programs(self) -> dict[str, CompiledStep]:
        """Prefill and decode, under the names that `Model.reports` gives them."""

        def at_size(tokens: int, length: int) -> CompiledStep:
            example = np.zeros(tokens, np.int32), np.arange(length, dtype=np.int32)
            return CompiledStep(self.last, example)

        prefill = at_size(self.chunk, min(2 * self.chunk, self._network.context))
        return {"prompt": prefill, "decode": at_size(1, self.chunk)}

    @cached_property
    def all_logits(self) -> Any:
        """As `last`, but it returns the logits of every token."""
        return self._compile(self._all_logits, buckets=())

    @cached_property
    def batch(self) -> Any:
        """Decode for many sequences, given `batch_arguments`. It is compiled on first use."""
        rows = lm.Dim("rows", max=MAX_BATCH, buckets=())
        dynamic = {"tokens": {0: rows}, "slots": {0: rows, 1: self._length}, "positions": {0: rows}}
        compiled = lm.compile(self._batch_logits, dynamic=dynamic, **self._options)
        slots = np.arange(_TYPICAL_BATCH * self.chunk, dtype=np.int32) % self._num_slots
        compiled.prepare(*batch_arguments([0] * _TYPICAL_BATCH, np.split(slots, _TYPICAL_BATCH)))
        return compiled

    def _build(self) -> None:
        config, dtype = self._network.config, self._network.cache_dtype
        layers, kv_heads = config.num_hidden_layers, config.num_key_value_heads
        self.pool = KVPool(layers, kv_heads, self._num_slots, config.head_dim, dtype)
        device = self._options.get("device", "cpu")
        has_own_memory = getattr(device, "device", device) not in ("cpu", "reference")
        last = self._last_logits_and_argmax if has_own_memory else self._last_logits
        self.last = self._compile(last, buckets=(1,))
        for name in ("all_logits", "batch"):  # They may have been compiled for an earlier cache.
            vars(self).pop(name, None)

    def _compile(self, function: Any, buckets: tuple[int, ...]) -> Any:
        tokens = lm.Dim("tokens", max=self.chunk, buckets=buckets)
        dynamic = {"tokens": {0: tokens}, "slots": {0: self._length}}
        return lm.compile(function, dynamic=dynamic, **self._options)

    def _last_logits(self, tokens: lm.Tensor, slots: lm.Tensor) -> tuple[lm.Tensor, ...]:
        return (self._network.logits(tokens, SequenceCache(self.pool, slots), slice(-1, None)),)

    def _last_logits_and_argmax(self, tokens: lm.Tensor, slots: lm.Tensor) -> tuple[lm.Tensor, ...]:
        """With these, greedy decoding need not copy the logits to the host.

        The argmax is -1 if the maximum is not finite. The maximum is returned only so that it gets
        a kernel of its own, which many workers share.
        """
        (logits,) = self._last_logits(tokens, slots)
        maximum, ids = lm.max(logits), lm.arange(logits.shape[-1], dtype=lm.int32)
        argmax = lm.min(lm.where(logits == maximum, ids, 2**31 - 1))
        return logits, maximum, lm.where(lm.isfinite(maximum), argmax, -1)

    def _all_logits(self, tokens: lm.Tensor, slots: lm.Tensor) -> lm.Tensor:
        return self._network.logits(tokens, SequenceCache(self.pool, slots))

    def _batch_logits(self, tokens: lm.Tensor, slots: lm.Tensor, positions: lm.Tensor) -> lm.Tensor:
        return self._network.logits(tokens, BatchCache(self.pool, slots, positions))


def batch_arguments(tokens: Sequence[int], rows: Sequence[Indices]) -> tuple[Indices, ...]:
    """Tokens, padded slots and positions, from each sequence's newest token and its slots."""
    slots = np.empty((len(rows), max(map(len, rows))), np.int32)
    for padded, row in zip(slots, rows, strict=True):
        # A row is padded with its own slot. A masked value is still multiplied by 0, and another
        # sequence's might be infinite.
        padded[: len(row)], padded[len(row) :] = row, row[-1]
    return np.array(tokens, np.int32), slots, np.array([len(x) - 1 for x in rows], np.int32)


def are_finite(results: tuple[Any, ...]) -> bool:
    """Whether the largest logit in the results of `last` is finite. It is not if any is NaN."""
    if len(results) > 1:  # The device has checked already.
        return int(results[-1]) >= 0
    return isfinite(np.asarray(results[0]).max())
