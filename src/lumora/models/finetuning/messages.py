"""Parsing and checking a conversation's messages, in OpenAI's or ShareGPT's format."""

from typing import Any

from lumora.errors import LumoraError
from lumora.models.finetuning.dataset import SURROGATE, ChatTurn, excerpt

NO_TOOLS = "is not implemented: write the tools and their calls into the messages as text"
_ROLES = ("system", "user", "assistant", "tool", "developer")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_NO_REASONING = "is not implemented: write it into the content, as the model would, or remove it"
# Ignoring these keys of a message would silently train on something other than the user meant.
_UNSUPPORTED_KEYS = {
    **dict.fromkeys(("tool_calls", "function_call"), NO_TOOLS),
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _NO_REASONING),
    "images": "is not implemented: keep only text",
}
_MASK_KEYS = ("train", "training", "loss")


def read_messages(record: dict[str, Any], key: str, unused: set[str]) -> list[ChatTurn]:
    """The list under `key`. The keys of its messages that are not read are added to `unused`."""
    messages = record[key]
    if not isinstance(messages, list):
        raise LumoraError(f'"{key}" is {excerpt(messages)}: give a list of messages')
    return [_read_message(x, f"message {number}", unused) for number, x in enumerate(messages, 1)]


def read_content(content: Any, name: str) -> str:
    """A string, or a list of text parts."""
    parts = [_read_part(x, name) for x in content] if isinstance(content, list) else [content]
    return "".join(read_string(part, f"the content of {name}") for part in parts)


def read_string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        found = "missing or null" if value is None else excerpt(value)
        raise LumoraError(f"{name} is {found}: give a string")
    if SURROGATE.search(value):
        raise LumoraError(f"{name} has half of a surrogate pair: remove the broken character")
    return value


def has_value(value: Any) -> bool:
    """Tables are exported with null or an empty value in the columns that a row does not use."""
    return value not in (None, "", [], {})


def _read_message(value: Any, name: str, unused: set[str]) -> ChatTurn:
    if not isinstance(value, dict) or not value.keys() & {"role", "from"}:
        raise LumoraError(
            f'{name} is {excerpt(value)}: give an object with "role" and "content", '
            'or with "from" and "value"'
        )
    is_sharegpt = value.get("role") is None and "from" in value
    role_key, content_key = ("from", "value") if is_sharegpt else ("role", "content")
    role = _read_role(value[role_key], name)
    weight = value.get("weight")
    is_learned = role == "assistant" and weight != 0
    for key, problem in _UNSUPPORTED_KEYS.items():
        if value.get(key):
            raise LumoraError(f'"{key}" in {name} {problem}')
    for key in _MASK_KEYS:
        if is_learned and value.get(key) is False:
            raise LumoraError(f'"{key}": false in {name} is not read: use "weight": 0 in its place')
    if weight not in (None, 0, 1):
        raise LumoraError(f"the weight of {name} is {excerpt(weight)}: use 0 or 1")
    used = (role_key, content_key, "weight")
    unused.update(key for key, x in value.items() if key not in used and has_value(x))
    return ChatTurn(role, read_content(value.get(content_key), name), is_learned)


def _read_role(given: Any, name: str) -> str:
    if given == "function_call":
        raise LumoraError(f'the role "function_call" of {name} {NO_TOOLS}')
    role = _SHAREGPT_ROLES.get(given, given) if isinstance(given, str) else None
    if role not in _ROLES:
        choices = ", ".join([*_ROLES, *_SHAREGPT_ROLES])
        raise LumoraError(f"the role of {name} is {excerpt(given)}: use {choices}")
    return str(role)


def _read_part(part: Any, name: str) -> Any:
    if not isinstance(part, dict):
        return part
    if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
        raise LumoraError(f"{name} has a part of the type {excerpt(kind)}: keep only text")
    return part.get("text")
