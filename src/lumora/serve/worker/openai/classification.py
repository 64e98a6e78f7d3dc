"""Serves classifiers at vLLM's `/classify`, and a reranker at Cohere's and Jina's `/v1/rerank`."""

import time
import uuid
from functools import partial
from typing import Any

import numpy as np

from lumora.models import Classifier, TextClassifier, TextScores
from lumora.serve.errors import ApiError, check_finite, errors_attributed_to
from lumora.serve.parsing import parse
from lumora.serve.worker.handler import WorkerRequest
from lumora.serve.worker.openai.conversation import inline_image
from lumora.serve.worker.openai.requests import MAX_TEXTS, ClassifyRequest, RerankRequest, as_batch
from lumora.serve.worker.openai.truncation import Truncation
from lumora.serve.worker.row_batching import Row, RowBatcher, RowJob

_MAX_IMAGES = 256  # In one request.


class TextClassifierHandler(RowBatcher):
    def __init__(self, model: TextClassifier, name: str, max_batch: int) -> None:
        super().__init__(name, max_batch)
        self._model = model
        routes = ["rerank", "classify"] if len(model.labels) == 1 else ["classify"]
        self.metadata = {"kind": model.kind.name, "routes": routes}
        self.metadata |= {"context": model.max_length, "memory": model.memory_bytes}

    def _parse(self, request: WorkerRequest) -> RowJob:
        if request.fields["route"] == "rerank":
            return self._parse_rerank(parse(RerankRequest, request.body))
        params = parse(ClassifyRequest, request.body)
        truncation = Truncation(self._model, params, "input")
        rows = [
            self._row(f"input[{index}]", [given] if isinstance(given, str) else given, truncation)
            for index, given in enumerate(as_batch(params.input, "input", MAX_TEXTS))
        ]
        return RowJob(rows, partial(_labels, self._model.labels, params.use_activation))

    def _parse_rerank(self, params: RerankRequest) -> RowJob:
        truncation = Truncation(self._model, params, "documents")
        query, *documents = (
            x if isinstance(x, str) else x.text for x in (params.query, *params.documents)
        )
        rows = [
            self._row(f"the query with documents[{index}]", [query, document], truncation)
            for index, document in enumerate(documents)
        ]
        returned = documents if params.return_documents else None
        return RowJob(
            rows, partial(_ranking, returned, params.top_n or None, params.use_activation)
        )

    def _row(self, name: str, texts: list[Any], truncation: Truncation) -> Row:
        parts = [truncation.shortened(text) for text in texts]
        given = parts[0] if len(parts) == 1 else (parts[0], parts[1])
        tokens = self._model.tokenize_cut(given, truncation.length, truncation.side)
        count = partial(self._model.count_tokens, given)
        truncation.check(name, texts[-1], len(tokens.ids), count, is_whole=parts == texts)
        return Row(tokens, len(tokens.ids))

    def _run(self, values: list[Any]) -> list[Any]:
        return list(zip(*self._model.score_tokens(values), strict=True))


class ImageClassifierHandler(RowBatcher):
    """Each image runs alone, so one that is damaged fails only its own request."""

    def __init__(self, model: Classifier, name: str) -> None:
        super().__init__(name, max_batch=1)
        self._model = model
        self.metadata = {"kind": model.kind.name, "routes": ["classify"]}
        self.metadata["memory"] = model.memory_bytes

    def _parse(self, request: WorkerRequest) -> RowJob:
        params, rows = parse(ClassifyRequest, request.body), []
        for index, url in enumerate(as_batch(params.input, "input", _MAX_IMAGES)):
            if not isinstance(url, str):
                raise ApiError(400, f"input[{index}] must be one image's data URL", param="input")
            # Pixels are far larger than their file, so an image is decoded only when it is run.
            rows.append(Row((index, inline_image(url, "input"))))
        return RowJob(rows, partial(_labels, self._model.labels, params.use_activation))

    def _run(self, values: list[Any]) -> list[Any]:
        ((index, file),) = values
        with errors_attributed_to("input", f"input[{index}]: "):
            return [self._model.scores(file)]


def _labels(labels: list[str], use_activation: bool, results: list[Any]) -> dict[str, Any]:
    data = []
    for index, (logits, probabilities, *_) in enumerate(results):
        check_finite(logits, "logits")
        values = (probabilities if use_activation else logits).tolist()
        label = labels[np.argmax(logits)]
        data.append({"index": index, "label": label, "probs": values, "num_classes": len(labels)})
    return {"id": f"classify-{uuid.uuid4().hex}", "created": int(time.time()), "data": data}


def _ranking(
    documents: list[str] | None, top_n: int | None, use_activation: bool, results: list[Any]
) -> dict[str, Any]:
    scores = TextScores(*np.stack(results, axis=1))
    check_finite(scores.logits, "logits")
    values, ranked = (scores.relevance if use_activation else scores.logits)[:, 0].tolist(), []
    for index in scores.order()[:top_n]:
        document = {} if documents is None else {"document": {"text": documents[index]}}
        ranked.append({"index": index, "relevance_score": values[index], **document})
    return {"id": f"rerank-{uuid.uuid4().hex}", "results": ranked}
