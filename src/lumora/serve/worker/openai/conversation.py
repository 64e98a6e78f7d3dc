"""Converts a chat request's messages, tools and images to the inputs of a chat template."""

import base64
import json
from contextlib import suppress
from itertools import pairwise
from typing import Any

from lumora.errors import LumoraError
from lumora.models import marked, read_image
from lumora.serve.errors import ApiError
from lumora.serve.parsing import read_json
from lumora.serve.worker.openai import requests
from lumora.serve.worker.openai.requests import ChatRequest, not_implemented
from lumora.serve.worker.openai.tool_formats import ToolCallFormat

_Json = dict[str, Any]
_MAX_IMAGES = 16
# These tags stand in for a template's, so they are control tokens if the vocabulary has them.
_CALL, _END_CALL = marked("<tool_call>"), marked("</tool_call>")
_RESULT, _END_RESULT = marked("<tool_response>"), marked("</tool_response>")
_TOOLS_INSTRUCTION = f"""You can call these functions:
{marked("<tools>")}
{{tools}}
{marked("</tools>")}
To call one, answer with:
{_CALL}
{{{{"name": NAME, "arguments": ARGUMENTS}}}}
{_END_CALL}"""


def template_inputs(
    chat: ChatRequest, call_format: ToolCallFormat, takes_images: bool
) -> tuple[list[_Json], list[_Json] | None, list[Any]]:
    """Return the messages, the tools and the decoded images."""
    exclude = {"function": {"strict"}}
    tools = [tool.model_dump(exclude=exclude, exclude_none=True) for tool in chat.tools]
    urls: list[str] = []
    messages = [_message(message, call_format, urls) for message in chat.messages]
    if urls and not takes_images:
        raise ApiError(400, "this model takes only text: leave the images out", param="messages")
    if len(urls) > _MAX_IMAGES:
        raise ApiError(400, f"a request may have up to {_MAX_IMAGES} images", param="messages")
    if not call_format.is_native:
        messages, tools = _with_tools_as_text(messages, tools), []
    # Some templates for images silently drop content that is not a list of parts.
    if not takes_images:
        for message in messages:
            message["content"] = "".join(part["text"] for part in message["content"])
    return messages, tools or None, [read_image(inline_image(url, "messages")) for url in urls]


def _message(message: requests.ChatMessage, call_format: ToolCallFormat, urls: list[str]) -> _Json:
    """Convert a message, with its content as a list of parts. Its images go to `urls`."""
    if message.content is None and message.role != "assistant":
        raise ApiError(400, f"a {message.role} message needs content", param="messages")
    content = message.content or ""
    parts = [_text(content)] if isinstance(content, str) else [_part(p, urls) for p in content]
    for part, following in pairwise(parts):
        if part["type"] == following["type"] == "text":
            part["text"] += "\n"
    result = message.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
    role = "system" if message.role == "developer" else message.role
    if message.tool_calls:
        result["tool_calls"] = [_tool_call(call, call_format) for call in message.tool_calls]
    if role == "tool":
        result["tool_call_id"] = call_format.template_id(message.tool_call_id)
    return {"role": role, "content": parts, **result}


def _text(text: str) -> _Json:
    return {"type": "text", "text": text}


def _part(part: requests.ContentPart, urls: list[str]) -> _Json:
    if part.type in ("image_url", "input_image") and part.image_url:
        urls.append(part.image_url if isinstance(part.image_url, str) else part.image_url.url)
        return {"type": "image"}
    text = part.refusal if part.type == "refusal" else part.text
    if part.type not in ("text", "input_text", "output_text", "refusal") or text is None:
        remedy = "a text part needs `text`, and an image part needs `image_url`"
        raise not_implemented(f"messages with such a part of type {part.type[:40]!r}", remedy)
    return _text(text)


def _tool_call(call: requests.ToolCall, call_format: ToolCallFormat) -> _Json:
    """Templates take the arguments as an object. Invalid or truncated JSON stays a string."""
    arguments = call.function.arguments or "{}"
    with suppress(LumoraError):
        arguments = read_json(arguments.encode()) if isinstance(arguments, str) else arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call_format.template_id(call.id), "type": "function", "function": function}


def _with_tools_as_text(messages: list[_Json], tools: list[_Json]) -> list[_Json]:
    """For a template without tools: write definitions, calls and results into ordinary messages."""
    result: list[_Json] = []
    previous_role = None
    for message in messages:
        role, content = message["role"], [p for p in message["content"] if p.get("text") != ""]
        for call in message.pop("tool_calls", ()):
            written = f"{_CALL}\n{json.dumps(call['function'], ensure_ascii=False)}\n{_END_CALL}"
            content.append(_text("\n" + written if content else written))
        if role == "tool":
            message["role"] = "user"
            content = [_text(f"{_RESULT}\n"), *content, _text(f"\n{_END_RESULT}")]
        if role == previous_role == "tool":  # Consecutive results share one message.
            result[-1]["content"] += [_text("\n"), *content]
        else:
            result.append(message | {"content": content or [_text("")]})
        previous_role = role
    if tools:
        definitions = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        instruction = _TOOLS_INSTRUCTION.format(tools=definitions)
        if result[0]["role"] == "system":
            result[0]["content"].append(_text(f"\n\n{instruction}"))
        else:
            result.insert(0, {"role": "system", "content": [_text(instruction)]})
    return result


def inline_image(url: str, param: str) -> bytes:
    """The file in a data URL."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        message = "the server fetches no URL: send an image inline, as data:image/png;base64,..."
        raise ApiError(400, message, param=param)
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise ApiError(400, f"an image is not valid base64: {error}", param=param) from None
