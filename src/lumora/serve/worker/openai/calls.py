"""How a model writes its calls of tools, learned by showing its template some."""

import hashlib
import json
import re
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.models import Tokenizer

ID = "PROBEID00"  # Nine letters and digits, which some templates insist on.
_NAME, _ARGUMENTS, _ANSWER = "probe_name", {"probe_key": "probe_value"}, "probe answer"
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class Dialect(NamedTuple):
    """Calls are `before NAME between JSON (separator NAME between JSON)* after`.

    With no `separator` there is one call at a time. With no `between`, they cannot be read.
    """

    before: str
    between: str
    separator: str
    after: str
    is_native: bool = True

    @property
    def tag(self) -> str | None:
        """What announces calls. Without one, an answer is calls only if it begins as they do."""
        return found[0] if (found := _TAG.match(self.before)) else None

    def written_id(self, given: str) -> str:
        """A call's id as the template takes it."""
        is_written = ID in self.before + self.between + self.after
        return hashlib.sha256(given.encode()).hexdigest()[: len(ID)] if is_written else given


_OPEN, _CLOSE = '<tool_call>\n{"name": "', "}\n</tool_call>"
# The form that most open models know, for those whose template has none.
COMMON = Dialect(_OPEN, '", "arguments": ', f"{_CLOSE}\n{_OPEN}", _CLOSE, is_native=False)
_UNREADABLE = Dialect("", "", "", "")


def dialect_of(tokenizer: Tokenizer, ends: list[str]) -> Dialect:
    """`ends` are the texts of the tokens that end a turn."""
    parameters = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
    tool = {"name": _NAME, "description": "probe description", "parameters": parameters}
    call = {"id": ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}

    def rendered(**answer: Any) -> str:
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", **answer}]
        tools = [{"type": "function", "function": tool}]
        try:
            return tokenizer.render(messages, tools=tools, add_generation_prompt=False)
        except LumoraError:
            return ""

    head, _, tail = rendered(content=_ANSWER).partition(_ANSWER)
    one, two = (rendered(content="", tool_calls=[call] * n) for n in (1, 2))
    if "probe description" not in head or "probe_value" not in one:
        return COMMON

    def written(text: str) -> list[str]:
        """What lies around the names and the arguments."""
        shared = sum(takewhile(bool, map(eq, head, text)))
        text = text[shared:].removesuffix(tail)
        text = min((text.partition(end)[0] for end in ends), key=len, default=text)
        arguments = json.dumps(_ARGUMENTS).replace(" ", " ?").replace("{", r"\{")
        return re.split(f"{_NAME}|{arguments}", text.strip())

    once, twice = written(one), written(two)
    if len(once) != 3 or "probe_" in "".join(once) or not all(once[:2]):
        return _UNREADABLE
    return Dialect(once[0], once[1], twice[2] if len(twice) == 5 else "", once[2])
