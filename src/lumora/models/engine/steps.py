"""A language model's compiled programs: prefill, decode, decode for a batch, and sampling."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.device_sampling import GREEDY, Words, sample
from lumora.models.engine import decode_loop
from lumora.models.engine.encoder_step import EncoderStep
from lumora.models.layers.decoder import PREFILL_CHUNK, Decoder, on_tensor_cores
from lumora.models.layers.kv_cache import BatchCache, KVCache, KVPool, SequenceCache, padded_slots

MAX_BATCH = 32  # Sequences in one decode step.
_TYPICAL_BATCH = 8  # The batch size that the kernels are chosen for.

Indices = NDArray[np.int32]
Generate = Callable[[Sequence[decode_loop.Request]], list[list[int]]]  # The tokens for each.


class CompiledStep(NamedTuple):
    """A compiled function, and example arguments at the sizes that the autotuner should time."""

    function: Any
    example: tuple[Any, ...]


class Draw(NamedTuple):
    """How to sample from one row of logits, which follow the token at `position`."""

    settings: Words
    position: int
    mask: NDArray[np.uint8] | None = None


class StepPrograms:
    """The programs, and the KV cache that they share.

    `last(tokens, slots)` runs some tokens of one sequence, whose positions have those cache slots.
    It returns the last token's logits. It is two programs: decode for one token, and prefill for
    more. With an encoder, each program also takes the slots of the source's positions.

    A device with its own memory also samples: `draw` from logits that are there, and `generate`
    while it decodes.
    """

    def __init__(
        self, network: Decoder, num_slots: int, end_ids: Collection[int], **options: Any
    ) -> None:
        self._network, self._options, self._num_slots = network, options, num_slots
        self._end_ids, device = end_ids, options.get("device", "cpu")
        self.can_draw, tensor_core_types = lm.capabilities(device)
        matrices = (x for x in network.weights.values() if isinstance(x, np.ndarray) and x.ndim > 1)
        types = tensor_core_types.intersection(x.dtype for x in matrices)
        self._prefill_types = frozenset() if network.activations else types
        # The ranks of a mesh must agree on each token, and a loop on the device would not ask them.
        self.can_generate = self.can_draw and isinstance(device, str) and not network.config.encoder
        self._rows = lm.Dim("rows", max=MAX_BATCH, buckets=(1,))
        self._length = lm.Dim("length", max=network.context, buckets=())
        # A bucket of 2 to 2 tokens would be a constant, which the length is not known to reach.
        longest = network.context if network.context > 2 else 1
        self.logits_chunk = min(PREFILL_CHUNK, longest)  # For `all_logits`, whose result is large.
        self.chunk = min(network.max_chunk, longest) if self._prefill_types else self.logits_chunk
        self._build()

    @property
    def pools(self) -> list[KVPool]:
        return [self.pool, self.encoder.pool] if self.encoder else [self.pool]

    @property
    def can_widen(self) -> bool:
        return lm.float16 in (self._network.cache_dtype, *self._prefill_types)

    def widen(self) -> None:
        """Takes float32 for float16, in an empty cache and in activations, and compiles again."""
        self._prefill_types -= {lm.float16}
        self._network.cache_dtype, old_pools = lm.float32, self.pools
        self._build()
        for pool in old_pools:
            pool.free()
        self.prepare()

    def prepare(self) -> None:
        """Compiles what one sequence needs. With `generate`, it seldom needs plain decode."""
        for name, (function, example) in self.programs().items():
            if not (name == "decode" and self.can_generate):
                function.prepare(*example)

    def prepare_for_serving(self, has_loops: bool) -> None:
        """Compiles all that a mix of requests may need."""
        self.batch  # noqa: B018
        function, example = self.programs()["decode"]
        function.prepare(*example)
        for rows in (1, _TYPICAL_BATCH) if self.can_draw else ():
            logits = np.zeros((rows, self._network.config.vocab_size), np.float32)
            for mask in (None, np.zeros(0, np.uint8)):
                self._sample.prepare(logits, *self._draw_arguments([Draw(GREEDY, 0, mask)] * rows))
            if self.can_generate:
                self.generate(rows, has_loops)

    def programs(self) -> dict[str, CompiledStep]:
        """Under the names that `Model.reports` gives them."""

        def at_size(tokens: int, length: int) -> CompiledStep:
            example = np.zeros(tokens, np.int32), np.arange(length, dtype=np.int32)
            source = [self.encoder.example_slots()] if self.encoder else []
            return CompiledStep(self.last, (*example, *source))

        prefill = at_size(self.chunk, min(self.chunk + self.logits_chunk, self._network.context))
        programs = {"prompt": prefill, "decode": at_size(1, self.logits_chunk)}
        if self.encoder:
            programs["encode"] = CompiledStep(self.encoder.program, self.encoder.example)
        if self.can_generate:
            programs["generate"] = CompiledStep(self._loop, (*self._loop_example(1), True))
        return programs

    def draw(self, logits: lm.Tensor, draws: Sequence[Draw]) -> list[int]:
        """A token for each row of `logits`, or one of `NOT_FINITE`."""
        return np.asarray(self._sample(logits, *self._draw_arguments(draws))).tolist()

    def generate(self, rows: int, has_loops: bool) -> Generate:
        """Decodes and samples for that many sequences. It is compiled on first use."""
        key = (1 if rows == 1 else _TYPICAL_BATCH), has_loops
        if key not in self._prepared_loops:  # Its kernels are chosen for the first sizes it meets.
            self._loop.prepare(*self._loop_example(key[0]), has_loops)
            self._prepared_loops.add(key)
        return lambda x: decode_loop.drawn_tokens(self._loop(*decode_loop.arguments(x), has_loops))

    @cached_property
    def all_logits(self) -> Any:
        """As `last`, but it returns the logits of every token."""
        return self._compile(self._all_logits, self.logits_chunk, buckets=())

    @cached_property
    def batch(self) -> Any:
        """Decode for many sequences, given `batch_arguments`. It is compiled on first use."""
        rows = lm.Dim("rows", max=MAX_BATCH, buckets=())
        dynamic = {"tokens": {0: rows}, "slots": {0: rows, 1: self._length}, "positions": {0: rows}}
        sources = [self.encoder.example_slots()] * _TYPICAL_BATCH if self.encoder else []
        if self.encoder:
            dynamic |= {"sources": {0: rows} | self.encoder.dynamic(1), "source_lengths": {0: rows}}
        compiled = lm.compile(self._batch_logits, dynamic=dynamic, **self._options)
        slots = np.arange(_TYPICAL_BATCH * self.logits_chunk, dtype=np.int32) % self._num_slots
        tokens = [0] * _TYPICAL_BATCH
        compiled.prepare(*batch_arguments(tokens, np.split(slots, _TYPICAL_BATCH), sources))
        return compiled

    @cached_property
    def _loop(self) -> Any:
        loop = decode_loop.DecodeLoop(self._network, self.pool, self._end_ids)
        dynamic = {"requests": {0: self._rows}, "slots": {0: self._rows, 1: self._length}}
        return lm.compile(loop.run, dynamic=dynamic, **self._options)

    @cached_property
    def _sample(self) -> Any:
        """On a mesh, each rank has all of the logits, and samples by itself."""
        device = getattr(self._options["device"], "device", self._options["device"])
        dynamic = {name: {0: self._rows} for name in ("logits", "settings", "positions", "masks")}
        return lm.compile(
            sample, dynamic=dynamic, **self._options | {"device": device, "search": 0}
        )

    def _build(self) -> None:
        config, dtype = self._network.config, self._network.cache_dtype
        self.pool, self.encoder = KVPool(config.kv_shapes(), self._num_slots, dtype), None
        if config.encoder:
            self.encoder = EncoderStep(self._network, self._num_slots, **self._options)
        self.last = self._compile(self._last_logits, self.chunk, buckets=(1,))
        self._prepared_loops: set[tuple[int, bool]] = set()
        for name in ("all_logits", "batch", "_loop"):  # They may be compiled for an earlier cache.
            vars(self).pop(name, None)

    def _compile(self, function: Any, chunk: int, buckets: tuple[int, ...]) -> Any:
        tokens = lm.Dim("tokens", max=chunk, buckets=buckets)
        dynamic = {"tokens": {0: tokens}, "slots": {0: self._length}}
        if self.encoder:
            dynamic["source"] = self.encoder.dynamic(0)
        return lm.compile(function, dynamic=dynamic, **self._options)

    def _loop_example(self, rows: int) -> tuple[Words, Words]:
        slots = np.arange(rows * self.logits_chunk, dtype=np.int32) % self._num_slots
        requests = [decode_loop.Request(0, len(x) - 1, x) for x in np.split(slots, rows)]
        return decode_loop.arguments(requests)

    def _draw_arguments(self, draws: Sequence[Draw]) -> tuple[Any, ...]:
        masks, width = None, -(-self._network.config.vocab_size // 8)
        if any(x.mask is not None for x in draws):
            masks = np.full((len(draws), width), 0xFF, np.uint8)
            for row, (_, _, mask) in zip(masks, draws, strict=True):
                if mask is not None:  # A tokenizer may know more tokens than the model, or fewer.
                    row[: len(mask)], row[len(mask) :] = mask[:width], 0
        positions = np.array([x.position for x in draws], np.int32)
        return np.array([x.settings for x in draws]), positions, masks

    def _last_logits(self, tokens: lm.Tensor, slots: lm.Tensor, source: Any = None) -> lm.Tensor:
        cache = self._with_source(SequenceCache(self.pool, slots), source)
        with on_tensor_cores(self._prefill_types):
            return self._network.logits(tokens, cache, slice(-1, None))

    def _all_logits(self, tokens: lm.Tensor, slots: lm.Tensor, source: Any = None) -> lm.Tensor:
        cache = self._with_source(SequenceCache(self.pool, slots), source)
        with on_tensor_cores(self._prefill_types):
            return self._network.logits(tokens, cache)

    def _batch_logits(
        self,
        tokens: lm.Tensor,
        slots: lm.Tensor,
        positions: lm.Tensor,
        sources: Any = None,
        source_lengths: Any = None,
    ) -> lm.Tensor:
        new_slots = slots[lm.arange(slots.shape[0]), positions]
        cache = BatchCache(self.pool, slots, positions, new_slots)
        return self._network.logits(tokens, self._with_source(cache, sources, source_lengths))

    def _with_source(self, cache: KVCache, slots: Any, lengths: Any = None) -> KVCache:
        if self.encoder:
            cache.source = self.encoder.view(slots, lengths)
        return cache


def batch_arguments(
    tokens: Sequence[int], rows: Sequence[Indices], sources: Sequence[Indices] = ()
) -> tuple[Indices, ...]:
    """The arguments of `batch`, from each sequence's newest token, its slots and its source's."""
    positions = np.array([len(x) - 1 for x in rows], np.int32)
    arguments = np.array(tokens, np.int32), padded_slots(rows), positions
    if not sources:
        return arguments
    return *arguments, padded_slots(sources), np.array([len(x) for x in sources], np.int32)
