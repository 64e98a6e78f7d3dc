"""Parses one record of a dataset: in OpenAI's, ShareGPT's or Alpaca's format, or plain text."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.models.finetuning.dataset import SURROGATE, ChatExample, ChatTurn, Text, excerpt

FORMAT_NAMES = (
    '"messages", "conversations", "instruction" and "output", "prompt" and "completion", or "text"'
)
_SYSTEM_KEYS = ("system", "system_prompt")
_MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")

Fields = dict[str, Any]
_NO_TOOLS = "is not implemented: write the tools and their calls into the messages as text"
_ROLES = ("system", "user", "assistant", "tool", "developer")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_NO_REASONING = "is not implemented: write it into the content, as the model would, or remove it"
# Ignoring these keys of a message would silently train on something other than the user meant.
_UNSUPPORTED_KEYS = {
    **dict.fromkeys(("tool_calls", "function_call"), _NO_TOOLS),
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _NO_REASONING),
    "images": "is not implemented: keep only text",
}
_MASK_KEYS = ("train", "training", "loss")


class ParsedRecord(NamedTuple):
    record: ChatExample | Text
    unused: set[str]  # The keys, of the record or its messages, whose values were not read.
    became_chat: bool  # A system message turned a prompt and a completion into a chat.


class RecordFormat(NamedTuple):
    """`read` takes the record, the format's `main_key`, and a set to add unused message keys to."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    read: Callable[[Fields, str, set[str]], ChatExample | Text]

    @property
    def main_key(self) -> str:
        """The key that holds what is learned."""
        return self.required[-1]


def parse_record(value: Any) -> ParsedRecord:
    if not isinstance(value, dict):
        raise LumoraError(f"it is {excerpt(value)}: give an object with {FORMAT_NAMES}")
    fields = {key: x for key, x in value.items() if x is not None}
    _refuse_other_kinds_of_training(fields)
    matching = matching_formats(fields)
    if not matching:
        if "text" in value:
            raise LumoraError('"text" is missing or null: give a string')
        keys = excerpt(list(fields))
        raise LumoraError(f"the keys that have a value are {keys}: {_suggest_format(fields)}")
    chosen, *others = [x for x in matching if _has_value(fields[x.main_key])] or matching[:1]
    used = {*chosen.required, *chosen.optional, *_SYSTEM_KEYS}
    unused = {key for key, x in fields.items() if key not in used and _has_value(x)}
    record = chosen.read(fields, chosen.main_key, unused)
    for other in others:
        if other.main_key != chosen.main_key:
            _check_same_example(fields, chosen.main_key, record, other)
    for key in _MEDIA_KEYS:
        if fields.get(key) and isinstance(record, ChatExample):
            raise LumoraError(f'it has "{key}": keep only text')

    was_text = isinstance(record, Text)
    for key in _SYSTEM_KEYS:
        system = _read_content(fields.get(key, ""), f'"{key}"')
        if system.strip():
            record = _with_system(record, system, key, is_plain_text=chosen.main_key == "text")
    return ParsedRecord(record, unused, became_chat=was_text and isinstance(record, ChatExample))


def matching_formats(keys: Collection[str]) -> list[RecordFormat]:
    return [x for x in _FORMATS if all(key in keys for key in x.required)]


def _suggest_format(fields: Fields) -> str:
    for key, x in fields.items():
        if isinstance(x, list) and x and isinstance(x[0], dict) and matching_formats(x[0]):
            return f"save the list under {excerpt(key)} as the whole file"
    if fields.keys() & {"role", "from"}:
        return 'put the messages of each conversation in an object, under "messages"'
    return f"give {FORMAT_NAMES}"


def _conversation(fields: Fields, key: str, unused: set[str]) -> ChatExample:
    return ChatExample(_read_messages(fields, key, unused))


def _completion(fields: Fields, key: str, unused: set[str]) -> ChatExample | Text:
    if isinstance(fields["prompt"], list):
        prompt = [x._replace(is_learned=False) for x in _read_messages(fields, "prompt", unused)]
        return ChatExample(prompt + _read_messages(fields, "completion", unused))
    return Text(*(_read_string(fields[key], f'"{key}"') for key in ("prompt", "completion")))


def _text(fields: Fields, key: str, unused: set[str]) -> Text:
    return Text("", _read_string(fields["text"], '"text"'))


def _instruction(fields: Fields, answer_key: str, unused: set[str]) -> ChatExample:
    """Alpaca's format. The answers in its history are learned too, as in LLaMA-Factory."""
    history = fields.get("history") or []
    is_list = isinstance(history, list)
    if not (is_list and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise LumoraError(f'"history" is {excerpt(history)}: give [question, answer] pairs')
    turns = [[_read_string(x, 'a part of "history"') for x in pair] for pair in history]
    parts = (_read_string(fields.get(key, ""), f'"{key}"') for key in _QUESTION_KEYS)
    question = "\n".join(part for part in parts if part.strip())
    turns.append([question, _read_string(fields[answer_key], f'"{answer_key}"')])
    return ChatExample([message for turn in turns for message in _question_and_answer(*turn)])


_QUESTION_KEYS = ("instruction", "input", "context")
# If a record has the same example in several formats, the first of these is read.
_FORMATS = (
    RecordFormat(("messages",), (), _conversation),
    RecordFormat(("prompt", "completion"), (), _completion),
    RecordFormat(("text",), (), _text),
    RecordFormat(("conversations",), (), _conversation),
    RecordFormat(("instruction", "output"), ("input", "context", "history"), _instruction),
    RecordFormat(("instruction", "response"), ("input", "context", "history"), _instruction),
    RecordFormat(("input", "output"), ("context", "history"), _instruction),
)


def _question_and_answer(question: str, answer: str) -> list[ChatTurn]:
    return [ChatTurn("user", question, False), ChatTurn("assistant", answer, True)]


def _refuse_other_kinds_of_training(fields: Fields) -> None:
    for key in ("tools", "functions"):
        # ShareGPT files hold the list of tools as a string of JSON.
        if fields.get(key) and fields[key] != "[]":
            raise LumoraError(f'"{key}" {_NO_TOOLS}')
    is_pair = fields.get("chosen") and fields.get("rejected")
    # Some sets of pairs repeat the chosen conversation as "messages", for this kind of training.
    if is_pair and fields["chosen"] not in (fields.get("messages"), fields.get("completion")):
        raise LumoraError(
            'it is a preference pair ("chosen" and "rejected"), and only supervised training is '
            'implemented: remove both keys, and give the chosen answer in "messages"'
        )
    for key in ("label", "kto_tag"):
        if fields.get(key) is False and "text" not in fields:
            raise LumoraError(
                f'"{key}": false marks an answer to avoid, and only supervised training is '
                "implemented: remove such records"
            )
    if fields.get("weight", 1) not in (1, "1", ""):
        raise LumoraError(
            'a "weight" for a whole record is not implemented: remove it, and leave the record '
            "out or repeat it"
        )


def _check_same_example(
    fields: Fields, key: str, record: ChatExample | Text, other: RecordFormat
) -> None:
    """Data sets often repeat an example in a second format, and then nothing is lost."""
    try:
        second = other.read(fields, other.main_key, set())
    except LumoraError:
        return  # Its keys mean something else here, and are reported as unused.
    if _contains(record, second) or (other.main_key == "text" and _contains(second, record)):
        return
    raise LumoraError(
        f'it has different examples in "{key}" and "{other.main_key}": '
        "remove one of them, or give each a record of its own"
    )


def _contains(outer: ChatExample | Text, inner: ChatExample | Text) -> bool:
    """Whether each line of `inner` comes in `outer`, in order. Templates add text between them."""
    text, position = _flat_text(outer), 0
    for line in map(str.strip, _flat_text(inner, "\n").splitlines()):
        position = text.find(line, position)
        if position < 0:
            return False
        position += len(line)
    return True


def _flat_text(record: ChatExample | Text, separator: str = "") -> str:
    if isinstance(record, ChatExample):
        return separator.join(x.content for x in record.messages)
    return separator.join(record)


def _with_system(
    record: ChatExample | Text, system: str, key: str, is_plain_text: bool
) -> ChatExample | Text:
    if isinstance(record, ChatExample):
        messages = record.messages
    elif not is_plain_text:
        messages = _question_and_answer(*record)
    elif system.strip() in record.completion:
        return record
    else:
        raise LumoraError(
            f'"{key}" needs a conversation, and "text" is none: give "messages", or write it '
            "into the text"
        )
    if messages and messages[0].role in ("system", "developer"):
        if messages[0].content.strip() == system.strip():
            return record
        raise LumoraError(f'it has both "{key}" and another system message: keep one, or join them')
    return ChatExample([ChatTurn("system", system, False), *messages])


def _read_messages(record: dict[str, Any], key: str, unused: set[str]) -> list[ChatTurn]:
    """The list under `key`. The keys of its messages that are not read are added to `unused`."""
    messages = record[key]
    if not isinstance(messages, list):
        raise LumoraError(f'"{key}" is {excerpt(messages)}: give a list of messages')
    return [_read_message(x, f"message {number}", unused) for number, x in enumerate(messages, 1)]


def _read_content(content: Any, name: str) -> str:
    """A string, or a list of text parts."""
    parts = [_read_part(x, name) for x in content] if isinstance(content, list) else [content]
    return "".join(_read_string(part, f"the content of {name}") for part in parts)


def _read_string(value: Any, name: str) -> str:
    if not isinstance(value, str):
        found = "missing or null" if value is None else excerpt(value)
        raise LumoraError(f"{name} is {found}: give a string")
    if SURROGATE.search(value):
        raise LumoraError(f"{name} has half of a surrogate pair: remove the broken character")
    return value


def _has_value(value: Any) -> bool:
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
    unused.update(key for key, x in value.items() if key not in used and _has_value(x))
    return ChatTurn(role, _read_content(value.get(content_key), name), is_learned)


def _read_role(given: Any, name: str) -> str:
    if given == "function_call":
        raise LumoraError(f'the role "function_call" of {name} {_NO_TOOLS}')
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
