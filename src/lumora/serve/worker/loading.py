"""Loads a worker's model, and creates a request handler for each API that the model serves.

It also reports the model's metadata, which the server stores with each version:

- `kind` and `routes`: what the model is, and which routes it serves.
- `memory`: the bytes that a worker is expected to need.
- `inputs`, `outputs`, `batch` and `batch_refusal`: a function's tensors, its batch dimension, or
  the reason why it cannot be batched.
- `context` and `at_once`: the context length, and how many sequences one step can decode.
"""

from typing import Any

from lumora.errors import LumoraError
from lumora.formats import Archive
from lumora.serve.limits import MIB
from lumora.serve.protocol import WorkerSpec
from lumora.serve.worker.handler import RequestHandler

_BASE_BYTES = 96 * MIB  # The interpreter and its modules, with room for a few requests.


def load_handlers(spec: WorkerSpec) -> tuple[list[RequestHandler], dict[str, Any]]:
    """An exported encoder or classifier gets two handlers: for tensors, and for its own routes."""
    archive, handlers = Archive(spec.source) if spec.is_exported else None, []
    options = {"device": spec.device, "threads": spec.threads, "search": spec.search}
    if archive and archive.kind not in ("language", "speech"):
        handlers.append(_tensor_handler(archive, spec, options))
    if not archive or archive.kind not in ("function", "diffusion"):
        handlers.append(_openai_handler(archive, spec, options))
    metadata: dict[str, Any] = {"at_once": 0, "batch": None, "inputs": [], "outputs": []}
    for handler in handlers:
        metadata |= handler.metadata
    metadata["routes"] = [route for handler in handlers for route in handler.metadata["routes"]]
    metadata["memory"] = _BASE_BYTES + sum(handler.metadata["memory"] for handler in handlers)
    return handlers, metadata


def _tensor_handler(archive: Archive, spec: WorkerSpec, options: dict[str, Any]) -> RequestHandler:
    from lumora.serve.worker.batching import DynamicBatcher

    function = archive.function(**options)
    if function.is_stateful:
        raise LumoraError(
            "this function changes an lm.State, which clients would share and an idle worker "
            "would lose: take the state as an input, and return it"
        )
    scratch = sum(function.compiled.report(*sample).scratch_bytes for sample in function.samples())
    handler = DynamicBatcher(function, spec)
    handler.metadata |= {"kind": archive.kind, "memory": archive.weight_bytes + scratch}
    return handler


def _openai_handler(archive: Archive | None, spec: WorkerSpec, options: Any) -> RequestHandler:
    # These imports are slow, and a worker that serves a function does not need them.
    from lumora import models
    from lumora.serve.worker.openai import classification
    from lumora.serve.worker.openai.embeddings import EmbeddingHandler
    from lumora.serve.worker.openai.generation import GenerationHandler
    from lumora.serve.worker.openai.transcriptions import TranscriptionHandler

    source = archive or spec.source
    kind = models.kind_of(source)
    if kind.name == "encoder":
        return EmbeddingHandler(models.load_encoder(source, **options), spec.name, spec.max_batch)
    if kind.name == "text_classifier":
        classifier = models.load_text_classifier(source, **options)
        return classification.TextClassifierHandler(classifier, spec.name, spec.max_batch)
    if kind.name == "classifier":
        return classification.ImageClassifierHandler(
            models.load_classifier(source, **options), spec.name
        )
    if kind.name == "speech":
        precision: Any = {x: spec.model_options.get(x) for x in ("quantize", "kv_cache")}
        return TranscriptionHandler(models.load_transcriber(source, **precision, **options))
    if kind.name != "language":
        remedy = "serve the file that `lumora export` makes of it"
        raise LumoraError(f"{spec.source} is {kind.noun}: {remedy}")
    model = models.load_language_model(source, **options, **spec.model_options)
    draft = None if spec.draft is None else model.load_draft(spec.draft)
    handler = GenerationHandler(model, spec.name, spec.speculate, draft)
    if spec.precompile:
        handler.prepare()
    # This worker also imports the model library and llguidance, so it gets a second allowance.
    handler.metadata["memory"] = _BASE_BYTES + sum(x.memory_bytes for x in (model, draft) if x)
    return handler
