"""From logits to a token, with the penalties and biases of a request."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lumora.models import Sampler
from lumora.serve.refusals import RefusalError
from lumora.serve.worker.openai.requests import Sampling

Logits = NDArray[np.float32]


class Picker:
    """The choices of one request are numbered, and each has a seed of its own."""

    def __init__(self, wanted: Sampling, prompt: list[int], vocabulary: int, number: int) -> None:
        # As in llama.cpp, -1 asks for no seed.
        seed = None if wanted.seed in (None, -1) else (wanted.seed or 0) % 2**64 + (number << 64)
        self._sampler = Sampler(wanted.temperature, max(wanted.top_k, 0), wanted.top_p, seed)
        self._wanted, self._tokens, self._counts = wanted, list(prompt), Counter[int]()
        self._biases = {int(token): bias for token, bias in wanted.logit_bias.items()}
        penalties = wanted.frequency_penalty, wanted.presence_penalty
        factors = wanted.repetition_penalty, wanted.repeat_penalty
        self._is_plain = (penalties, factors, self._biases) == ((0, 0), (1, 1), {})
        if max(self._biases, default=0) >= vocabulary:
            message = f"logit_bias names a token outside the vocabulary of {vocabulary}"
            raise RefusalError(400, message, param="logit_bias")

    def __call__(self, logits: Logits, mask: Callable[[Logits], Logits] | None) -> int:
        logits, wanted = self._adjusted(logits), self._wanted
        logits = mask(logits) if mask else logits
        if wanted.min_p:
            least = logits.max() + wanted.temperature * math.log(wanted.min_p)
            logits = np.where(logits >= least, logits, -np.inf)
        self._tokens.append(token := self._sampler(logits))
        self._counts[token] += 1
        return token

    def _adjusted(self, given: Logits) -> Logits:
        if self._is_plain:
            return given
        wanted, logits = self._wanted, given.copy()
        last = len(self._tokens) if wanted.repeat_last_n < 0 else wanted.repeat_last_n
        # The first is Transformers', over the prompt too. The second is llama.cpp's.
        for factor, count in (
            (wanted.repetition_penalty, len(self._tokens)),
            (wanted.repeat_penalty, last),
        ):
            if factor != 1 and count:
                seen = np.array(self._tokens[-count:])
                logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        if self._counts and (wanted.frequency_penalty or wanted.presence_penalty):
            counts = np.array(list(self._counts.values()))
            penalties = counts * wanted.frequency_penalty + wanted.presence_penalty
            logits[list(self._counts)] -= penalties
        if self._biases:
            logits[list(self._biases)] += list(self._biases.values())
        return logits


def log_probabilities(logits: Logits, token: int, top: int) -> list[tuple[int, float]]:
    """That of `token`, and then of the likeliest. They are the model's own, before any setting."""
    shifted = logits - logits.max()
    total = math.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(-shifted, min(top, len(logits) - 1))[:top] if top else np.arange(0)
    tokens = [token, *sorted(map(int, best), key=lambda x: -shifted[x])]
    return [(x, max(float(shifted[x]) - total, -9999.0)) for x in tokens]
