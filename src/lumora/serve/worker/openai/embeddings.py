"""Serves a text encoder at `/v1/embeddings`, batching the texts of all waiting requests."""

import base64
import time
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from pydantic_core import to_json

from lumora.models import Encoder, too_long
from lumora.serve.errors import ApiError
from lumora.serve.parsing import parse
from lumora.serve.worker.handler import JSON_HEADERS, WorkerRequest
from lumora.serve.worker.openai.requests import EmbeddingRequest, as_batch, not_implemented

_MAX_TEXTS = 2048  # In one request, as in the OpenAI API.
_TEXTS_PER_STEP = 32  # Between steps, the worker reads new requests and cancellations.
# A longer text is at first tokenised only this far, so that a huge one does not block the worker.
_INITIAL_CHARACTERS = 1 << 16


@dataclass(eq=False)
class _RunningEmbedding:
    request: WorkerRequest
    is_base64: bool
    texts: list[list[int]]
    vectors: list[Any] = field(default_factory=list)
    usage: dict[str, Any] = field(default_factory=lambda: {"seconds": 0.0, "input_tokens": 0})


class EmbeddingHandler:
    def __init__(self, encoder: Encoder, name: str, max_batch: int = _TEXTS_PER_STEP) -> None:
        self._encoder, self._name = encoder, name
        self._max_texts = min(max_batch, _TEXTS_PER_STEP)
        self._running: list[_RunningEmbedding] = []
        self.metadata: dict[str, Any] = {"kind": "encoder", "routes": ["embeddings"]}
        self.metadata |= {"context": encoder.max_length, "memory": encoder.memory_bytes}

    def submit(self, request: WorkerRequest) -> None:
        params = parse(EmbeddingRequest, request.body)
        if params.dimensions not in (None, self._encoder.dimensions):
            raise not_implemented(f"dimensions other than {self._encoder.dimensions}")
        limit, side = self._truncation(params)
        inputs = as_batch(params.input, "input", _MAX_TEXTS)
        texts = [self._token_ids(f"input[{i}]", text, limit, side) for i, text in enumerate(inputs)]
        self._running.append(_RunningEmbedding(request, params.encoding_format == "base64", texts))

    def max_wait(self) -> float | None:
        return 0.0 if self._running else None

    def step(self) -> None:
        for running in [r for r in self._running if r.request.is_cancelled]:
            self._running.remove(running)
            running.request.abort(usage=running.usage)
        waiting = ((r, ids) for r in self._running for ids in r.texts[len(r.vectors) :])
        batch, start = list(islice(waiting, self._max_texts)), time.perf_counter()
        vectors = self._encoder.embed_tokens([ids for _, ids in batch])
        seconds, tokens = time.perf_counter() - start, sum(len(ids) for _, ids in batch)
        for (running, ids), vector in zip(batch, vectors, strict=True):
            running.vectors.append(vector)
            running.usage["seconds"] += seconds * len(ids) / tokens
            running.usage["input_tokens"] += len(ids)
        served = {running for running, _ in batch}
        self._running.sort(key=served.__contains__)  # Requests take turns.
        for running in list(self._running):
            if len(running.vectors) < len(running.texts):
                running.request.send()  # A heartbeat.
            else:
                self._finish(running)

    def _truncation(self, params: EmbeddingRequest) -> tuple[int, str | None]:
        """The token limit of a text, and the side to cut a longer one on, or None to reject it."""
        encoder, limit = self._encoder, params.truncate_prompt_tokens
        side = params.truncation_side or encoder.truncation_side
        if limit is None or limit == -1:
            return encoder.max_length, side if params.truncate or limit == -1 else None
        minimum = encoder.min_length
        if not minimum <= limit <= encoder.max_length:
            message = f"truncate_prompt_tokens must be -1 or {minimum} to {encoder.max_length}"
            raise ApiError(400, message, param="truncate_prompt_tokens")
        return limit, side

    def _token_ids(
        self, name: str, text: str | list[int], limit: int, side: str | None
    ) -> list[int]:
        if isinstance(text, str):
            part = self._sufficient_part(text, side)
            # If truncation is off, asking for one token too many shows whether the text fits.
            ids = self._encoder.tokenize_cut(part, limit if side else limit + 1, side or "right")
            if len(ids) > limit:
                count = self._encoder.count_tokens(part)
                tokens = f"{count:,}" if part is text else f"over {count:,}"
                raise _length_error(too_long(name, text, tokens, limit))
            return ids
        if not text:
            raise ApiError(400, f"{name} has no tokens: give at least one", param="input")
        if len(text) > limit and side is None:
            raise _length_error(f"{name} has {len(text):,} tokens, but the limit is {limit:,}")
        if not 0 <= min(text) <= max(text) < self._encoder.vocab_size:
            message = f"{name} has ids from another model's tokenizer: send the text itself"
            raise ApiError(400, message, param="input")
        return text[-limit:] if side == "left" else text[:limit]

    def _sufficient_part(self, text: str, side: str | None) -> str:
        """A part of the text that is itself far over the token limit, or else the whole text."""
        size = _INITIAL_CHARACTERS
        while size < len(text):
            part = text[-size:] if side == "left" else text[:size]
            # With this margin, the word that was cut in two is not among those that are kept.
            if self._encoder.count_tokens(part) > 2 * self._encoder.max_length:
                return part
            size *= 4
        return text

    def _finish(self, running: _RunningEmbedding) -> None:
        self._running.remove(running)
        data = []
        for index, vector in enumerate(np.asarray(running.vectors, "<f4")):
            embedding = base64.b64encode(vector.data) if running.is_base64 else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), running.usage["input_tokens"])
        body = to_json({"object": "list", "data": data, "model": self._name, "usage": usage})
        running.request.finish(body, headers=JSON_HEADERS, usage=running.usage)


def _length_error(problem: str) -> ApiError:
    message = f'{problem}: split it, or send "truncate": true to cut it'
    return ApiError(400, message, param="input", code="context_length_exceeded")
