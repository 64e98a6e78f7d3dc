"""Serving a text encoder: the texts of all requests that wait are run together."""

import base64
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic_core import to_json

from lumora.models import Encoder
from lumora.serve.parsing import parse
from lumora.serve.refusals import RefusalError
from lumora.serve.worker.jobs import Job
from lumora.serve.worker.openai.requests import Embeddings, listed, not_implemented

MOST_TEXTS, _TEXTS_A_STEP = 2048, 32
# Text past this cannot be among the tokens that the model reads, and would only cost time.
_MOST_CHARACTERS_A_TOKEN = 64


@dataclass(eq=False)
class _Request:
    job: Job
    is_base64: bool
    texts: list[list[int]]
    vectors: list[Any] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def used(self) -> dict[str, Any]:
        tokens = sum(map(len, self.texts[: len(self.vectors)]))
        return {"seconds": self.seconds, "input_tokens": tokens}


class Embedding:
    def __init__(self, encoder: Encoder, name: str) -> None:
        self._encoder, self._name = encoder, name
        self._requests: list[_Request] = []
        self.description: dict[str, Any] = {"routes": ["embeddings"], "context": encoder.max_length}

    def submit(self, job: Job) -> None:
        wanted, encoder = parse(Embeddings, job.payload), self._encoder
        if wanted.dimensions not in (None, encoder.dimensions):
            raise not_implemented(f"dimensions other than {encoder.dimensions}")
        texts = [self._ids(text) for text in listed(wanted.input, "input", MOST_TEXTS)]
        self._requests.append(_Request(job, wanted.encoding_format == "base64", texts))

    def patience(self) -> float | None:
        return 0.0 if self._requests else None

    def step(self) -> None:
        for request in [x for x in self._requests if x.job.is_cancelled]:
            self._requests.remove(request)
            request.job.give_up(used=request.used)
        waiting = (
            (request, ids)
            for request in self._requests[:_TEXTS_A_STEP]
            for ids in request.texts[len(request.vectors) :][:_TEXTS_A_STEP]
        )
        rows, start = list(waiting)[:_TEXTS_A_STEP], time.perf_counter()
        vectors = self._encoder.embed_tokens([ids for _, ids in rows])
        seconds, tokens = time.perf_counter() - start, sum(len(ids) for _, ids in rows)
        for (request, ids), vector in zip(rows, vectors, strict=True):
            request.vectors.append(vector)
            request.seconds += seconds * len(ids) / tokens
        for request in list(self._requests):
            if len(request.vectors) == len(request.texts):
                self._requests.remove(request)
                headers = {"content-type": "application/json"}
                request.job.finish(self._body(request), headers=headers, used=request.used)
            else:
                request.job.send()

    def _ids(self, text: str | list[int]) -> list[int]:
        encoder = self._encoder
        if isinstance(text, str):
            if len(text) > 2 * (most := encoder.max_length * _MOST_CHARACTERS_A_TOKEN):
                text = text[:most] + text[-most:]  # A checkpoint may keep either end.
            return encoder.tokenize(text)
        if not 0 < len(text) <= encoder.max_length:
            message = f"input must have 1 to {encoder.max_length} tokens, not {len(text)}"
            raise RefusalError(400, message, param="input", code="context_length_exceeded")
        if not 0 <= min(text) <= max(text) < encoder.vocab_size:
            message = "input has ids from another model's tokenizer: send the text itself"
            raise RefusalError(400, message, param="input")
        return text

    def _body(self, request: _Request) -> bytes:
        def shown(vector: Any) -> Any:
            return (
                base64.b64encode(np.asarray(vector, "<f4").data)
                if request.is_base64
                else vector.tolist()
            )

        data = [
            {"object": "embedding", "index": index, "embedding": shown(vector)}
            for index, vector in enumerate(request.vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), request.used["input_tokens"])
        return to_json({"object": "list", "data": data, "model": self._name, "usage": usage})
