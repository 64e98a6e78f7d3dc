"""The stateless part of `/v1/responses`. A request becomes a chat, and its answer output items."""

import time
from itertools import count
from typing import Annotated, Any

from pydantic import ConfigDict, Field
from pydantic_core import to_json

from lumora.models import SamplingSettings
from lumora.serve.parsing import validate
from lumora.serve.worker.openai import requests
from lumora.serve.worker.openai.choices import ChoiceOutput
from lumora.serve.worker.openai.requests import ChatRequest, not_implemented
from lumora.serve.worker.openai.writers import Json, new_id

_INCLUDE_LOGPROBS = "message.output_text.logprobs"


class ResponsesRequest(requests.ApiObject):
    """Declares the fields that differ from a chat request's. The others are passed through."""

    model_config = ConfigDict(extra="allow")

    input: str | Annotated[list[Json], Field(min_length=1, max_length=requests.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: requests.PositiveInt | None = None
    text: Json = {}
    reasoning: Json = {}
    tools: Annotated[list[Json], Field(fail_fast=True)] = []
    tool_choice: str | Json = "auto"
    include: list[str] = []
    metadata: Json = {}

    def as_chat(self) -> ChatRequest:
        shared = self.model_extra or {}
        if "prompt" in shared:
            raise not_implemented("prompt")
        translated = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "response_format": self.text.get("format"),
            "verbosity": self.text.get("verbosity"),
            "reasoning_effort": self.reasoning.get("effort"),
            "tools": [_chat_tool(tool) for tool in self.tools],
            "tool_choice": _chat_tool_choice(self.tool_choice),
            "logprobs": _INCLUDE_LOGPROBS in self.include or bool(shared.get("top_logprobs")),
            "n": 1,
        }
        return validate(ChatRequest, shared | translated)

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            kind = item.get("type") or "message"
            if kind == "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            elif kind == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {"id": item.get("call_id"), "function": item}
                messages[-1].setdefault("tool_calls", []).append(call)
            elif kind == "function_call_output":
                result = {"content": item.get("output"), "tool_call_id": item.get("call_id")}
                messages.append({"role": "tool", **result})
            elif kind != "reasoning":
                raise not_implemented(f"input of type {str(kind)[:40]!r}", "send the item itself")
        return messages


def _chat_tool(tool: Any) -> Any:
    """A malformed tool is passed on, so that the chat request's validation reports it."""
    if isinstance(tool, dict) and tool.get("type") != "function":
        raise not_implemented(f"tools of type {str(tool.get('type'))[:40]!r}")
    return {"function": tool}


def _chat_tool_choice(choice: str | Json) -> Any:
    if isinstance(choice, str):
        return choice
    if choice.get("type") != "allowed_tools":
        return _chat_tool(choice)
    tools = choice.get("tools")
    tools = [_chat_tool(tool) for tool in tools] if isinstance(tools, list) else tools
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}


class ResponsesWriter:
    """Builds the response object item by item. When streaming, each change is also an event."""

    def __init__(
        self, request: ResponsesRequest, chat: ChatRequest, name: str, settings: SamplingSettings
    ) -> None:
        self._is_streaming, self._is_truncated = chat.stream, False
        self._events: list[bytes] = []
        self._sequence_numbers = count()
        self._items: list[Json] = []
        self._open_kind = ""  # The kind of delta that the last item continues with.
        echoed = request.model_dump(exclude={"input", "include", *(request.model_extra or ())})
        self._response = echoed | {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "parallel_tool_calls": chat.parallel_tool_calls,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": name,
            "output": self._items,
            "store": False,
            "text": {"format": {"type": "text"}} | request.text,
        }
        self._event("created", response=self._response)
        self._event("in_progress", response=self._response)

    def add(self, index: int, output: ChoiceOutput) -> bytes:
        self._is_truncated, logprobs = output.finish_reason == "length", output.logprobs
        for kind, text in output.deltas:
            if kind != self._open_kind:
                self._close_item("completed")
                self._open_item(kind, text)
            item = self._items[-1]
            if kind == "arguments":
                item["arguments"] += text
                self._item_event("function_call_arguments.delta", delta=text)
            elif kind != "call":
                part = item["content"][0]
                extra = {"logprobs": logprobs} if kind == "content" else {}
                part["text"] += text
                part.get("logprobs", []).extend(logprobs)
                self._item_event(f"{part['type']}.delta", content_index=0, delta=text, **extra)
                logprobs = []
        return self._take_events()

    def finish(self, usage: Json) -> bytes:
        status = self._response["status"] = "incomplete" if self._is_truncated else "completed"
        self._close_item(status)
        if self._is_truncated:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        details = usage["prompt_tokens_details"]
        details["cache_write_tokens"] = usage["prompt_tokens"] - details["cached_tokens"]
        self._response["usage"] = {
            name.replace("prompt", "input").replace("completion", "output"): value
            for name, value in usage.items()
        }
        self._event(status, response=self._response)
        return self._take_events() if self._is_streaming else to_json(self._response)

    def _open_item(self, kind: str, text: str) -> None:
        item: Json
        part: Json = {}
        if kind == "call":
            item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_")}
            item |= {"name": text, "arguments": ""}
        elif kind == "content":
            item = {"type": "message", "id": new_id("msg_"), "content": [], "role": "assistant"}
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            item = {"type": "reasoning", "id": new_id("rs_"), "content": [], "summary": []}
            part = {"type": "reasoning_text", "text": ""}
        item["status"] = "in_progress"
        self._items.append(item)
        self._open_kind = "arguments" if kind == "call" else kind
        self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        if part:
            item["content"].append(part)
            self._item_event("content_part.added", content_index=0, part=part)

    def _close_item(self, status: str) -> None:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if self._open_kind == "arguments":
            done = {name: item[name] for name in ("name", "arguments")}
            self._item_event("function_call_arguments.done", **done)
        else:
            part = item["content"][0]
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._item_event(f"{part['type']}.done", content_index=0, **done)
            self._item_event("content_part.done", content_index=0, part=part)
        self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _item_event(self, kind: str, **fields: Any) -> None:
        index = len(self._items) - 1
        self._event(kind, item_id=self._items[index]["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: Any) -> None:
        if self._is_streaming:
            event = {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers)}
            data = to_json(event | fields)
            self._events.append(b"event: response.%s\ndata: %s\n\n" % (kind.encode(), data))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
