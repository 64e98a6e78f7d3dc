"""A language model's compiled programs: prefill, decode, batched decode, checking, and sampling."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.device_sampling import GREEDY, Words, sample
from lumora.models.engine import decode_loop
from lumora.models.engine.encoder_step import EncoderStep
from lumora.models.engine.sizes import (
    MAX_BATCH,
    MAX_DRAFT,
    MAX_TOKENS_PER_LAUNCH,
    TYPICAL_BATCH,
    cache_sizes,
)
from lumora.models.layers.decoder import PREFILL_CHUNK, Decoder, on_tensor_cores
from lumora.models.layers.kv_cache import (
    BatchCache,
    KVCache,
    KVPool,
    Pool,
    SequenceCache,
    SlotRows,
    StatePool,
    StateSlots,
    padded_slots,
)

Indices = NDArray[np.int32]
Generate = Callable[..., list[list[int]]]  # From `decode_loop.arguments` to each one's tokens.


class StepSlots(NamedTuple):
    """One sequence's slots for a step. Those of a pool that the model lacks are None."""

    slots: Indices  # Of all of its positions.
    source: Indices | None = None  # Of its source's positions.
    window: Indices | None = None  # Of its last positions, in the layers with a sliding window.
    states: Indices | None = None  # Of its recurrent state before the step, and after it.

    def by_token(self, count: int, window_size: int) -> list["StepSlots"]:
        """For each of the step's `count` tokens as a row of a batch, given chained states."""
        slots, source, window, states = self
        return [
            StepSlots(
                slots[: len(slots) - later],
                source,
                None if window is None else window[: len(window) - later][-window_size:],
                None if states is None else states[-1 - later],
            )
            for later in reversed(range(count))
        ]

    def arguments(self) -> tuple[Any, ...]:
        """What `last` and `all_logits` take after the tokens."""
        return _without_defaults(*self)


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
    more. `StepSlots` has the further slots that some models take.

    `check` gives the logits of a few tokens for each of some sequences, and keeps the recurrent
    state after every one, so that the sequences can continue from any of them.

    A device with its own memory also samples: `draw` from logits that are there, and `generate`
    while it decodes.
    """

    _check: Any  # None until it is compiled.
    _batch_can_check: bool

    def __init__(
        self, network: Decoder, cache_tokens: int, end_ids: Collection[int], **options: Any
    ) -> None:
        self._network, self._options = network, options
        self._end_ids, device = end_ids, options.get("device", "cpu")
        self.can_draw, tensor_core_types = lm.capabilities(device)
        matrices = (x for x in network.weights.values() if isinstance(x, np.ndarray) and x.ndim > 1)
        types = tensor_core_types.intersection(x.dtype for x in matrices)
        self.prefill_types = frozenset() if network.activations else types
        # The loop repeats a finished sequence's last step, which would advance a state twice.
        supports_loop = not (network.config.encoder or any(network.config.state_shapes()))
        # The ranks of a mesh must agree on each token, which a loop on the device cannot do.
        self.can_generate = self.can_draw and isinstance(device, str) and supports_loop
        self._rows = lm.Dim("rows", max=MAX_BATCH, buckets=(1,))
        self._length = lm.Dim("length", max=network.context, buckets=())
        # A bucket of 2 to 2 tokens would be a constant, which the length is not known to reach.
        longest = network.context if network.context > 2 else 1
        self.logits_chunk = min(PREFILL_CHUNK, longest)  # For `all_logits`, whose result is large.
        self.chunk = min(network.max_chunk, longest) if self.prefill_types else self.logits_chunk
        self._check_rows = min(1 + MAX_DRAFT, network.context)
        self.sizes = cache_sizes(network.config, network.context, cache_tokens, self.chunk)
        ahead = max(self.chunk, MAX_TOKENS_PER_LAUNCH)
        max_keys = min(self.sizes.window - 1 + ahead, network.context)
        self._window = lm.Dim("window", max=max_keys, buckets=())
        self._build()

    @property
    def pools(self) -> list[Pool]:
        return [self.pool, self._states, *([self.encoder.pool] if self.encoder else [])]

    @property
    def can_widen(self) -> bool:
        return lm.float16 in (self._network.cache_dtype, *self.prefill_types)

    def widen(self) -> None:
        """Switches the cache and activations from float16 to float32. The cache is emptied."""
        self.prefill_types -= {lm.float16}
        if self._network.cache_dtype == lm.float16:
            self._network.cache_dtype = lm.float32
        old_pools = self.pools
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
        for rows in (1, TYPICAL_BATCH) if self.can_draw else ():
            logits = np.zeros((rows, self._network.config.vocab_size), np.float32)
            for mask in (None, np.zeros(0, np.uint8)):
                self._sample.prepare(logits, *self._draw_arguments([Draw(GREEDY, 0, mask)] * rows))
            if self.can_generate:
                self.generate(rows, has_loops)

    def programs(self) -> dict[str, CompiledStep]:
        """Under the names that `Model.reports` gives them."""

        def at_size(tokens: int, length: int) -> CompiledStep:
            (slots,) = self._example_slots(1, length, tokens)
            return CompiledStep(self.last, (np.zeros(tokens, np.int32), *slots.arguments()))

        prefill = at_size(self.chunk, min(self.chunk + self.logits_chunk, self._network.context))
        programs = {"prompt": prefill, "decode": at_size(1, self.logits_chunk)}
        if self.encoder:
            programs["encode"] = CompiledStep(self.encoder.program, self.encoder.example)
        if self._check is not None:
            programs["check"] = CompiledStep(self._check, self._check_example())
        if self.can_generate:
            programs["generate"] = CompiledStep(self._loop, (*self._loop_example(1), True))
        return programs

    def can_check(self, width: int) -> bool:
        """Whether `check` needs no more programs than a plain step for that many sequences."""
        return self._check is not None if width == 1 else self._batch_can_check

    def prepare_check(self, width: int, is_urgent: bool = False) -> None:
        """Compiles `check` for that many sequences. If an answer is waiting, it does not search."""
        if width > 1:
            batch = self.batch
            if not self._batch_can_check:
                batch.prepare(*self._check_example(is_batch=True))
                self._batch_can_check = True
        elif self._check is None:
            options = {"search": 0} if is_urgent else {}
            check = self._compile(self._checked_logits, self._check_rows, (), True, **options)
            check.prepare(*self._check_example())
            self._check = check

    def check(
        self, tokens: Sequence[int], slots: Sequence[StepSlots], counts: Sequence[int]
    ) -> lm.Tensor:
        """A row of logits for each token. Each sequence has its `counts` of them, in order."""
        if len(slots) == 1:
            return self._check(np.array(tokens, np.int32), *slots[0].arguments())
        # A step writes all keys before it reads any, so a row sees those of the rows before it.
        each = (x.by_token(n, self.sizes.window) for x, n in zip(slots, counts, strict=True))
        return self.batch(*batch_arguments(tokens, [row for rows in each for row in rows]))

    def draw(self, logits: lm.Tensor, draws: Sequence[Draw]) -> list[int]:
        """A token for each row of `logits`, or one of `NOT_FINITE`."""
        return np.asarray(self._sample(logits, *self._draw_arguments(draws))).tolist()

    def generate(self, rows: int, has_loops: bool) -> Generate:
        """Decodes and samples for that many sequences. It is compiled on first use."""
        key = (1 if rows == 1 else TYPICAL_BATCH), has_loops
        if key not in self._prepared_loops:  # Kernels are chosen for the first call's sizes.
            self._loop.prepare(*self._loop_example(key[0]), has_loops)
            self._prepared_loops.add(key)
        return lambda *x: decode_loop.drawn_tokens(
            self._loop(*decode_loop.arguments(*x), has_loops)
        )

    @cached_property
    def all_logits(self) -> Any:
        """As `last`, but it returns the logits of every token."""
        return self._compile(self._all_logits, self.logits_chunk, buckets=())

    @cached_property
    def batch(self) -> Any:
        """Decode for many sequences, given `batch_arguments`. It is compiled on first use."""
        rows = lm.Dim("rows", max=MAX_BATCH, buckets=())
        dynamic = {"tokens": {0: rows}, "slots": {0: rows, 1: self._length}, "positions": {0: rows}}
        if self.encoder:
            dynamic |= {"sources": {0: rows} | self.encoder.dynamic(1), "source_lengths": {0: rows}}
        if self.sizes.window:
            dynamic["window"] = {0: rows, 1: self._window}
        if self.sizes.states:
            dynamic["states"] = {0: rows}
        compiled = lm.compile(self._batch_logits, dynamic=dynamic, **self._options)
        examples = self._example_slots(TYPICAL_BATCH, self.logits_chunk)
        compiled.prepare(*batch_arguments([0] * TYPICAL_BATCH, examples))
        return compiled

    @cached_property
    def _loop(self) -> Any:
        loop = decode_loop.DecodeLoop(self._network, self.pool, self.sizes.window, self._end_ids)
        dynamic = {"requests": {0: self._rows}, "slots": {0: self._rows, 1: self._length}}
        if self.sizes.window:
            dynamic["window"] = {0: self._rows, 1: self._window}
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
        sizes = self.sizes
        self.pool = KVPool(
            config.kv_shapes(), sizes.slots, dtype, sizes.sliding, sizes.window_slots
        )
        self._states, self.encoder = StatePool(config.state_shapes(), sizes.states), None
        if config.encoder:
            self.encoder = EncoderStep(self._network, sizes.slots, **self._options)
        self.last = self._compile(self._last_logits, self.chunk, buckets=(1,))
        self._check = None
        self._batch_can_check = not sizes.states  # With chained states it compiles separately.
        self._prepared_loops: set[tuple[int, bool]] = set()
        for name in ("all_logits", "batch", "_loop"):  # They may be compiled for an earlier cache.
            vars(self).pop(name, None)

    def _compile(
        self,
        function: Any,
        chunk: int,
        buckets: tuple[int, ...],
        is_chained: bool = False,
        **options: Any,
    ) -> Any:
        tokens = lm.Dim("tokens", max=chunk, buckets=buckets)
        dynamic = {"tokens": {0: tokens}, "slots": {0: self._length}}
        if self.encoder:
            dynamic["source"] = self.encoder.dynamic(0)
        if self.sizes.window:
            dynamic["window"] = {0: self._window}
        if self.sizes.states and is_chained:
            dynamic["states"] = {0: tokens}
        return lm.compile(function, dynamic=dynamic, **self._options | options)

    def _check_example(self, is_batch: bool = False) -> tuple[Any, ...]:
        rows = self._check_rows
        (slots,) = self._example_slots(1, max(self.logits_chunk, rows), rows)
        if self.sizes.states:
            slots = slots._replace(states=np.array([(1, 2 + i, i) for i in range(rows)], np.int32))
        if is_batch:
            return batch_arguments([0] * rows, slots.by_token(rows, self.sizes.window))
        return np.zeros(rows, np.int32), *slots.arguments()

    def _example_slots(self, rows: int, length: int, tokens: int = 1) -> list[StepSlots]:
        """For sequences of that length, which each have that many tokens in the step."""
        sizes, examples = self.sizes, list[StepSlots]()
        source = self.encoder.example_slots() if self.encoder else None
        for row in np.split(np.arange(rows * length, dtype=np.int32), rows):
            last = row[-(sizes.window - 1 + tokens) :]
            window = last % sizes.window_slots if sizes.window else None
            states = np.array([1, 2], np.int32) + 2 * len(examples) if sizes.states else None
            examples.append(StepSlots(row % sizes.slots, source, window, states))
        return examples

    def _loop_example(self, rows: int) -> tuple[Any, ...]:
        examples = self._example_slots(rows, self.logits_chunk)
        requests = [decode_loop.Request(0, len(x.slots) - 1, x.slots) for x in examples]
        return decode_loop.arguments(requests, [x.window for x in examples if x.window is not None])

    def _draw_arguments(self, draws: Sequence[Draw]) -> tuple[Any, ...]:
        masks, width = None, -(-self._network.config.vocab_size // 8)
        if any(x.mask is not None for x in draws):
            masks = np.full((len(draws), width), 0xFF, np.uint8)
            for row, (_, _, mask) in zip(masks, draws, strict=True):
                if mask is not None:  # A tokenizer may know more tokens than the model, or fewer.
                    row[: len(mask)], row[len(mask) :] = mask[:width], 0
        positions = np.array([x.position for x in draws], np.int32)
        return np.array([x.settings for x in draws]), positions, masks

    def _last_logits(
        self,
        tokens: lm.Tensor,
        slots: lm.Tensor,
        source: Any = None,
        window: Any = None,
        states: Any = None,
    ) -> lm.Tensor:
        cache = self._extend_cache(SequenceCache(self.pool, slots, window), states, source)
        with on_tensor_cores(self.prefill_types):
            return self._network.logits(tokens, cache, slice(-1, None))

    def _all_logits(
        self,
        tokens: lm.Tensor,
        slots: lm.Tensor,
        source: Any = None,
        window: Any = None,
        states: Any = None,
    ) -> lm.Tensor:
        cache = self._extend_cache(SequenceCache(self.pool, slots, window), states, source)
        with on_tensor_cores(self.prefill_types):
            return self._network.logits(tokens, cache)

    def _checked_logits(
        self,
        tokens: lm.Tensor,
        slots: lm.Tensor,
        source: Any = None,
        window: Any = None,
        states: Any = None,
    ) -> lm.Tensor:
        """Activations are not rounded for tensor cores, since the logits must match decode's."""
        cache = self._extend_cache(SequenceCache(self.pool, slots, window), states, source)
        if cache.states:  # All tokens start from the same state, so that is read once.
            cache.states = cache.states._replace(before=cache.states.before[:1])
        return self._network.logits(tokens, cache)

    def _batch_logits(
        self,
        tokens: lm.Tensor,
        slots: lm.Tensor,
        positions: lm.Tensor,
        sources: Any = None,
        source_lengths: Any = None,
        window: Any = None,
        states: Any = None,
    ) -> lm.Tensor:
        if window is not None:
            window = SlotRows.at(window, lm.minimum(positions, self.sizes.window - 1))
        cache = BatchCache(self.pool, SlotRows.at(slots, positions), window)
        return self._network.logits(
            tokens, self._extend_cache(cache, states, sources, source_lengths)
        )

    def _extend_cache(
        self, cache: KVCache, states: Any, source: Any, lengths: Any = None
    ) -> KVCache:
        if states is not None:
            rows = states if states.ndim == 2 else states[None]
            cache.states = StateSlots(self._states, *(rows[:, i] for i in range(rows.shape[1])))
        if self.encoder:
            cache.source = self.encoder.view(source, lengths)
        return cache


def batch_arguments(tokens: Sequence[int], rows: Sequence[StepSlots]) -> tuple[Any, ...]:
    """The arguments of `batch`, from each sequence's newest token and its slots."""
    slots, sources, window, states = (
        None if x[0] is None else padded_slots(x) for x in zip(*rows, strict=True)
    )
    positions = np.array([len(x.slots) - 1 for x in rows], np.int32)
    sizes = [len(x.source) for x in rows if x.source is not None]
    lengths = np.array(sizes, np.int32) if sizes else None
    ids = np.array(tokens, np.int32)
    return _without_defaults(ids, slots, positions, sources, lengths, window, states)


def _without_defaults(*arguments: Any) -> tuple[Any, ...]:
    while arguments[-1] is None:
        arguments = arguments[:-1]
    return arguments
