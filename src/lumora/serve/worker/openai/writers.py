"""Formats generated output as a chat completion or a completion, whole or as server-sent events."""

import secrets
import string
import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from pydantic_core import to_json

from lumora.serve.worker.openai.choices import ChoiceOutput, ChoiceState
from lumora.serve.worker.openai.requests import ChatRequest, CompletionRequest, GenerationRequest

Json = dict[str, Any]
_MESSAGE_FIELDS = {"content": "content", "reasoning": "reasoning_content"}  # By a delta's kind.


def new_id(prefix: str) -> str:
    return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(24))


def token_usage(choices: list[ChoiceState], n: int) -> Json:
    """The `usage` object of a response. A prompt counts once for all of its `n` choices."""
    prompt_tokens = sum(choice.prompt_tokens for choice in choices[::n])
    completion_tokens = sum(choice.output_tokens for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in choices[::n])},
        "completion_tokens_details": {"reasoning_tokens": sum(c.reasoning_tokens for c in choices)},
    }


class _ChoicesWriter(ABC):
    """What chat completions and completions share: a list of choices, or a chunk for each."""

    def __init__(self, params: GenerationRequest, model: str, id_prefix: str, kind: str) -> None:
        self._is_streaming, self._include_usage = params.stream, params.stream_options.include_usage
        created = int(time.time())
        self._header = {"id": new_id(id_prefix), "object": kind, "created": created, "model": model}
        self._outputs: dict[int, list[ChoiceOutput]] = {}  # Used only without streaming.

    def add(self, index: int, output: ChoiceOutput) -> bytes:
        """Take the next output of choice `index`, and return any events to stream for it."""
        if not self._is_streaming:
            self._outputs.setdefault(index, []).append(output)
            return b""
        usage = {"usage": None} if self._include_usage else {}
        chunks = self._chunks(index, output)
        return b"".join(self._event(choices=[{"index": index, **c}], **usage) for c in chunks)

    def finish(self, usage: Json) -> bytes:
        """Return the final events, or the whole response if the request does not stream."""
        if self._is_streaming:
            usage_event = self._event(choices=[], usage=usage) if self._include_usage else b""
            return usage_event + b"data: [DONE]\n\n"
        choices = []
        for index, outputs in sorted(self._outputs.items()):
            deltas = [delta for output in outputs for delta in output.deltas]
            logprobs = [entry for output in outputs for entry in output.logprobs]
            whole = ChoiceOutput(deltas, logprobs, outputs[-1].finish_reason)
            choices.append({"index": index, **self._choice(index, whole)})
        return to_json(self._header | {"choices": choices, "usage": usage})

    def _event(self, **fields: Any) -> bytes:
        return b"data: %s\n\n" % to_json(self._header | fields)

    @abstractmethod
    def _chunks(self, index: int, output: ChoiceOutput) -> list[Json]:
        """The choice object of each chunk that streams this output."""

    @abstractmethod
    def _choice(self, index: int, output: ChoiceOutput) -> Json:
        """The choice object for a whole answer."""


class ChatWriter(_ChoicesWriter):
    def __init__(self, chat: ChatRequest, model: str) -> None:
        kind = "chat.completion.chunk" if chat.stream else "chat.completion"
        super().__init__(chat, model, "chatcmpl-", kind)
        self._has_logprobs = chat.logprobs
        self._call_counts = Counter[int]()  # For each choice that has begun to stream.

    def _chunks(self, index: int, output: ChoiceOutput) -> list[Json]:
        deltas: list[Json] = []
        if index not in self._call_counts:
            self._call_counts[index] = 0
            deltas.append({"role": "assistant", "content": ""})
        for kind, text in output.deltas:
            if kind in _MESSAGE_FIELDS:
                deltas.append({_MESSAGE_FIELDS[kind]: text})
                continue
            if kind == "call":
                self._call_counts[index] += 1
            call = _new_tool_call(text) if kind == "call" else {"function": {"arguments": text}}
            deltas.append({"tool_calls": [{"index": self._call_counts[index] - 1, **call}]})
        chunks: list[Json] = [{"delta": d, "logprobs": None, "finish_reason": None} for d in deltas]
        if output.finish_reason:
            chunks.append({"delta": {}, "logprobs": None, "finish_reason": output.finish_reason})
        if output.logprobs:  # They go with the last text, or else with the finish reason.
            chunks[len(deltas) - 1 if output.deltas else -1]["logprobs"] = self._logprobs(output)
        return chunks

    def _choice(self, index: int, output: ChoiceOutput) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        for kind, text in output.deltas:
            if kind == "call":
                message.setdefault("tool_calls", []).append(_new_tool_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[_MESSAGE_FIELDS[kind]] = message.get(_MESSAGE_FIELDS[kind], "") + text
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        logprobs = self._logprobs(output)
        return {"message": message, "logprobs": logprobs, "finish_reason": output.finish_reason}

    def _logprobs(self, output: ChoiceOutput) -> Json | None:
        return {"content": output.logprobs, "refusal": None} if self._has_logprobs else None


def _new_tool_call(name: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


class CompletionWriter(_ChoicesWriter):
    def __init__(self, params: CompletionRequest, model: str, prompts: list[str]) -> None:
        super().__init__(params, model, "cmpl-", "text_completion")
        prompts = [prompt for prompt in prompts for _ in range(params.n)]  # One for each choice.
        self._has_logprobs, self._offsets = params.logprobs is not None, list(map(len, prompts))
        self._unsent_echoes = dict(enumerate(prompts)) if params.echo else {}

    def _chunks(self, index: int, output: ChoiceOutput) -> list[Json]:
        return [self._choice(index, output)] if output.deltas or output.finish_reason else []

    def _choice(self, index: int, output: ChoiceOutput) -> Json:
        text = self._unsent_echoes.pop(index, "") + "".join(delta.text for delta in output.deltas)
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in output.logprobs:
            top = {other["token"]: other["logprob"] for other in (*entry["top_logprobs"], entry)}
            table["tokens"].append(entry["token"])
            table["token_logprobs"].append(entry["logprob"])
            table["top_logprobs"].append(top)
            table["text_offset"].append(self._offsets[index])
            # Count characters, by skipping UTF-8's continuation bytes.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
        logprobs = table if self._has_logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}
