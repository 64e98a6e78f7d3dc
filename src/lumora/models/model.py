"""A loaded language model: its compiled steps, the tokens in its cache, and the generation loop."""

import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.models.architectures.smolvlm import SmolVLM
from lumora.models.checks import non_negative, whole_number
from lumora.models.cost import Cost, bytes_per_weight, forward_cost
from lumora.models.decoder import CHUNK, Decoder
from lumora.models.kinds import Loaded
from lumora.models.prompts import Prompt, Prompts
from lumora.models.sampling import Sampler
from lumora.models.sight import Sight
from lumora.models.source import Source
from lumora.models.tokenizer import Tokenizer


class Model(Loaded):
    """A language model, as `load` gives it.

    Generators and threads may share one. They take turns at its one cache, and each computes
    again whatever another has displaced.
    """

    def __init__(self, network: Decoder, source: Source, context: int, **options: Any) -> None:
        self.context = context
        self.vocab_size = network.config.vocab_size
        self._network, self._source, self._options = network, source, options
        # A bucket of 2 to 2 tokens would be a constant, which `length` is not known to reach.
        self._chunk = min(CHUNK, context) if context > 2 else 1
        self._cached: Prompt = []
        self._last_fed: Prompt | None = None
        self._sight = Sight(network, source, **options) if isinstance(network, SmolVLM) else None
        self.image_token_id = self._sight.token_id if self._sight else None
        self._prompts = Prompts(network.config, source.name, context, self._sight)
        self._lock = threading.Lock()
        # This reads the tokenizer, so that a damaged one is reported before the long compile.
        self.eos_ids = source.eos_ids()
        # Apart from the host's memory.
        is_apart = options.get("device", "cpu") not in ("cpu", "reference")
        self._step = self._compile(self._step_and_choose if is_apart else self._step_alone, (1,))
        for arguments in self._typical_steps().values():
            self._step.prepare(*arguments)

    @property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's tokenizer. One that has none still works on ids."""
        return self._source.tokenizer

    @property
    def bytes_per_weight(self) -> float:
        """The mean over all of the weights, with their scales."""
        return bytes_per_weight(self._network)

    def logits(self, ids: Iterable[int], *, images: Iterable[Any] = ()) -> NDArray[np.float32]:
        """The logits after each position, from an empty context: `[positions, vocab_size]`."""
        prompt = self._prompts.filled(ids, images)
        logits = np.empty((len(prompt), self.vocab_size), np.float32)
        with self._lock:
            self._cached.clear()
            for start in range(0, len(prompt), self._chunk):
                logits[start : start + self._chunk] = self._feed(self._all_logits, prompt)
        return logits

    def surprise(self, ids: Iterable[int]) -> NDArray[np.float64]:
        """Minus the log-probability of each of `ids` but the first, given those before it.

        Only one chunk's logits are held at a time.
        """
        ids = self._prompts.text(ids)
        nats, prompt = np.empty(len(ids) - 1), Prompt(ids)
        with self._lock:
            self._cached.clear()
            for start in range(0, len(nats), self._chunk):
                targets = ids[start + 1 : start + 1 + self._chunk]
                rows = np.asarray(self._feed(self._all_logits, prompt))
                for place, (row, target) in enumerate(zip(rows, targets, strict=False), start):
                    shifted = row - row.max()
                    nats[place] = np.log(np.exp(shifted).sum(dtype=np.float64)) - shifted[target]
        return nats

    def generate(
        self,
        ids: Iterable[int],
        *,
        images: Iterable[Any] = (),
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> Iterator[int]:
        """Yield each token that follows `ids`, as it is made.

        It ends before an end token, after `max_tokens`, or when the context is full. A prefix
        that `ids` shares with the call before is not computed again. `images` are files or Pillow
        images, one for each image token in `ids`.
        """
        # Checked outside the generator, so that a mistake is raised by the call that made it.
        sampler, prompt = (
            Sampler(temperature, top_k, top_p, seed),
            self._prompts.filled(ids, images),
        )
        count = self.context - len(prompt) + 1  # The last token is never fed back.
        if max_tokens is not None:
            count = min(count, whole_number("max_tokens", max_tokens, 0))
        return self._generate(prompt, count, sampler, frozenset() if ignore_eos else self.eos_ids)

    def positions(self, ids: Iterable[int], *, images: Iterable[Any] = ()) -> int:
        """How much of the context a prompt takes: an image takes many positions."""
        return self._prompts.positions(ids, images)

    def reset(self) -> None:
        """Forget the cached prefix, so that the next call computes all of its prompt."""
        with self._lock:
            self._cached.clear()

    def tune(self, seconds: float) -> None:
        """Search for that much longer, in equal parts for each program. It is remembered."""
        seconds, programs = non_negative("seconds", seconds), self._programs()
        with self._lock:
            for program, arguments in programs.values():
                program.tune(seconds / len(programs), *arguments)

    def reports(self) -> dict[str, Any]:
        """What the compiler built for the `"prompt"`, a `"decode"` step and any `"image"` tile."""
        return {name: program.report(*args) for name, (program, args) in self._programs().items()}

    def timelines(self) -> dict[str, Any]:
        """What each worker did when, in one call of each program."""
        with self._lock:
            self._cached.clear()  # These steps write over the cache.
            timelines = {}
            for name, (program, arguments) in self._programs().items():
                program(*arguments)  # A first call would show page faults and waking.
                timelines[name] = program.timeline(*arguments)
        return timelines

    def cost(self, tokens: int, length: int) -> Cost:
        """The least work that takes in `tokens` new tokens, for a total of `length`."""
        return forward_cost(self._network, tokens, length)

    def _generate(
        self, ids: Prompt, count: int, sampler: Sampler, ends: frozenset[int]
    ) -> Iterator[int]:
        for _ in range(count):
            logits, *chosen = self._next_step(ids)
            token = int(chosen[-1]) if chosen and sampler.is_greedy else -1
            if token < 0:
                token = sampler(np.asarray(logits).reshape(-1))
            if token in ends:
                return
            ids.append(token)
            yield token

    def _step_alone(self, tokens: lm.Tensor, length: int) -> tuple[lm.Tensor, ...]:
        return (self._network.step(tokens, length),)

    def _step_and_choose(self, tokens: lm.Tensor, length: int) -> tuple[lm.Tensor, ...]:
        """The likeliest token comes too, or -1, so that the logits need not leave their device.

        As a result of its own, the largest logit is found by many workers and not by one.
        """
        logits = self._network.step(tokens, length)
        largest = lm.max(logits)
        first = lm.min(
            lm.where(logits == largest, lm.arange(self.vocab_size, dtype=lm.int32), 2**31 - 1)
        )
        return logits, largest, lm.where(lm.isfinite(largest), first, -1)

    def _next_step(self, ids: Prompt) -> tuple[lm.Tensor, ...]:
        with self._lock:
            # The last token runs even if it is cached, for its logits.
            del self._cached[len(ids) - 1 :]
            # A generator only appends to its list, so the cache still holds a prefix of it.
            if ids is not self._last_fed and self._cached != ids[: len(self._cached)]:
                differs = (i for i, token in enumerate(self._cached) if token != ids[i])
                del self._cached[next(differs) :]
            while len(self._cached) < len(ids):
                results = self._feed(self._step, ids)
        return results

    def _feed(self, function: Any, ids: Prompt) -> Any:
        """Run the next chunk of `ids`, of which the cache holds a prefix."""
        start = len(self._cached)
        chunk = ids[start : start + self._chunk]
        tokens = self._sight.show(chunk) if self._sight else chunk
        results = function(np.array(tokens, np.int32), start + len(tokens))
        self._cached += chunk
        self._last_fed = ids
        return results

    @cached_property
    def _all_logits(self) -> Any:
        return self._compile(self._network.logits, buckets=())

    def _compile(self, function: Any, buckets: tuple[int, ...]) -> Any:
        dynamic = {
            "tokens": {0: lm.Dim("tokens", max=self._chunk, buckets=buckets)},
            "length": lm.Dim("length", max=self.context, buckets=()),
        }
        return lm.compile(function, dynamic=dynamic, **self._options)

    def _typical_steps(self) -> dict[str, tuple[NDArray[np.int32], int]]:
        """Arguments for each bucket, at the sizes that the search should time."""
        return {
            "prompt": (np.zeros(self._chunk, np.int32), min(2 * self._chunk, self.context)),
            "decode": (np.zeros(1, np.int32), self._chunk),
        }

    def _programs(self) -> dict[str, tuple[Any, tuple[Any, ...]]]:
        steps = {name: (self._step, args) for name, args in self._typical_steps().items()}
        return {**steps, "image": self._sight.program()} if self._sight else {**steps}
