"""Serves a language model with continuous batching: every choice is a sequence of one engine."""

import time
from dataclasses import dataclass, field
from typing import Any

from lumora.errors import LumoraError
from lumora.models import Model
from lumora.serve.parsing import parse
from lumora.serve.worker.handler import JSON_HEADERS, WorkerRequest
from lumora.serve.worker.openai import prompts
from lumora.serve.worker.openai.choices import ChoiceOutput, ChoiceState
from lumora.serve.worker.openai.prompts import ModelVocabulary, PreparedPrompt
from lumora.serve.worker.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from lumora.serve.worker.openai.responses import ResponsesRequest, ResponsesWriter
from lumora.serve.worker.openai.writers import ChatWriter, CompletionWriter, token_usage

_Writer = ChatWriter | CompletionWriter | ResponsesWriter
_HEARTBEAT_SECONDS = 0.25  # Tells the server that a request with no output yet is progressing.
# Each chunk wakes the server and the client, which may take a core from the model's threads.
_CHUNK_INTERVAL_SECONDS = 0.05
_IDLE_SECONDS = 0.5  # After this long without requests, the remaining programs are compiled.
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
_STREAM_HEADERS["x-accel-buffering"] = "no"  # Otherwise nginx would buffer the events.


@dataclass(eq=False)
class _RunningGeneration:
    request: WorkerRequest
    params: GenerationRequest
    writer: _Writer
    choices: list[ChoiceState] = field(default_factory=list)
    # Each engine step evicts the CPU's caches, so outputs are cheaper to format several at a time.
    unformatted: list[tuple[int, ChoiceOutput]] = field(default_factory=list)
    first_token_time: float | None = None
    last_send_time: float = field(default_factory=time.monotonic)
    has_sent_events: bool = False

    @property
    def headers(self) -> dict[str, str]:
        return _STREAM_HEADERS if self.params.stream else JSON_HEADERS

    def take_events(self) -> bytes:
        """Pass the new outputs to the writer. It gives no events unless the request streams."""
        outputs, self.unformatted = self.unformatted, []
        return b"".join(self.writer.add(index, output) for index, output in outputs)


class GenerationHandler:
    def __init__(
        self, model: Model, name: str, speculate: bool | None = None, draft: Model | None = None
    ) -> None:
        self._speculation: dict[str, Any] = {"speculate": speculate, "draft": draft}
        speculates_by_default = draft is not None or not model.engine.samples_on_device
        self._speculates = speculates_by_default if speculate is None else speculate
        self._model, self._name, self._vocabulary = model, name, ModelVocabulary(model)
        self._running: list[_RunningGeneration] = []
        self._is_fully_compiled = False
        self.metadata: dict[str, Any] = {
            "kind": "language",
            "routes": ["chat/completions", "completions", "responses"],
            "context": model.context,
            "at_once": model.engine.max_sequences,
        }

    def submit(self, request: WorkerRequest) -> None:
        params, writer, prepared = self._parse(request.fields["route"], request.body)
        running, owner = _RunningGeneration(request, params, writer), request.fields["owner"]
        try:
            for prompt in prepared:
                for i in range(params.n):
                    running.choices.append(
                        ChoiceState(prompt, params, self._vocabulary, i, owner, **self._speculation)
                    )
        except LumoraError:
            for choice in running.choices:
                choice.sequence.close()
            raise
        self._running.append(running)

    def max_wait(self) -> float | None:
        if self._running:
            return 0.0
        return None if self._is_fully_compiled else _IDLE_SECONDS

    def prepare(self) -> None:
        """Compiles the programs that the first answer did not need."""
        self._model.engine.prepare(speculate=self._speculates)
        self._is_fully_compiled = True

    def step(self) -> None:
        if not self._running:  # Compiling only when idle keeps it out of the first answer's time.
            self.prepare()
        for running in [r for r in self._running if r.request.is_cancelled]:
            running.request.abort(**self._release(running))
        self._model.engine.step()
        for running in list(self._running):
            try:
                self._advance(running)
            except LumoraError as error:
                self._send(running, running.take_events())
                running.request.fail(error, **self._release(running))

    def _parse(
        self, route: str, body: bytes
    ) -> tuple[GenerationRequest, _Writer, list[PreparedPrompt]]:
        if route == "completions":
            params = parse(CompletionRequest, body)
            prepared = prompts.completion_prompts(params, self._vocabulary)
            texts = [prompt.text for prompt in prepared]
            return params, CompletionWriter(params, self._name, texts), prepared
        writer: _Writer
        if route == "responses":
            request = parse(ResponsesRequest, body)
            chat = request.as_chat()
            writer = ResponsesWriter(request, chat, self._name, chat.sampling_settings(self._model))
        else:
            chat = parse(ChatRequest, body)
            writer = ChatWriter(chat, self._name)
        return chat, writer, [prompts.chat_prompt(chat, self._vocabulary)]

    def _advance(self, running: _RunningGeneration) -> None:
        """Take each choice's new tokens, and send what is due."""
        now = time.monotonic()
        for index, choice in enumerate(running.choices):
            while choice.sequence.is_ready and not choice.is_finished:
                running.unformatted.append((index, choice.advance()))
                running.first_token_time = running.first_token_time or now
        since_last_send = now - running.last_send_time
        if all(choice.is_finished for choice in running.choices):
            usage = token_usage(running.choices, running.params.n)
            body = running.take_events() + running.writer.finish(usage)
            running.request.finish(body, headers=running.headers, **self._release(running))
        # The first event is sent at once, and later ones at intervals.
        elif not running.has_sent_events or since_last_send >= _CHUNK_INTERVAL_SECONDS:
            events = running.take_events()
            if events or since_last_send >= _HEARTBEAT_SECONDS:
                self._send(running, events)

    def _send(self, running: _RunningGeneration, events: bytes) -> None:
        running.request.send(events, headers=running.headers, gauges=self._gauges())
        running.has_sent_events |= bool(events)
        running.last_send_time = time.monotonic()

    def _release(self, running: _RunningGeneration) -> dict[str, Any]:
        """Free a request's KV cache pages, and return the fields for its final message."""
        self._running.remove(running)
        choices, observations = running.choices, {}
        for choice in choices:
            choice.sequence.close()
        # A prompt counts once for its `n` choices, and only as far as it has been prefilled.
        usage = {
            "seconds": sum(choice.sequence.seconds for choice in choices),
            "input_tokens": sum(choice.prefilled_tokens for choice in choices[:: running.params.n]),
            "output_tokens": sum(choice.output_tokens for choice in choices),
        }
        if first := running.first_token_time:
            observations["time_to_first_token_seconds"] = first - running.request.arrival_time
            decode_steps = max(choice.output_tokens for choice in choices) - 1
            if decode_steps > 0:
                observations["tokens_per_second"] = decode_steps / (time.monotonic() - first)
        return {"usage": usage, "observations": observations, "gauges": self._gauges()}

    def _gauges(self) -> dict[str, int]:
        engine = self._model.engine
        pages = {f"{name}_pages": count for name, count in engine.pages()._asdict().items()}
        return pages | {"preemptions": engine.preemptions}
