"""Splits a model's output, as it streams, into reasoning, content and tool calls."""

from collections.abc import Callable, Sequence

from lumora.models import StopStringMatcher
from lumora.serve.worker.openai.grammars import ToolGrammar
from lumora.serve.worker.openai.tool_parser import DeltaKind, TextDelta, ToolCallParser

THINK, END_THINK = "<think>", "</think>"


class OutputParser:
    """A state machine. Each state is a method that takes the next piece of text.

        _at_start <-> _in_reasoning
        _at_start, _in_content -> _in_possible_calls -> _in_calls, or back to _in_content

    Text that may be tool calls is buffered, because it could still turn out to be content. Once it
    looks like a call, `enforce_tool_grammar` is given the buffer, and returns whether the grammar
    accepts it. From then on the calls are certain, and are streamed.

    `is_constrained` means that a grammar covers the whole answer, so no call can follow content.
    """

    def __init__(
        self,
        stops: Sequence[str],
        tools: ToolGrammar | None,
        enforce_tool_grammar: Callable[[str], bool],
        *,
        may_reason: bool,
        starts_in_reasoning: bool,
        is_constrained: bool,
    ) -> None:
        self.hit_stop_string = self.has_calls = False
        self._tools, self._enforce_tool_grammar = tools, enforce_tool_grammar
        tag = tools.format.tag if tools and not is_constrained else None
        self._until_stop = StopStringMatcher(stops)
        self._until_end_think = StopStringMatcher([END_THINK])
        self._until_tool_tag = StopStringMatcher([tag] if tag else [])
        self._openings = ([THINK] if may_reason else []) + ([tools.format.opening] if tools else [])
        self._state: Callable[[str], None]
        self._state = self._in_reasoning if starts_in_reasoning else self._at_start
        self._buffer, self._has_reasoned, self._has_tried_grammar = "", False, False
        self._deltas: list[TextDelta] = []

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._in_reasoning

    def feed(self, text: str) -> list[TextDelta]:
        self._state(text)
        return self._take_deltas()

    def finish(self, is_truncated: bool) -> list[TextDelta]:
        """Flush what was held back. A call that the token limit cut short is never content."""
        self._emit("reasoning", self._until_end_think.flush())
        text, tools = self._buffer + self._until_tool_tag.flush(), self._tools
        may_be_calls = self._state == self._in_possible_calls
        start = text.lstrip()
        is_partial_opening = tools and start and tools.format.opening.startswith(start)
        if tools and may_be_calls and self._calls.is_complete and tools.accepts(self._calls.deltas):
            self._emit_calls()
        elif not (is_truncated and (may_be_calls or is_partial_opening)):
            self._emit_content(text)
        self._emit("content", self._until_stop.flush())
        return self._take_deltas()

    def _at_start(self, text: str) -> None:
        """Buffer the text for as long as it could be the start of reasoning or of tool calls."""
        self._buffer += text
        stripped = self._buffer.lstrip()
        if self._has_reasoned:  # The white space after reasoning is not part of the answer.
            self._buffer = stripped
        matches = [o for o in self._openings if o.startswith(stripped) or stripped.startswith(o)]
        if not self._buffer or (matches and len(stripped) < len(matches[0])):
            return
        text, self._buffer = self._buffer, ""
        if not matches:
            self._enter(self._in_content, text)
        elif matches[0] == THINK:
            self._enter(self._in_reasoning, stripped.removeprefix(THINK))
        else:
            self._begin_calls(text)

    def _in_reasoning(self, text: str) -> None:
        self._emit("reasoning", self._until_end_think.add(text))
        if (rest := self._until_end_think.take_rest()) is not None:
            self._has_reasoned = True
            self._openings = [opening for opening in self._openings if opening != THINK]
            self._enter(self._at_start, rest.removeprefix(END_THINK))

    def _in_content(self, text: str) -> None:
        self._emit_content(self._until_tool_tag.add(text))
        rest = self._until_tool_tag.take_rest()
        if rest is not None and not self.hit_stop_string:
            self._begin_calls(rest)

    def _in_possible_calls(self, text: str) -> None:
        assert self._tools
        calls, call_format = self._calls, self._tools.format
        calls.feed(text if self._buffer else text.lstrip())
        self._buffer += text
        if not self._has_tried_grammar and (calls.deltas or not call_format.is_ambiguous):
            self._has_tried_grammar = True
            if not calls.has_failed and self._enforce_tool_grammar(self._buffer.lstrip()):
                self._buffer = ""
                return self._enter(self._in_calls, "")
        # A JSON call that the grammar rejected may only have its keys in another order, so it
        # stays buffered for `finish` to judge.
        if calls.has_failed or not call_format.keys:
            self._emit_content(self._buffer)
            self._buffer, self._state = "", self._in_content

    def _in_calls(self, text: str) -> None:
        self._calls.feed(text)
        self._emit_calls()

    def _enter(self, state: Callable[[str], None], text: str) -> None:
        self._state = state
        state(text)

    def _begin_calls(self, text: str) -> None:
        assert self._tools
        self._calls = ToolCallParser(self._tools.format, self._tools.functions)
        self._has_tried_grammar = False
        self._enter(self._in_possible_calls, text)

    def _emit(self, kind: DeltaKind, text: str) -> None:
        if kind == "arguments" and self._deltas and self._deltas[-1].kind == kind:
            text = self._deltas.pop().text + text
        if text:
            self._deltas.append(TextDelta(kind, text))

    def _emit_content(self, text: str) -> None:
        if not self.hit_stop_string:
            self._emit("content", self._until_stop.add(text))
            self.hit_stop_string = self._until_stop.take_rest() is not None

    def _emit_calls(self) -> None:
        self._emit("content", self._until_stop.flush())
        self.has_calls |= bool(self._calls.deltas)
        for delta in self._calls.deltas:
            self._emit(*delta)
        self._calls.deltas.clear()

    def _take_deltas(self) -> list[TextDelta]:
        deltas, self._deltas = self._deltas, []
        return deltas
