"""Samples one choice's tokens, applying the request's penalties, logit bias and grammar."""

import math
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from lumora.models import Model, Penalties
from lumora.serve.errors import ApiError
from lumora.serve.worker.openai.grammars import GrammarState
from lumora.serve.worker.openai.requests import GenerationRequest

Logits = NDArray[np.float32]
_MIN_LOGPROB = -9999.0  # JSON has no infinity, so the OpenAI API reports this value.


class ChoiceSampler:
    def __init__(
        self, params: GenerationRequest, prompt: list[int], model: Model, index: int
    ) -> None:
        seed = None
        if params.seed is not None and params.seed != -1:  # As in llama.cpp, -1 means no seed.
            seed = params.seed % 2**64 + (index << 64)  # Each of the `n` choices gets its own.
        settings = params.sampling_settings(model)
        self._sample, self._repetition = settings.sampler(seed), Penalties(settings, prompt)
        self._frequency, self._presence = params.frequency_penalty, params.presence_penalty
        self._counts = Counter[int]()
        self._logit_bias = {int(token): bias for token, bias in params.logit_bias.items()}
        if max(self._logit_bias, default=0) >= model.vocab_size:
            message = f"logit_bias names a token outside the vocabulary of {model.vocab_size}"
            raise ApiError(400, message, param="logit_bias")

    def sample(self, raw_logits: Logits, grammar: GrammarState | None) -> int:
        logits = self._repetition(raw_logits)
        if self._counts and (self._frequency or self._presence):
            counts = np.array(list(self._counts.values()))
            logits = logits.copy()
            logits[list(self._counts)] -= counts * self._frequency + self._presence
        if self._logit_bias:
            logits = logits.copy()
            logits[list(self._logit_bias)] += list(self._logit_bias.values())
        if grammar:
            logits = grammar.mask(logits)
            # The grammar may need a token that the checkpoint's settings have ruled out.
            if not self._repetition.is_neutral and logits.max() == -np.inf:
                logits = grammar.mask(raw_logits)
        token = self._sample(logits)
        self._repetition.add(token)
        self._counts[token] += 1
        return token


def logprobs(logits: Logits, token: int, top: int) -> list[tuple[int, float]]:
    """The token and its log probability: first for `token`, and then for the `top` likeliest."""
    shifted = logits - logits.max()
    log_sum = math.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(-shifted, min(top, len(logits) - 1))[:top] if top else np.arange(0)
    tokens = [token, *sorted(map(int, best), key=lambda t: -shifted[t])]
    return [(t, max(float(shifted[t]) - log_sum, _MIN_LOGPROB)) for t in tokens]
