"""Holding an answer to a JSON schema, or to calls of tools, with llguidance."""

import json
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from lumora.serve.refusals import RefusalError
from lumora.serve.worker.openai.calls import ID, Dialect
from lumora.serve.worker.openai.requests import Format, Function

MOST_SCHEMA_BYTES = 1 << 20
# Free white space would let a model fill any bound with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """Where one answer stands in a grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer, param: str) -> None:
        self._matcher, self._vocabulary, self._param = matcher, vocabulary, param
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self._param)

    def masked(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        is_allowed = np.unpackbits(packed, count=len(logits), bitorder="little").view(bool)
        return np.where(is_allowed, logits, -np.inf)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def take_text(self, text: str) -> bool:
        """Catch up with what was written freely. False if the grammar does not allow it."""
        return self._matcher.consume_tokens(self._vocabulary.tokenize_str(text, parse_special=True))

    def _check(self) -> None:
        if self._matcher.is_error():
            lines = self._matcher.get_error().splitlines()
            message = f"{self._param} cannot be enforced: {lines[0][:300]}"
            raise RefusalError(400, message, param=self._param)


def schema_of(wanted: Format) -> dict[str, Any] | None:
    if wanted.type == "json_schema" and not (
        wanted.json_schema or wanted.model_fields_set - {"type"}
    ):
        raise RefusalError(400, "response_format needs its json_schema", param="response_format")
    return None if wanted.type == "text" else (wanted.json_schema or wanted).schema_


def constraint(
    vocabulary: LLTokenizer,
    schema: dict[str, Any] | None,
    functions: list[Function] | None = None,
    dialect: Dialect | None = None,
    is_parallel: bool = False,
) -> Constraint:
    """An answer that fits the schema, or that calls the functions, whichever are given."""
    rules, starts = [], []
    if schema is not None:
        starts.append("answer")
        rules.append(f"answer: {_json(schema, is_strict=True)}")
    if functions and dialect:
        before, between, separator, after = (_literal(x, vocabulary) for x in dialect[:4])
        more = f"({separator} call)*" if is_parallel and separator else ""
        starts.append(f"{before} call {more} {after}")
        calls = [f"{json.dumps(x.name)} {between} arguments{i}" for i, x in enumerate(functions)]
        rules.append(f"call: {' | '.join(calls)}")
        rules += [f"arguments{i}: {_arguments(x)}" for i, x in enumerate(functions)]
    grammar = "\n".join([f"start: {' | '.join(starts)}", *rules])
    param = "tools" if functions else "response_format"
    if len(grammar) > MOST_SCHEMA_BYTES:
        raise RefusalError(400, f"{param} is over {MOST_SCHEMA_BYTES:,} bytes", param=param)
    matcher = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
    return Constraint(matcher, vocabulary, param)


def _arguments(function: Function) -> str:
    """Only what the function names is passed, unless it says otherwise."""
    is_closed = "properties" in function.parameters and "allOf" not in function.parameters
    closed = {"additionalProperties": False} if is_closed else {}
    return _json(closed | function.parameters | {"type": "object"}, function.strict)


def _json(schema: dict[str, Any], is_strict: bool) -> str:
    """Unless it is strict, a keyword that cannot be enforced is let be, as OpenAI does."""
    options = _SPACING | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def _literal(text: str, vocabulary: LLTokenizer) -> str:
    """Special tokens are named by their ids, since no text stands for them."""
    terms, plain = [], b""
    for token in [*vocabulary.tokenize_str(text, parse_special=True), None]:
        if token is not None and not vocabulary.is_special_token(token):
            plain += vocabulary.decode_bytes([token])
            continue
        pieces = (json.dumps(x, ensure_ascii=False) if x else "" for x in plain.decode().split(ID))
        terms += [" /[A-Za-z0-9]{9}/ ".join(pieces), "" if token is None else f"<[{token}]>"]
        plain = b""
    return " ".join(filter(None, terms))
