"""Continuous batching: chunked prefill alternates with steps that decode for all open sequences."""

import threading
import time
from collections.abc import Collection, Hashable, Iterator
from typing import Any, cast

import numpy as np

import lumora as lm
from lumora.errors import LumoraError
from lumora.models.checks import whole_number
from lumora.models.device_sampling import needs_search
from lumora.models.engine import steps
from lumora.models.engine.decode_loop import Request
from lumora.models.engine.drafter import Drafter
from lumora.models.engine.encoder_step import EncoderInput
from lumora.models.engine.outcomes import Outcome, are_finite, is_finite, read_outcomes
from lumora.models.engine.pages import PageCounts
from lumora.models.engine.sequence import DeviceSampling, Sequence
from lumora.models.engine.sizes import MAX_BATCH, MAX_TOKENS_PER_LAUNCH, TYPICAL_BATCH
from lumora.models.engine.slots import SlotAllocator
from lumora.models.engine.speculator import Speculator
from lumora.models.layers.decoder import Decoder
from lumora.models.vision.encoder import Prompt, VisionEncoder


class Engine:
    """Serves sequences oldest first. When pages run out, it preempts the youngest.

    A step that fails leaves no page behind, and fails only the sequence that caused it.
    Users call `step`, `has_work`, `prepare` and `pages`. The other methods are for `Model`.
    """

    max_sequences = MAX_BATCH  # In one step. Any more wait.

    def __init__(
        self,
        network: Decoder,
        cache_tokens: int,
        end_ids: Collection[int],
        vision: VisionEncoder | None,
        **options: Any,
    ) -> None:
        """Compiles the prefill and decode programs."""
        self._context, self._vision = network.context, vision
        self._steps = steps.StepPrograms(network, cache_tokens, end_ids, **options)
        self._slots = SlotAllocator(self._steps.sizes)
        self._pages = self._slots.pages
        start = time.perf_counter()
        self._steps.prepare()
        seconds = (time.perf_counter() - start) / len(self._steps.programs())
        agree = getattr(options.get("device"), "agree", lambda value: value)
        self.speculator = Speculator(self._steps, self._slots, self._token_ids, seconds, agree)
        self._sequences: list[Sequence] = []
        self._prefilled = 0  # Tokens prefilled since the last decode step.
        self._is_full = False  # The next in line did not fit, and nothing has changed since.
        self.lock = threading.RLock()
        self.preemptions = 0
        self._tokens_per_launch = MAX_TOKENS_PER_LAUNCH

    @property
    def tokens_per_launch(self) -> int:
        """The most that a device with its own memory draws for a sequence in one step."""
        return self._tokens_per_launch

    @tokens_per_launch.setter
    def tokens_per_launch(self, count: int) -> None:
        if whole_number("tokens_per_launch", count, 1) > MAX_TOKENS_PER_LAUNCH:
            raise LumoraError(
                f"tokens_per_launch must be at most {MAX_TOKENS_PER_LAUNCH}, not {count}"
            )
        self._tokens_per_launch = int(count)

    @property
    def samples_on_device(self) -> bool:
        return self._steps.can_draw

    @property
    def prefill_types(self) -> frozenset[Any]:
        """The types of the matrices that a prompt multiplies on tensor cores."""
        return self._steps.prefill_types

    @property
    def has_work(self) -> bool:
        return any(x._pending and not x._is_closed for x in self._sequences)

    @property
    def cache_bytes(self) -> int:
        return sum(pool.nbytes for pool in self._steps.pools)

    def pages(self) -> PageCounts:
        with self.lock:
            self._remove_closed()
            return self._pages.counts()

    def programs(self) -> dict[str, steps.CompiledStep]:
        image = {"image": steps.CompiledStep(*self._vision.program())} if self._vision else {}
        return self._steps.programs() | image

    def prepare(self, *, speculate: bool = False) -> None:
        """Compiles the other programs now, such as batched decode, rather than on first use.

        With `speculate`, those that check drafts are among them.
        """
        with self.lock:
            self._steps.prepare_for_serving(has_loops=self._tokens_per_launch > 1)
            for width in (1, TYPICAL_BATCH) if speculate and self._context > 2 else ():
                self._steps.prepare_check(width)

    def step(self) -> list[Sequence]:
        """Launches the model once. Returns the sequences that advanced, of which some are ready."""
        with self.lock:
            try:
                return self._schedule()
            except BaseException:
                self.clear()  # The page tree may list positions that were never computed.
                raise

    def add(
        self,
        prompt: Prompt,
        owner: Hashable = None,
        sampling: DeviceSampling | None = None,
        source: EncoderInput | None = None,
        drafter: Drafter | None = None,
    ) -> Sequence:
        sequence = Sequence(prompt, self._context, owner, sampling, source, drafter)
        with self.lock:
            self._sequences.append(sequence)
        return sequence

    def run_until_ready(self, sequence: Sequence) -> None:
        with self.lock:
            while not sequence.is_ready:
                self.step()
        if sequence._error is not None:
            raise sequence._error

    def all_logits(self, prompt: Prompt, source: EncoderInput | None = None) -> Iterator[lm.Tensor]:
        """Every position's logits, a chunk at a time, from an empty cache. Hold `lock` for it."""
        self.clear()
        sequence, yielded = Sequence(prompt, self._context, source=source), 0
        try:
            while count := min(len(prompt) - sequence._table.length, self._steps.logits_chunk):
                sequence._table.tail = 0  # The cache is cleared afterwards, so take no snapshot.
                self._reserve(sequence, count)
                logits = self._steps.all_logits(*self._arguments(sequence, count))
                self._slots.commit(sequence._table)
                if self._steps.can_widen and not are_finite(logits):
                    self._widen_cache()
                    sequence = Sequence(prompt, self._context, source=source)  # Start again.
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
            self._slots.clear()

    def _schedule(self) -> list[Sequence]:
        """Prefill has priority, but for no more than one chunk between two decode steps."""
        self._remove_closed()
        for sequence in (x for x in self._sequences if x._tentative and not x.is_ready):
            self.speculator.confirm(sequence)
        active = self._admit()
        prefilling = [x for x in active if x._pending > 1]
        decoding = [x for x in active if x._pending == 1]
        may_prefill = not decoding or self._prefilled < self._steps.chunk
        if prefilling and may_prefill and (advanced := self._prefill(prefilling[0])):
            return advanced
        self._prefilled = 0
        # A sequence that an older one has just preempted waits to be admitted again.
        batch = [x for x in decoding if x._pending == 1 and self._reserve(x, 1)]
        if not batch:
            return self._prefill(prefilling[0]) if prefilling else []
        if outcomes := self.speculator.step(batch):
            self._deliver(outcomes)
            return batch
        # Time the plain step, as the baseline for speculation.
        seconds, computed = sum(x.seconds for x in batch), [x.computed for x in batch]
        advanced = self._decode(batch, bool(prefilling))
        if count := max(x.computed - old for x, old in zip(batch, computed, strict=True)):
            self.speculator.record_plain(batch, (sum(x.seconds for x in batch) - seconds) / count)
        return advanced

    def _decode(self, batch: list[Sequence], is_prefilling: bool) -> list[Sequence]:
        if self._steps.can_generate and all(map(_may_run_ahead, batch)):
            # Neither a prompt's next chunk nor an answer's first token waits for a long launch.
            is_urgent = is_prefilling or not all(x.computed for x in batch)
            return self._generate(batch, 1 if is_urgent else self._tokens_per_launch)
        return self._decode_batch(batch) if len(batch) > 1 else self._run(batch[0], 1)

    def _remove_closed(self) -> None:
        for sequence in [x for x in self._sequences if x._is_closed]:
            self._release(sequence)
            self._sequences.remove(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.speculator.confirm(sequence)
        self._slots.release(sequence._table)
        self._pages.release(sequence._source_table)
        self._is_full = sequence._has_diverged = False

    def _admit(self) -> list[Sequence]:
        """The sequences that may run. A waiting one is admitted once all of its tokens fit."""
        active, admitted_needs = list[Sequence](), list[tuple[int, int, int]]()
        for sequence in (x for x in self._sequences if x._pending):
            # The caller did not take the tokens that were drawn ahead, or wants one drawn again.
            if sequence._has_diverged or sequence._table.length >= len(sequence):
                self._release(sequence)
            # The first sequence is always admitted, and so is one that holds pages already.
            is_waiting = bool(active) and not sequence._table.length
            if is_waiting and (self._is_full or len(active) >= MAX_BATCH):
                self._is_full = True
                continue
            self._slots.resume(sequence._table, sequence._tokens)
            if not sequence.computed:
                sequence.reused = sequence._table.length
            source = None if sequence._source_table.length else sequence._source
            needs = self._slots.needs(sequence._pending, source.length if source else 0)
            if is_waiting and not self._slots.has_room([*admitted_needs, needs]):
                self._release(sequence)
                self._is_full = True
            else:
                active.append(sequence)
                admitted_needs.append(needs)
        return active[:MAX_BATCH]

    def _reserve(self, sequence: Sequence, limit: int) -> int:
        """Takes slots for up to `limit` more positions, and returns how many it got."""
        if not self._encode(sequence):
            return 0
        table, count = sequence._table, 0
        while not (room := self._slots.room(table, limit)):
            if not self._preempt_for(sequence):
                return 0
        while count < room:
            if self._pages.extend(table, sequence._tokens[table.length]):
                count += 1
            elif count or not self._preempt_for(sequence):
                break
        self._slots.extend(table, count)
        return count

    def _encode(self, sequence: Sequence) -> bool:
        """Gives a sequence's source its slots, and fills them unless they are cached.

        False if there is no room. The encoder writes every slot, so if the tree has all of a
        source's positions, all are computed.
        """
        source, table = sequence._source, sequence._source_table
        if source is None or table.length:
            return True
        while table.length < source.length and self._pages.follow(table, (source, table.length)):
            pass
        is_cached = table.length == source.length
        while table.length < source.length:
            if not (
                self._pages.extend(table, (source, table.length)) or self._preempt_for(sequence)
            ):
                self._pages.release(table)
                return False
        if not is_cached:
            assert self._steps.encoder
            start = time.perf_counter()
            self._steps.encoder.program(source.array, table.slots)
            sequence.seconds += time.perf_counter() - start
        return True

    def _preempt_for(self, sequence: Sequence) -> bool:
        """Preempts one other sequence to free its pages. False if none may be preempted."""
        others = [x for x in self._sequences if x._has_pages and x is not sequence]
        younger = self._sequences[self._sequences.index(sequence) + 1 :]
        # A ready sequence goes first, whatever its age: its caller may never come back for it.
        victims = [x for x in others if x in younger] + [x for x in others if x.is_ready]
        if victims:
            self._release(victims[-1])
            self.preemptions += 1
        elif not others:  # Its own pages are fragmented. Recomputed from the start, it will fit.
            self.clear()
        return bool(victims)

    def _prefill(self, sequence: Sequence) -> list[Sequence]:
        count = self._reserve(sequence, min(sequence._pending, self._steps.chunk))
        if not count:
            return []
        self._prefilled += count
        self._is_full = False  # The next in line may share the prefix that this computes.
        return self._run(sequence, count)

    def _arguments(self, sequence: Sequence, count: int) -> tuple[Any, ...]:
        """The tokens of its last `count` reserved positions, and its slots."""
        end = sequence._table.length
        tokens = np.array(self._token_ids(sequence._tokens[end - count : end]), np.int32)
        return tokens, *sequence._step_slots().arguments()

    def _token_ids(self, tokens: Prompt) -> Any:
        return self._vision.prepare_step(tokens) if self._vision else tokens

    def _run(self, sequence: Sequence, count: int) -> list[Sequence]:
        """Runs `count` tokens of one sequence: a chunk of prefill, or a decode step."""
        start = time.perf_counter()
        try:
            logits = self._steps.last(*self._arguments(sequence, count))
            (outcome,) = self._outcomes([sequence], logits)
        except Exception as error:
            self._fail(sequence, error)
            return [sequence]
        sequence.seconds += time.perf_counter() - start
        sequence.computed += count
        self._slots.commit(sequence._table)
        if sequence._table.length == len(sequence) or not is_finite(outcome):
            self._deliver({sequence: outcome})
        return [sequence]

    def _decode_batch(self, batch: list[Sequence]) -> list[Sequence]:
        program, start = self._steps.batch, time.perf_counter()
        try:
            tokens = self._token_ids([x._tokens[-1] for x in batch])
            logits = program(*steps.batch_arguments(tokens, [x._step_slots() for x in batch]))
            outcomes = self._outcomes(batch, logits)
        except Exception:
            return self._run_each(batch)
        seconds = (time.perf_counter() - start) / len(batch)
        for sequence in batch:
            sequence.seconds += seconds
            sequence.computed += 1
            self._slots.commit(sequence._table)
        self._deliver(dict(zip(batch, outcomes, strict=True)))
        return batch

    def _generate(self, batch: list[Sequence], limit: int) -> list[Sequence]:
        """Draws up to `limit` tokens for each sequence in one launch, as far as pages are free."""
        requests, reserved = [], []
        for sequence in batch:
            assert sequence._sampling
            (settings, max_length, stops_at_end), table = sequence._sampling, sequence._table
            reserved.append(self._slots.reserve(table, min(limit, max_length - len(sequence)) - 1))
            token, slots = cast(int, sequence._tokens[-1]), table.slots[: table.length]
            requests.append(Request(token, len(sequence) - 1, slots, settings, stops_at_end))
        has_loops = self._tokens_per_launch > 1 or any(needs_search(x.settings) for x in requests)
        program, start = self._steps.generate(len(batch), has_loops), time.perf_counter()
        windows = [x._table.window for x in batch if len(x._table.window)]
        try:
            drawn = program(requests, windows)
        except Exception:
            drawn = [[] for _ in batch]
        for sequence, count, tokens in zip(batch, reserved, drawn, strict=True):
            self._slots.assign(sequence._table, count, tokens[:-1])  # The last has not been run.
        if not any(drawn):
            return self._run_each(batch)
        seconds = (time.perf_counter() - start) / sum(map(len, drawn))
        for sequence, tokens in zip(batch, drawn, strict=True):
            sequence.seconds += seconds * len(tokens)
            sequence.computed += len(tokens)
            self._slots.commit(sequence._table)
        self._deliver(dict(zip(batch, drawn, strict=True)))
        return batch

    def _run_each(self, batch: list[Sequence]) -> list[Sequence]:
        """Runs each alone, to find which one failed. A failure may free a later one's pages."""
        return [advanced for x in batch if x._table.length for advanced in self._run(x, 1)]

    def _outcomes(self, batch: list[Sequence], logits: lm.Tensor) -> list[Outcome]:
        return read_outcomes(self._steps, [(x, len(x) - 1) for x in batch], logits)

    def _deliver(self, outcomes: dict[Sequence, Outcome]) -> None:
        """Makes these sequences ready, unless they must run again.

        If a logit is not finite, a float16 cache or activation may have overflowed, so that step
        runs again in float32. If nothing is float16, the fault is the model's, and the sequence
        gets its outcome as it is.
        """
        not_finite = [x for x, outcome in outcomes.items() if not is_finite(outcome)]
        runs_again = not_finite if self._steps.can_widen else []
        for sequence, outcome in outcomes.items():
            if isinstance(outcome, list):
                sequence._drawn.extend(outcome[:-1] if sequence in runs_again else outcome)
            elif sequence not in runs_again:
                sequence._logits = outcome
        if runs_again:
            self._widen_cache()
        else:
            for sequence in not_finite:
                self._discard(sequence)

    def _widen_cache(self) -> None:
        self.clear()
        self._steps.widen()

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """Stores an error in the sequence whose step raised it."""
        slots, source, window, states = sequence._step_slots()
        # The probe may write here: its first page is about to be freed, and slot 0 of the other
        # pools is never allocated.
        window, states = (None if x is None else np.zeros_like(x) for x in (window, states))
        probe = steps.StepSlots(
            slots[:1].copy(), source, None if window is None else window[:1], states
        )
        self._discard(sequence)
        # If even a single token fails, the device is at fault, and `step` has to raise.
        self._steps.last(np.zeros(1, np.int32), *probe.arguments())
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


def _may_run_ahead(sequence: Sequence) -> bool:
    """Whether the device can go from its newest token to the next, and on, without the host."""
    is_text = isinstance(sequence._tokens[-1], int)
    return sequence._sampling is not None and sequence._mask is None and is_text
