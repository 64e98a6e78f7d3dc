"""Serves a text encoder at `/v1/embeddings`."""

import base64
from functools import partial
from typing import Any

import numpy as np

from lumora.models import Encoder
from lumora.serve.errors import ApiError, check_finite, errors_attributed_to
from lumora.serve.parsing import parse
from lumora.serve.worker.handler import WorkerRequest
from lumora.serve.worker.openai.requests import MAX_TEXTS, EmbeddingRequest, as_batch
from lumora.serve.worker.openai.truncation import Truncation
from lumora.serve.worker.row_batching import Row, RowBatcher, RowJob


class EmbeddingHandler(RowBatcher):
    def __init__(self, encoder: Encoder, name: str, max_batch: int) -> None:
        super().__init__(name, max_batch)
        self._encoder = encoder
        self.metadata = {"kind": "encoder", "routes": ["embeddings"]}
        self.metadata |= {"context": encoder.max_length, "memory": encoder.memory_bytes}

    def _parse(self, request: WorkerRequest) -> RowJob:
        params, encoder = parse(EmbeddingRequest, request.body), self._encoder
        with errors_attributed_to("dimensions"):
            encoder.check_dimensions(params.dimensions)
        prompt = params.model_dump(include={"prompt", "prompt_name"}, exclude_none=True)
        with errors_attributed_to("prompt_name"):
            prompt_tokens = encoder.count_prompt_tokens(**prompt)
        if prompt_tokens >= encoder.max_length:
            problem = f"the prompt has {prompt_tokens:,} tokens, and the limit is"
            raise ApiError(400, f"{problem} {encoder.max_length:,} with the text", param="prompt")
        truncation, rows = Truncation(encoder, params, "input"), []
        for index, given in enumerate(as_batch(params.input, "input", MAX_TEXTS)):
            name = f"input[{index}]"
            if isinstance(given, str):
                part = truncation.shortened(given)
                ids = encoder.tokenize_cut(part, truncation.length, truncation.side, **prompt)
                count = partial(encoder.count_tokens, part, **prompt)
                truncation.check(name, given, len(ids), count, is_whole=part == given)
            elif prompt:
                message = f"{name} is token ids, which take no prompt: send the text itself"
                raise ApiError(400, message, param="input")
            else:
                ids = truncation.ids(name, given)
            rows.append(Row((ids, prompt_tokens if isinstance(given, str) else 0), len(ids)))
        return RowJob(rows, partial(self._respond, params.dimensions, params.encoding_format))

    def _run(self, values: list[Any]) -> list[Any]:
        texts, prompt_tokens = zip(*values, strict=True)
        return list(self._encoder.embed_tokens(texts, prompt_tokens=prompt_tokens))

    def _respond(self, dimensions: int | None, encoding: str, vectors: list[Any]) -> dict[str, Any]:
        shortened, data = self._encoder.shorten(np.array(vectors, "<f4"), dimensions), []
        check_finite(shortened, "values")
        for index, vector in enumerate(shortened):
            embedding = base64.b64encode(vector.data) if encoding == "base64" else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        return {"data": data}
