"""Serves a speech recogniser at `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from lumora.errors import LumoraError
from lumora.models import Transcriber, Transcription
from lumora.serve.errors import ApiError
from lumora.serve.forms import Form
from lumora.serve.parsing import validate
from lumora.serve.worker.handler import JSON_HEADERS, WorkerRequest
from lumora.serve.worker.openai.requests import not_implemented

_TASKS = {"audio/transcriptions": "transcribe", "audio/translations": "translate"}
_GRANULARITIES = "timestamp_granularities[]", "timestamp_granularities"
_MAX_DECODED = 4  # Recordings whose samples are in memory at once. The others wait as files.
_FRAMES_PER_SECOND = 100  # The unit of a segment's `seek`.


class _TranscriptionRequest(BaseModel, allow_inf_nan=False):
    """A field that is empty counts as absent."""

    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False


@dataclass(eq=False)
class _RunningTranscription:
    request: WorkerRequest
    params: _TranscriptionRequest
    progress: Iterator[Transcription]
    so_far: Transcription | None = None
    usage: dict[str, Any] = field(default_factory=lambda: {"seconds": 0.0, "output_tokens": 0})


class TranscriptionHandler:
    """A step is one window of 30 seconds. Requests take turns, so a short one is not held up."""

    def __init__(self, model: Transcriber) -> None:
        self._model = model
        self._running: list[_RunningTranscription] = []
        self.metadata: dict[str, Any] = {"kind": model.kind.name, "routes": list(_TASKS)}
        self.metadata |= {"at_once": _MAX_DECODED, "memory": model.memory_bytes}

    def submit(self, request: WorkerRequest) -> None:
        form = Form(request.body, request.fields["content_type"])
        params = _parse(form)
        if (file := form.one("file")) is None:
            raise ApiError(400, "the form needs a recording as its field `file`", param="file")
        options = params.model_dump(include={"language", "prompt", "temperature"})
        progress = self._progress([bytes(file)], task=_TASKS[request.fields["route"]], **options)
        self._running.append(_RunningTranscription(request, params, progress))

    def max_wait(self) -> float | None:
        return 0.0 if self._running else None

    def step(self) -> None:
        for running in [r for r in self._running if r.request.is_cancelled]:
            self._running.remove(running)
            running.request.abort(usage=running.usage)
        if not self._running:
            return
        running, start = self._running.pop(0), time.perf_counter()
        try:
            so_far = next(running.progress, None)
        except LumoraError as error:
            running.request.fail(error, usage=running.usage)
        except MemoryError:
            running.request.fail(ApiError(413, "there is not enough memory for this recording"))
        else:
            running.usage["seconds"] += time.perf_counter() - start
            self._advance(running, so_far)
        for waiting in self._running:
            waiting.request.send()  # A heartbeat.

    def _progress(self, file: list[bytes], **options: Any) -> Iterator[Transcription]:
        """`file` is popped from its list, so it is freed once the first step has decoded it."""
        yield from self._model.progress(file.pop(), **options)

    def _advance(self, running: _RunningTranscription, so_far: Transcription | None) -> None:
        if so_far is not None:
            running.so_far = so_far
            running.usage["output_tokens"] = sum(len(x.tokens) for x in so_far.segments)
            return self._running.insert(_MAX_DECODED - 1, running)
        assert running.so_far
        task = _TASKS[running.request.fields["route"]]
        body, headers = _response(running.so_far, running.params.response_format, task)
        running.request.finish(body, headers=headers, usage=running.usage)


def _parse(form: Form) -> _TranscriptionRequest:
    names = _TranscriptionRequest.model_fields
    if unknown := form.parts.keys() - {"file", *_GRANULARITIES, *names}:
        raise not_implemented(min(unknown)[:80].strip() or "a field with a blank name")
    if others := {x for name in _GRANULARITIES for x in form.texts(name)} - {"segment", ""}:
        raise not_implemented(f"timestamp_granularities {min(others)[:40]!r}", "ask for segment")
    params = validate(_TranscriptionRequest, {x: text for x in names if (text := form.text(x))})
    if params.stream:
        raise not_implemented("stream")
    return params


def _response(result: Transcription, output_format: str, task: str) -> tuple[bytes, dict[str, str]]:
    if output_format in ("text", "srt", "vtt"):
        text = f"{result.text}\n" if output_format == "text" else getattr(result, output_format)()
        kind = "text/vtt" if output_format == "vtt" else "text/plain"
        return text.encode(), {"content-type": f"{kind}; charset=utf-8"}
    answer: dict[str, Any] = {"text": result.text}
    if output_format == "verbose_json":
        segments = [
            {"id": index, "seek": round(x.start * _FRAMES_PER_SECOND), **x._asdict()}
            for index, x in enumerate(result.segments)
        ]
        answer = {"task": task, **result._asdict(), "segments": segments}
    answer["usage"] = {"type": "duration", "seconds": math.ceil(result.duration)}
    return to_json(answer), JSON_HEADERS
