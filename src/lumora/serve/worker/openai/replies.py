"""Answers in the shapes of chat completions and completions, whole or as a stream of events."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

from pydantic_core import to_json

from lumora.serve.worker.openai.choices import Choice, Progress, new_id
from lumora.serve.worker.openai.requests import Chat, Completion, Sampling

Json = dict[str, Any]
_FIELDS = {"content": "content", "reasoning": "reasoning_content"}


class Reply(Protocol):
    def add(self, index: int, progress: Progress, finish_reason: str | None) -> bytes:
        """Take in what one choice has made. It gives the events for that."""

    def end(self, usage: Json) -> bytes:
        """The last events, or if nothing is streamed the whole answer."""


def usage_of(choices: list[Choice], each: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompts = choices[::each]
    read, written = sum(x.prompt_tokens for x in prompts), sum(x.tokens for x in choices)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(x.sequence.reused for x in prompts)},
        "completion_tokens_details": {"reasoning_tokens": sum(x.reasoning_tokens for x in choices)},
    }


class _Choices:
    """What the two have in common: a list of choices, and chunks with one each."""

    def __init__(self, wanted: Sampling, model: str, prefix: str, kind: str) -> None:
        self._wanted = wanted
        self._head = {"id": new_id(prefix), "object": kind, "created": int(time.time())}
        self._head["model"] = model
        self._made = defaultdict[int, Progress](lambda: Progress([], []))
        self._reasons: dict[int, str | None] = {}

    def add(self, index: int, progress: Progress, finish_reason: str | None) -> bytes:
        is_first, self._reasons[index] = index not in self._reasons, finish_reason
        if not self._wanted.stream:
            self._made[index].pieces.extend(progress.pieces)
            self._made[index].entries.extend(progress.entries)
            return b""
        chunks = self._chunks(index, progress, is_first, finish_reason)
        usage = {"usage": None} if self._wanted.stream_options.include_usage else {}
        return b"".join(self._event(choices=[{"index": index, **x}], **usage) for x in chunks)

    def end(self, usage: Json) -> bytes:
        if self._wanted.stream:
            has_usage = self._wanted.stream_options.include_usage
            return self._event(choices=[], usage=usage) * has_usage + b"data: [DONE]\n\n"
        choices = [
            {"index": index, **self._whole(index, self._made[index]), "finish_reason": reason}
            for index, reason in sorted(self._reasons.items())
        ]
        return to_json(self._head | {"choices": choices, "usage": usage})

    def _event(self, **fields: Any) -> bytes:
        return b"data: %s\n\n" % to_json(self._head | fields)

    def _chunks(self, index: int, new: Progress, is_first: bool, reason: Any) -> Iterator[Json]:
        raise NotImplementedError

    def _whole(self, index: int, made: Progress) -> Json:
        raise NotImplementedError


class ChatReply(_Choices):
    def __init__(self, chat: Chat, model: str) -> None:
        super().__init__(chat, model, "chatcmpl-", "chat.completion" + ".chunk" * chat.stream)
        self._has_logprobs, self._calls = chat.logprobs, defaultdict[int, int](int)

    def _chunks(self, index: int, new: Progress, is_first: bool, reason: Any) -> Iterator[Json]:
        deltas: list[Json] = [{"role": "assistant", "content": ""}] * is_first
        for kind, text in new.pieces:
            self._calls[index] += kind == "call"
            call = _call(text) if kind == "call" else {"function": {"arguments": text}}
            calls = {"tool_calls": [{"index": self._calls[index] - 1, **call}]}
            deltas.append({_FIELDS[kind]: text} if kind in _FIELDS else calls)
        chunks = [{"delta": x, "logprobs": None, "finish_reason": None} for x in deltas]
        chunks += [{"delta": {}, "logprobs": None, "finish_reason": reason}] * bool(reason)
        if new.entries:
            chunks[len(deltas) - 1 if new.pieces else -1]["logprobs"] = self._logprobs(new)
        yield from chunks

    def _whole(self, index: int, made: Progress) -> Json:
        texts, calls = defaultdict[str, str](str), []
        for kind, text in made.pieces:
            if kind == "call":
                calls.append(_call(text))
            elif kind == "arguments":
                calls[-1]["function"]["arguments"] += text
            else:
                texts[_FIELDS[kind]] += text
        message: Json = {"role": "assistant", "content": "", "refusal": None, **texts}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(made)}

    def _logprobs(self, made: Progress) -> Json | None:
        return {"content": made.entries, "refusal": None} if self._has_logprobs else None


def _call(name: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": ""}}


class CompletionReply(_Choices):
    """`prompts` has the text of each choice's prompt."""

    def __init__(self, wanted: Completion, model: str, prompts: list[str]) -> None:
        super().__init__(wanted, model, "cmpl-", "text_completion")
        self._has_logprobs, self._offsets = wanted.logprobs is not None, list(map(len, prompts))
        self._echoes = dict(enumerate(prompts)) if wanted.echo else {}

    def _chunks(self, index: int, new: Progress, is_first: bool, reason: Any) -> Iterator[Json]:
        if new.pieces or reason:
            yield self._whole(index, new) | {"finish_reason": reason}

    def _whole(self, index: int, made: Progress) -> Json:
        text = self._echoes.pop(index, "") + "".join(x.text for x in made.pieces)
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in made.entries:
            top = {x["token"]: x["logprob"] for x in (*entry["top_logprobs"], entry)}
            row = entry["token"], entry["logprob"], top, self._offsets[index]
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            # A character is counted at its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])
        return {"text": text, "logprobs": columns if self._has_logprobs else None}
