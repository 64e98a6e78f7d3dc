"""Structured output: grammars that constrain an answer to a JSON schema or to valid tool calls.

Each grammar is written in llguidance's Lark syntax. Its matcher masks the logits at every step.
"""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from lumora.serve.errors import ApiError
from lumora.serve.worker.openai import json_schemas
from lumora.serve.worker.openai.requests import FunctionDefinition, OutputSchema
from lumora.serve.worker.openai.tool_formats import PROBE_ID, TAG, CallKeys, ToolCallFormat
from lumora.serve.worker.openai.tool_parser import TextDelta

_MAX_SCHEMA_BYTES = 1 << 20
# Arguments that come before the name are matched against every function's schema at once. Each
# object in those schemas takes about four of the 2,000 items that llguidance allows in a step.
_MAX_OBJECTS_BEFORE_NAME = 250


class GrammarState:
    """An answer's position in each of the grammars that it may still match.

    The grammars are matched separately because a tool call and a JSON answer may begin alike, and
    the lexer of a single grammar would have to choose between them at once.
    """

    def __init__(self, matchers: list[tuple[LLMatcher, str]], tokenizer: LLTokenizer) -> None:
        """Each matcher comes with the name of the request field that it enforces, for errors."""
        self._matchers, self._tokenizer = matchers, tokenizer
        self._raise_for_error()

    def __or__(self, other: "GrammarState") -> "GrammarState":
        return GrammarState(self._matchers + other._matchers, self._tokenizer)

    def copy(self) -> "GrammarState":
        copies = [(matcher.deep_copy(), param) for matcher, param in self._matchers]
        return GrammarState(copies, self._tokenizer)

    def bitmask(self) -> NDArray[np.uint8]:
        """A bit for each token, lowest first, which is set if any grammar allows that token."""
        masks = [np.frombuffer(m.compute_bitmask(), np.uint8) for m, _ in self._matchers]
        self._raise_for_error()
        return np.asarray(np.bitwise_or.reduce(masks))

    def mask(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Set the logits of the tokens that no grammar allows to minus infinity."""
        is_allowed = np.unpackbits(self.bitmask(), count=len(logits), bitorder="little").view(bool)
        return np.where(is_allowed, logits, -np.inf)

    def advance(self, token: int) -> None:
        matching = [(m, param) for m, param in self._matchers if m.consume_token(token)]
        self._matchers = matching or self._matchers  # If none matched, their errors are raised.
        self._raise_for_error()

    def after(self, text: str) -> "GrammarState | None":
        """A copy that has consumed `text`, or None if no grammar allows that text."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        matching = [(m, param) for m, param in self.copy()._matchers if m.consume_tokens(tokens)]
        return GrammarState(matching, self._tokenizer) if matching else None

    def _raise_for_error(self) -> None:
        for matcher, param in self._matchers:
            if matcher.is_error():
                cause = matcher.get_error().splitlines()[0][:300]
                raise ApiError(400, f"{param} cannot be enforced: {cause}", param=param)


class ToolGrammar:
    """The tool calls that an answer may make. `start` is their grammar's initial state."""

    def __init__(
        self, tokenizer: LLTokenizer, functions: list[FunctionDefinition], form: ToolCallFormat
    ) -> None:
        self.format, self.functions = form, {function.name: function for function in functions}
        if form.keys:
            rules = _json_call_rules(form, form.keys, functions, tokenizer)
        else:
            rules = _infix_call_rules(form, self.functions, tokenizer)
        schemas = [(_arguments_schema(function), function.strict) for function in functions]
        self.start = _compile(tokenizer, rules, schemas, json_schemas.ANY_SPACING, "tools")

    def accepts(self, deltas: list[TextDelta]) -> bool:
        """Whether calls that were generated without the grammar are valid all the same."""
        calls: list[tuple[str, list[str]]] = []
        for kind, text in deltas:
            if kind == "call":
                calls.append((text, []))
            else:
                calls[-1][1].append(text)
        return all(self._accepts_call(name, "".join(arguments)) for name, arguments in calls)

    def _accepts_call(self, name: str, arguments: str) -> bool:
        function, keys = self.functions[name], self.format.keys or CallKeys()
        try:
            ordered = json_schemas.in_schema_order(json.loads(arguments), function.parameters)
            call = {keys.name[0]: name, keys.arguments[0]: ordered}
            text = self.format.prefix + json.dumps(call, ensure_ascii=False, allow_nan=False)
            text.encode()  # This fails if an escape sequence gave a lone surrogate.
        except (ValueError, RecursionError):
            return False
        return not function.strict or self.start.after(text) is not None


def schema_grammar(tokenizer: LLTokenizer, output: OutputSchema) -> GrammarState:
    """The grammar of an answer that is JSON, and matches a schema."""
    schemas, spacing = [(output.schema_, output.strict)], json_schemas.FIXED_SPACING
    return _compile(tokenizer, ["start: json0"], schemas, spacing, "response_format")


def _compile(
    tokenizer: LLTokenizer,
    rules: list[str],
    schemas: list[tuple[json_schemas.JsonSchema, bool]],
    spacing: dict[str, Any],
    param: str,
) -> GrammarState:
    """`rules` refer to the schemas as `json0`, `json1` and so on. Each comes with its `strict`."""

    def build(pairs: list[tuple[json_schemas.JsonSchema, bool]]) -> LLMatcher:
        more = [f"json{i}: {json_schemas.json_rule(*p, spacing)}" for i, p in enumerate(pairs)]
        if sum(map(len, more)) > _MAX_SCHEMA_BYTES:
            raise ApiError(400, f"{param} is over {_MAX_SCHEMA_BYTES:,} bytes", param=param)
        grammar = LLMatcher.grammar_from_lark("\n".join(rules + more))
        return LLMatcher(tokenizer, grammar, log_level=0)

    matcher = build(schemas)
    if matcher.is_error():
        matcher = build([(s if strict else json_schemas.relax(s), strict) for s, strict in schemas])
    return GrammarState([(matcher, param)], tokenizer)


def _arguments_schema(function: FunctionDefinition) -> json_schemas.JsonSchema:
    """Allow only the arguments that the function names, unless its schema says otherwise."""
    schema = function.parameters
    is_closed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf"}
    return ({"additionalProperties": False} if is_closed else {}) | schema | {"type": "object"}


def _json_call_rules(
    form: ToolCallFormat,
    keys: CallKeys,
    functions: list[FunctionDefinition],
    tokenizer: LLTokenizer,
) -> list[str]:
    """Calls as JSON objects, in any spacing and key order. `ToolCallParser` reads all of them."""

    def spaced(text: str) -> str:
        """Match the words and tags of `text`, each followed by optional white space."""
        words = TAG.sub(r" \g<0> ", text).split()
        return " ".join(f"{_literal(word, tokenizer)} SPACE?" for word in words)

    def quoted(*words: str) -> str:
        """Match any of these words as a JSON string."""
        return f"({' | '.join(json.dumps(json.dumps(w, ensure_ascii=False)) for w in words)})"

    more_calls = "" if form.separator is None else f"({spaced(form.separator)} call)*"
    objects = sum(json.dumps(function.parameters).count("{") for function in functions)
    pairs = []  # A function's name and its arguments, in each order that is allowed.
    for i, function in enumerate(functions):
        name = f"name_key {quoted(function.name)} SPACE?"
        arguments = f"arguments_key json{i} SPACE?"
        pairs.append((name, arguments))
        if objects <= _MAX_OBJECTS_BEFORE_NAME:
            pairs.append((arguments, name))
    # A small model fills every slot that it is offered, so a type and an id each come at most once.
    members = ["typed", "id comma typed", "type comma id comma body"]
    if form.has_ids:
        members += ["typed comma id", *(f"{a} comma id comma {b}" for a, b in pairs)]
    typed = ["body", "type comma body", "body comma type"]
    typed += [f"{a} comma type comma {b}" for a, b in pairs]
    return [
        f"start: {spaced(form.prefix)} call {more_calls} {spaced(form.suffix)}",
        'call: "{" SPACE? members "}" SPACE?',
        f"members: {' | '.join(members)}",
        f"typed: {' | '.join(typed)}",
        'body: pair | function_key "{" SPACE? pair "}" SPACE?',
        f"pair: {' | '.join(f'{a} comma {b}' for a, b in pairs)}",
        f"type: {quoted('type')} colon {quoted('function')} SPACE?",
        "id: id_key ID SPACE?",
        f"name_key: {quoted(*keys.name)} colon",
        f"arguments_key: {quoted(*keys.arguments)} colon",
        f"function_key: {quoted('function')} colon",
        f"id_key: {quoted(*keys.ids)} colon",
        'colon: SPACE? ":" SPACE?',
        'comma: "," SPACE?',
        'ID: /"[A-Za-z0-9_-]{1,64}"/',
        f"SPACE: /{json_schemas.SPACE}/",
    ]


def _infix_call_rules(
    form: ToolCallFormat, names: Iterable[str], tokenizer: LLTokenizer
) -> list[str]:
    parts = form.prefix, form.infix, form.separator or "", form.suffix
    prefix, infix, separator, suffix = (_literal(part, tokenizer) for part in parts)
    more_calls = f"({separator} call)*" if separator else ""
    calls = [f"{json.dumps(name)} {infix} json{i}" for i, name in enumerate(names)]
    return [f"start: {prefix} call {more_calls} {suffix}", f"call: {' | '.join(calls)}"]


def _literal(text: str, tokenizer: LLTokenizer) -> str:
    """Match exactly `text`, but with any id where it has the probe's.

    A special token is matched by its id, because no text stands for it in a grammar.
    """
    terms = []
    tokens = tokenizer.tokenize_str(text, parse_special=True)
    for is_special, run in groupby(tokens, tokenizer.is_special_token):
        if is_special:
            terms += [f"<[{token}]>" for token in run]
        else:
            pieces = tokenizer.decode_bytes(list(run)).decode().split(PROBE_ID)
            quoted = [json.dumps(piece, ensure_ascii=False) if piece else "" for piece in pieces]
            terms.append(" /[A-Za-z0-9]{9}/ ".join(quoted))
    return " ".join(filter(None, terms))
