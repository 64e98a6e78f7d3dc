"""Detects the format in which a model writes tool calls, by rendering probes with its template."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.models import Tokenizer

PROBE_ID = "PROBEID00"  # Some templates require a call's id to be nine letters and digits.
_PROBE_NAME, _PROBE_ARGUMENTS = "probe_name", {"probe_key": "probe_value"}
_PROBE_ANSWER, _PROBE_DESCRIPTION = "probe answer", "probe description"
TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")  # Such as <tool_call> or [TOOL_CALLS].


class CallKeys(NamedTuple):
    """The keys that a tool call's JSON object may have, besides `"type": "function"`.

    The defaults are always accepted, because models write them whatever their template uses.
    """

    name: tuple[str, ...] = ("name", "function")
    arguments: tuple[str, ...] = ("arguments", "parameters")
    ids: tuple[str, ...] = ("id",)


class ToolCallFormat(NamedTuple):
    """Tool calls are written as `prefix CALL (separator CALL)* suffix`.

    A `separator` of None allows only one call. With `keys`, a CALL is a JSON object, in any key
    order and spacing. With `infix`, it is exactly `NAME infix ARGUMENTS`. With neither, the format
    is not supported.
    """

    prefix: str
    separator: str | None
    suffix: str
    keys: CallKeys | None = None
    infix: str = ""
    is_native: bool = True  # False if the template has no tools, so they are described in text.
    has_ids: bool = False

    @property
    def tag(self) -> str | None:
        """The tag that announces calls. Without one, calls can only begin an answer."""
        match = TAG.match(self.prefix)
        return match[0] if match else None

    @property
    def is_ambiguous(self) -> bool:
        """Whether an answer that begins like a call may still be plain JSON, as with Llama 3."""
        return bool(self.keys) and not self.tag

    @property
    def opening(self) -> str:
        """The text from which an answer is parsed as possible calls."""
        return (self.prefix + "{")[0] if self.is_ambiguous else self.tag or self.prefix

    @property
    def delimiters(self) -> str:
        """All of the fixed text around names and arguments."""
        return " ".join((self.prefix, self.infix, self.separator or "", self.suffix))

    def template_id(self, call_id: str) -> str:
        """Convert a client's id for a call to one that the template accepts."""
        digest = hashlib.sha256(call_id.encode()).hexdigest()
        return digest[: len(PROBE_ID)] if self.has_ids else call_id


_OPEN, _CLOSE = "<tool_call>\n", "\n</tool_call>"
# Most open models know this format, so it is the fallback for a template without tools.
_HERMES_FORMAT = ToolCallFormat(_OPEN, f"{_CLOSE}\n{_OPEN}", _CLOSE, CallKeys(), is_native=False)


def detect_format(tokenizer: Tokenizer, end_tokens: list[str]) -> ToolCallFormat:
    """Render a plain answer, one call and two calls, and see what surrounds the calls."""
    parameters = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
    tool = {"name": _PROBE_NAME, "description": _PROBE_DESCRIPTION, "parameters": parameters}
    function = {"name": _PROBE_NAME, "arguments": _PROBE_ARGUMENTS}
    call = {"id": PROBE_ID, "type": "function", "function": function}

    def render(**answer: Any) -> str:
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", **answer}]
        tools = [{"type": "function", "function": tool}]
        try:
            return tokenizer.render(messages, tools=tools, add_generation_prompt=False)
        except LumoraError:
            return ""

    head, _, tail = render(content=_PROBE_ANSWER).partition(_PROBE_ANSWER)
    renderings = [render(content="", tool_calls=calls) for calls in ([call], [call, call])]
    if _PROBE_DESCRIPTION not in head or "probe_value" not in renderings[0]:
        return _HERMES_FORMAT

    def generated_part(text: str) -> str:
        """What the model itself would write: from the end of the prompt to an end token."""
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(head, text, strict=False)))
        text = text[len(shared) :].removesuffix(tail)
        return min((text.partition(end)[0] for end in end_tokens), key=len, default=text).strip()

    one_call, two_calls = map(generated_part, renderings)
    detected = _json_format(one_call, two_calls) or _infix_format(one_call, two_calls)
    return detected._replace(has_ids=PROBE_ID in one_call)


def _json_format(one_call: str, two_calls: str) -> ToolCallFormat | None:
    """The format of these two renderings, if each call in them is a JSON object."""
    single, pair = list(_find_call_objects(one_call)), list(_find_call_objects(two_calls))
    if len(single) != 1:
        return None
    (span, keys), spans = single[0], [span for span, _ in pair]
    separator = two_calls[spans[0].stop : spans[1].start] if len(spans) == 2 else None
    result = ToolCallFormat(one_call[: span.start], separator, one_call[span.stop :], keys)
    return None if "probe_" in result.delimiters or PROBE_ID in result.delimiters else result


def _find_call_objects(text: str) -> Iterator[tuple[range, CallKeys]]:
    """The position and the keys of each outermost JSON object that holds the probe call."""
    previous_end = 0
    for brace in re.finditer("{", text):
        try:
            members, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        if isinstance(members.get("function"), dict):
            members |= members.pop("function")
        names = [key for key, value in members.items() if value == _PROBE_NAME]
        arguments = [key for key, value in members.items() if value == _PROBE_ARGUMENTS]
        others = [key for key in members if key not in (*names, *arguments, "type")]
        are_ids = all(isinstance(members[key], str) and members[key].isalnum() for key in others)
        is_probe = len(names) == len(arguments) == 1
        is_function = members.get("type", "function") == "function"
        if is_probe and is_function and are_ids and brace.start() >= previous_end:
            previous_end = end
            groups = zip((names, arguments, others), CallKeys(), strict=True)
            keys = [tuple(dict.fromkeys([*own, *defaults])) for own, defaults in groups]
            yield range(brace.start(), end), CallKeys(*keys)


def _infix_format(one_call: str, two_calls: str) -> ToolCallFormat:
    """The format in which the name stands before the arguments, outside any JSON object."""
    arguments = json.dumps(_PROBE_ARGUMENTS).replace(" ", " ?").replace("{", r"\{")
    # These are [prefix, infix, suffix] and [prefix, infix, separator, infix, suffix].
    one, two = (re.split(f"{_PROBE_NAME}|{arguments}", text) for text in (one_call, two_calls))
    if len(one) != 3 or "probe_" in "".join(one) or not all(one[:2]):
        return ToolCallFormat("", None, "")
    prefix, infix, suffix = one
    return ToolCallFormat(prefix, two[2] if len(two) == 5 and two[2] else None, suffix, infix=infix)
