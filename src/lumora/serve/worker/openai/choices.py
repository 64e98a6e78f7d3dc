"""Generates one choice of a request token by token, with its penalties, logit bias and grammar."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.models import IncrementalDetokenizer, Model, Penalties, Sampler
from lumora.serve.errors import ApiError
from lumora.serve.worker.openai.grammars import GrammarState
from lumora.serve.worker.openai.output_parser import OutputParser
from lumora.serve.worker.openai.prompts import ModelVocabulary, PreparedPrompt
from lumora.serve.worker.openai.requests import GenerationRequest
from lumora.serve.worker.openai.tool_parser import TextDelta

_DETOKENIZER_CONTEXT = 8  # How a token is spelled can depend on the few tokens before it.
Logits = NDArray[np.float32]
_MIN_LOGPROB = -9999.0  # JSON has no infinity, so the OpenAI API reports this value.


class ChoiceOutput(NamedTuple):
    """What one choice has produced since its last output, with a logprobs entry for each token."""

    deltas: list[TextDelta]
    logprobs: list[dict[str, Any]]
    finish_reason: str | None = None


class ChoiceState:
    """One of the `n` choices for a prompt. It owns one sequence in the engine.

    `owner` identifies the API key, which keeps each key's prefix cache apart from the others.
    """

    def __init__(
        self,
        prompt: PreparedPrompt,
        params: GenerationRequest,
        vocabulary: ModelVocabulary,
        index: int,
        owner: int,
        speculate: bool | None = None,
        draft: Model | None = None,
    ) -> None:
        self._prompt, self._vocabulary, model = prompt, vocabulary, vocabulary.model
        # An encoder takes the prompt, so the answer does not continue it.
        preceding = model.decoder_start if model.has_encoder else prompt.ids
        self._sampler = _ChoiceSampler(params, preceding, model, index)
        self._ignore_eos = params.ignore_eos and not prompt.grammar
        context = () if prompt.is_chat else preceding[-_DETOKENIZER_CONTEXT:]
        self._detokenizer = IncrementalDetokenizer(vocabulary.decode, context)
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._parser = OutputParser(
            [] if prompt.grammar else list(filter(None, stops)),  # A stop would break the JSON.
            prompt.tools,
            self._enforce_tool_grammar,
            may_reason=prompt.is_chat,
            starts_in_reasoning=prompt.starts_in_reasoning,
            is_constrained=bool(prompt.grammar),
        )
        self._grammar: GrammarState | None = None
        self._held_logprobs: list[dict[str, Any]] = []
        limits = params.token_limits()
        self.sequence = model.sequence(
            prompt.ids,
            images=prompt.images,
            owner=owner,
            sampler=self._sampler.plain if prompt.top_logprobs is None else None,
            max_tokens=min(limits, default=None),
            ignore_eos=self._ignore_eos,
            speculate=speculate,
            draft=draft,
        )
        self._has_encoder = model.has_encoder
        self.prompt_tokens = len(prompt.ids if model.has_encoder else self.sequence)
        self.output_tokens = self.reasoning_tokens = 0
        self._max_tokens = min([model.room(self.prompt_tokens), *limits])
        self.is_finished = False
        try:
            self._constrain_next_token()
        except ApiError:
            self.sequence.close()
            raise

    @property
    def cached_tokens(self) -> int:
        """The prompt's tokens that came from the prefix cache. An encoder's are not counted."""
        return 0 if self._has_encoder else self.sequence.reused

    @property
    def prefilled_tokens(self) -> int:
        """How much of the prompt has been run. An encoder runs all of it at once."""
        positions = self.sequence.reused + self.sequence.computed
        if self._has_encoder and positions:
            return self.prompt_tokens
        return min(self.prompt_tokens, positions)

    def advance(self) -> ChoiceOutput:
        """Take the token that the device has drawn, or else sample one from the logits."""
        if not self._max_tokens:
            return self._finish("length", [])
        prompt, parser, sequence = self._prompt, self._parser, self.sequence
        was_reasoning = parser.is_reasoning
        if sequence.is_sampled_on_device:
            token = sequence.token
        else:
            token = self._sampler.sample(sequence.logits, self._grammar)
        self.output_tokens += 1
        if token in self._vocabulary.model.eos_ids and (self._grammar or not self._ignore_eos):
            return self._finish("stop", [])
        if self._grammar:
            self._grammar.advance(token)
        deltas = parser.feed(self._detokenizer.add(token))
        if was_reasoning or parser.is_reasoning:
            self.reasoning_tokens += 1
        elif prompt.top_logprobs is not None:
            pairs = _logprobs(sequence.logits, token, prompt.top_logprobs)
            entry, *top = (self._vocabulary.logprob_entry(*pair) for pair in pairs)
            self._held_logprobs.append(entry | {"top_logprobs": top})
        if parser.hit_stop_string:
            return self._finish("stop", deltas)
        if self.output_tokens == self._max_tokens:
            return self._finish("length", deltas)
        sequence.append(token)
        self._constrain_next_token()
        return self._output(deltas)

    def _constrain_next_token(self) -> None:
        """The prompt's grammar holds from the end of any reasoning. The device needs its mask."""
        if self._prompt.grammar and not (self._grammar or self._parser.is_reasoning):
            self._grammar = self._prompt.grammar.copy()
        if self._grammar and self.sequence.is_sampled_on_device:
            self.sequence.constrain(self._grammar.bitmask())

    def _output(self, deltas: list[TextDelta], finish_reason: str | None = None) -> ChoiceOutput:
        """Logprobs are held back with their text, so that those of a stop string are never sent."""
        if not deltas:
            return ChoiceOutput([], [], finish_reason)
        entries, self._held_logprobs = self._held_logprobs, []
        return ChoiceOutput(deltas, entries, finish_reason)

    def _finish(self, reason: str, deltas: list[TextDelta]) -> ChoiceOutput:
        self.sequence.close()
        self.is_finished, parser = True, self._parser
        if not parser.hit_stop_string:
            deltas += parser.feed(self._detokenizer.flush())
            deltas += parser.finish(is_truncated=reason == "length")
        if parser.hit_stop_string:  # The flushed text may have completed one.
            return self._output(deltas, "stop")
        if reason == "stop" and parser.has_calls:
            reason = "tool_calls"
        return ChoiceOutput(deltas, self._held_logprobs, reason)

    def _enforce_tool_grammar(self, text: str) -> bool:
        """Constrain the rest of the answer to tool calls, if `text` is a valid start of some."""
        grammar = self._prompt.tools.start.after(text) if self._prompt.tools else None
        self._grammar = grammar or self._grammar
        return grammar is not None


class _ChoiceSampler:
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

    @property
    def plain(self) -> Sampler | None:
        """The sampler, if nothing but a grammar changes the logits before it."""
        changes_logits = self._frequency or self._presence or self._logit_bias
        return self._sample if self._repetition.is_neutral and not changes_logits else None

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


def _logprobs(logits: Logits, token: int, top: int) -> list[tuple[int, float]]:
    """The token and its log probability: first for `token`, and then for the `top` likeliest."""
    shifted = logits - logits.max()
    log_sum = math.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(-shifted, min(top, len(logits) - 1))[:top] if top else np.arange(0)
    tokens = [token, *sorted(map(int, best), key=lambda t: -shifted[t])]
    return [(t, max(float(shifted[t]) - log_sum, _MIN_LOGPROB)) for t in tokens]
