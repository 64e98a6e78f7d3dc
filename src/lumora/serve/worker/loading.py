"""From what a worker is told to load, to what serves it."""

from typing import Any

from lumora.errors import LumoraError
from lumora.formats import Archive
from lumora.serve.interface import Spec
from lumora.serve.settings import MIB
from lumora.serve.worker.jobs import Handler, Job

# The interpreter and its modules, with room for a few requests.
_BASE_BYTES = 96 * MIB


class Handlers:
    """A model may answer more than one protocol. Each request goes to the one with its route."""

    def __init__(self, spec: Spec) -> None:
        self._handlers: list[Handler] = []
        self.description: dict[str, Any] = {"routes": [], "memory": _BASE_BYTES, "at_once": 0}
        self.description |= {"batch": None, "inputs": [], "outputs": []}
        archive = Archive(spec.source) if spec.is_file else None
        if archive and archive.kind != "language":
            self._add_function(archive, spec)
        if not archive or archive.kind in ("language", "encoder"):
            self._add_library_model(archive, spec)

    def submit(self, job: Job) -> None:
        for handler in self._handlers:
            if job.fields["route"] in handler.description["routes"]:
                return handler.submit(job)
        raise LumoraError(
            "this model takes text, not tensors: call it through OpenAI's API, at /v1"
        )

    def patience(self) -> float | None:
        return min((x for h in self._handlers if (x := h.patience()) is not None), default=None)

    def step(self) -> None:
        for handler in self._handlers:
            if handler.patience() is not None:
                handler.step()

    def _add(self, handler: Handler, kind: str, memory: int) -> None:
        self._handlers.append(handler)
        sums = {"routes": handler.description["routes"], "memory": memory}
        totals = {name: self.description[name] + x for name, x in sums.items()}
        self.description |= handler.description | totals | {"kind": kind}

    def _add_function(self, archive: Archive, spec: Spec) -> None:
        from lumora.serve.worker.batching import Batcher

        function = archive.function(device=spec.device, threads=spec.threads, search=spec.search)
        if function.is_stateful:
            raise LumoraError(
                "this function changes an lm.State, which callers would share and an idle worker "
                "would lose: take that as an input, and return it"
            )
        scratch = sum(function.compiled.report(*x).scratch_bytes for x in function.samples())
        self._add(Batcher(function, spec), archive.kind, archive.weight_bytes + scratch)

    def _add_library_model(self, archive: Archive | None, spec: Spec) -> None:
        # A function's worker starts without these.
        from lumora import models
        from lumora.models import kinds
        from lumora.models.checkpoints.packed import PackedSource
        from lumora.serve.worker.openai.embeddings import Embedding
        from lumora.serve.worker.openai.generation import Generation

        machine: dict[str, Any] = dict(device=spec.device, threads=spec.threads, search=spec.search)
        source = PackedSource(archive) if archive else spec.source
        try:
            model = models.load_language_model(source, **machine, **spec.options)
        except kinds.WrongKindError as error:
            if error.kind is not kinds.ENCODER:
                remedy = "serve the file that `lumora export` makes of it"
                raise LumoraError(f"{spec.source} is {error.kind.noun}: {remedy}") from error
            encoder = models.Encoder(error.source, **machine)
            return self._add(Embedding(encoder, spec.name), "encoder", encoder.memory_bytes)
        if spec.is_rehearsal:
            model.engine.prepare()
        self._add(Generation(model, spec.name), "language", _BASE_BYTES + model.memory_bytes)
