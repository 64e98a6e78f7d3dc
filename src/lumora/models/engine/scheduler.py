"""Continuous batching: chunked prefill alternates with steps that decode for all open sequences."""

import threading
import time
from collections.abc import Hashable, Iterator
from math import ceil, isfinite
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.engine import steps
from lumora.models.engine.pages import PageCounts, PageTable, PageTree
from lumora.models.layers.decoder import Decoder
from lumora.models.vision.encoder import Prompt, VisionEncoder

_PAGE_SIZE = 64  # Positions. One head's part of a page then fills a few pages of virtual memory.
_MIN_PAGES_PER_CONTEXT = 16  # A short context gets smaller pages, so that it can still be shared.
_SPARE_PAGES = 2  # For the ends of pages that are left unused where sequences diverge.


class Sequence:
    """One text in the engine. When it `is_ready`, read its `logits`, then `append` or `close`.

    `seconds` is its share of the model's running time, `computed` the positions that were run for
    it, and `reused` the positions of its prompt that were cached already.
    """

    def __init__(self, tokens: Prompt, context: int, owner: Hashable = None) -> None:
        self.seconds, self.computed, self.reused = 0.0, 0, 0
        self._tokens, self._table, self._is_closed = tokens, PageTable(context, owner), False
        self._results: tuple[Any, ...] = ()  # As `StepPrograms.last` returns them.
        self._error: Exception | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def is_ready(self) -> bool:
        return bool(self._results) or self._error is not None

    @property
    def logits(self) -> NDArray[np.float32]:
        """The logits of the next token. If the sequence's step raised an error, so does this."""
        if self._error is not None:
            cause = str(self._error) or type(self._error).__name__
            raise LumoraError(f"the model failed on this prompt: {cause}") from self._error
        return np.asarray(self._results[0]).reshape(-1)

    def append(self, token: int) -> None:
        """Adds the next token. The sequence must be shorter than the context."""
        self._tokens.append(token)
        self._results, self._error = (), None

    def close(self) -> None:
        """Frees its pages at the next step. This takes no lock, so a finaliser may call it."""
        self._is_closed = True

    @property
    def _pending(self) -> int:
        """How many of its tokens still have to be run."""
        return 0 if self.is_ready else len(self._tokens) - self._table.length


class Engine:
    """Serves sequences oldest first. When pages run out, it preempts the youngest.

    A step that fails leaves no page behind, and fails only the sequence that caused it.
    Users call `step`, `has_work`, `prepare` and `pages`. The other methods are for `Model`.
    """

    max_sequences = steps.MAX_BATCH  # In one step. Any more wait.

    def __init__(
        self, network: Decoder, cache_tokens: int, vision: VisionEncoder | None, **options: Any
    ) -> None:
        """Compiles the prefill and decode programs."""
        self._context, self._vision = network.context, vision
        page_size = min(_PAGE_SIZE, ceil(network.context / _MIN_PAGES_PER_CONTEXT))
        self._pages = PageTree(ceil(cache_tokens / page_size) + _SPARE_PAGES, page_size)
        self._steps = steps.StepPrograms(network, self._pages.count * page_size, **options)
        self._steps.prepare()
        self._sequences: list[Sequence] = []
        self._prefilled = 0  # Tokens prefilled since the last decode step.
        self._is_full = False  # The next in line did not fit, and nothing has changed since.
        self.lock = threading.RLock()
        self.preemptions = 0

    @property
    def has_work(self) -> bool:
        return any(x._pending and not x._is_closed for x in self._sequences)

    @property
    def cache_bytes(self) -> int:
        return self._steps.pool.nbytes

    def pages(self) -> PageCounts:
        with self.lock:
            self._remove_closed()
            return self._pages.counts()

    def programs(self) -> dict[str, steps.CompiledStep]:
        image = {"image": steps.CompiledStep(*self._vision.program())} if self._vision else {}
        return self._steps.programs() | image

    def prepare(self) -> None:
        """Compiles the batched decode step now, rather than when two sequences first meet."""
        self._steps.batch  # noqa: B018

    def step(self) -> list[Sequence]:
        """Runs the model once. Returns the sequences that advanced, of which some are ready."""
        with self.lock:
            try:
                return self._schedule()
            except BaseException:
                self.clear()  # The page tree may list positions that were never computed.
                raise

    def add(self, prompt: Prompt, owner: Hashable = None) -> Sequence:
        sequence = Sequence(prompt, self._context, owner)
        with self.lock:
            self._sequences.append(sequence)
        return sequence

    def run_until_ready(self, sequence: Sequence) -> int | None:
        """Returns the likeliest next token, if the device has found it along with the logits."""
        with self.lock:
            while not sequence.is_ready:
                self.step()
        if sequence._error is not None:
            raise sequence._error
        argmax = int(sequence._results[-1]) if len(sequence._results) > 1 else -1
        return argmax if argmax >= 0 else None

    def all_logits(self, prompt: Prompt) -> Iterator[lm.Tensor]:
        """Every position's logits, a chunk at a time, from an empty cache. Hold `lock` for it."""
        self.clear()
        sequence, yielded = Sequence(prompt, self._context), 0
        try:
            while count := min(sequence._pending, self._steps.chunk):
                for token in prompt[sequence._table.length :][:count]:
                    self._pages.extend(sequence._table, token)
                logits = self._steps.all_logits(*self._arguments(sequence, count))
                if self._steps.can_widen and not steps.are_finite((logits,)):
                    self._widen_cache()
                    sequence = Sequence(prompt, self._context)  # Start again.
                elif sequence._table.length > yielded:
                    yielded = sequence._table.length
                    yield logits
        finally:
            self.clear()

    def clear(self) -> None:
        """Empties the cache. Every sequence that continues is computed again."""
        with self.lock:
            for sequence in self._sequences:
                self._release(sequence)
            self._pages.clear()

    def _schedule(self) -> list[Sequence]:
        """Prefill has priority, but for no more than one chunk between two decode steps."""
        self._remove_closed()
        active = self._admit()
        prefilling = [x for x in active if x._pending > 1]
        decoding = [x for x in active if x._pending == 1]
        may_prefill = not decoding or self._prefilled < self._steps.chunk
        if prefilling and may_prefill and (advanced := self._prefill(prefilling[0])):
            return advanced
        self._prefilled = 0
        # A sequence that an older one has just preempted waits to be admitted again.
        batch = [x for x in decoding if x._pending == 1 and self._reserve(x, 1)]
        if batch:
            return self._decode_batch(batch) if len(batch) > 1 else self._run(batch[0], 1)
        return self._prefill(prefilling[0]) if prefilling else []

    def _remove_closed(self) -> None:
        for sequence in [x for x in self._sequences if x._is_closed]:
            self._release(sequence)
            self._sequences.remove(sequence)

    def _release(self, sequence: Sequence) -> None:
        self._pages.release(sequence._table)
        self._is_full = False

    def _admit(self) -> list[Sequence]:
        """The sequences that may run. A waiting one is admitted once all of its tokens fit."""
        active, promised_pages = list[Sequence](), 0
        for sequence in (x for x in self._sequences if x._pending):
            # The first sequence is always admitted, and so is one that holds pages already.
            is_waiting = bool(active) and not sequence._table.length
            if is_waiting and (self._is_full or len(active) >= steps.MAX_BATCH):
                self._is_full = True
                continue
            self._reuse_prefix(sequence)
            needed = sequence._pending // self._pages.size + 1
            if is_waiting and promised_pages + needed > self._pages.free:
                self._release(sequence)
                self._is_full = True
            else:
                active.append(sequence)
                promised_pages += needed
        return active[: steps.MAX_BATCH]

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Skips the tokens that are cached. The last one always runs, for its logits."""
        table, tokens = sequence._table, sequence._tokens
        while table.length < len(tokens) - 1 and self._pages.follow(table, tokens[table.length]):
            pass
        if not sequence.computed:
            sequence.reused = table.length

    def _reserve(self, sequence: Sequence, limit: int) -> int:
        """Takes slots for up to `limit` more positions, and returns how many it got."""
        table, count = sequence._table, 0
        while count < limit:
            if self._pages.extend(table, sequence._tokens[table.length]):
                count += 1
            elif count or not self._preempt_for(sequence):
                break
        return count

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Takes the pages of one other sequence, if there is one that should give way."""
        others = [x for x in self._sequences if x._table.length and x is not sequence]
        younger = self._sequences[self._sequences.index(sequence) + 1 :]
        # A ready sequence goes first, whatever its age: its caller may never come back for it.
        victims = [x for x in others if x in younger] + [x for x in others if x.is_ready]
        if victims:
            self._release(victims[-1])
            self.preemptions += 1
        elif not others:  # Its own pages are mostly unused ends. Computed afresh, it will fit.
            self.clear()
        return bool(victims)

    def _prefill(self, sequence: Sequence) -> list[Sequence]:
        count = self._reserve(sequence, min(sequence._pending, self._steps.chunk))
        if not count:
            return []
        self._prefilled += count
        self._is_full = False  # The next in line may share the prefix that this computes.
        return self._run(sequence, count)

    def _arguments(self, sequence: Sequence, count: int) -> tuple[Any, Any]:
        """The tokens of its last `count` reserved positions, and the slots of all positions."""
        end = sequence._table.length
        tokens = np.array(self._token_ids(sequence._tokens[end - count : end]), np.int32)
        return tokens, sequence._table.slots[:end]

    def _token_ids(self, tokens: Prompt) -> Any:
        return self._vision.prepare_step(tokens) if self._vision else tokens

    def _run(self, sequence: Sequence, count: int) -> list[Sequence]:
        """Runs `count` tokens of one sequence: a chunk of prefill, or a decode step."""
        start = time.perf_counter()
        try:
            results = self._steps.last(*self._arguments(sequence, count))
            is_finite = steps.are_finite(results)
        except Exception as error:
            self._fail(sequence, error)
            return [sequence]
        sequence.seconds += time.perf_counter() - start
        sequence.computed += count
        if not is_finite:
            self._recover({sequence: results})
        elif not sequence._pending:
            sequence._results = results
        return [sequence]

    def _decode_batch(self, batch: list[Sequence]) -> list[Sequence]:
        program, start = self._steps.batch, time.perf_counter()
        try:
            tokens = self._token_ids([x._tokens[-1] for x in batch])
            slots = [x._table.slots[: len(x)] for x in batch]
            logits = np.asarray(program(*steps.batch_arguments(tokens, slots)))
        except Exception:
            # Each runs alone to find whose error it is. A failure may take a later one's pages.
            return [advanced for x in batch if x._table.length for advanced in self._run(x, 1)]
        seconds, not_finite = (time.perf_counter() - start) / len(batch), {}
        for sequence, row, maximum in zip(batch, logits, logits.max(axis=-1), strict=True):
            sequence.seconds += seconds
            sequence.computed += 1
            if isfinite(maximum):
                sequence._results = (row,)
            else:
                not_finite[sequence] = (row,)
        if not_finite:
            self._recover(not_finite)
        return batch

    def _recover(self, not_finite: dict[Sequence, Any]) -> None:
        """Handles the sequences whose step gave these results, which are not finite.

        A float16 cache may have overflowed, so they run again with a float32 one. If the cache is
        float32 already, the fault is the model's, and they get the logits as they are.
        """
        if self._steps.can_widen:
            self._widen_cache()
        else:
            for sequence, results in not_finite.items():
                self._discard(sequence)
                sequence._results = results

    def _widen_cache(self) -> None:
        self.clear()
        self._steps.widen()

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """Stores an error in the sequence whose step raised it."""
        free_slot = sequence._table.slots[:1].copy()
        self._discard(sequence)
        # If even a single token fails, the device is at fault, and `step` has to raise.
        self._steps.last(np.zeros(1, np.int32), free_slot)
        sequence._error = error

    def _discard(self, failed: Sequence) -> None:
        """Drops the pages of a failed sequence. Those that share any of them compute theirs again.

        All of its pages go, since a NaN spreads even to earlier positions of its chunk: attention
        multiplies a masked value by 0.
        """
        if failed._table.pages:
            first = failed._table.pages[0]
            for sequence in (x for x in self._sequences if x._table.pages[:1] == [first]):
                self._release(sequence)
            self._pages.discard(first)
