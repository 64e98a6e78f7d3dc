"""Turns JSON schemas into grammar rules, and relaxes those that llguidance cannot compile."""

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher

JsonSchema = dict[str, Any]

# Enough for deep indentation. Without a bound, a model could write white space until its limit.
SPACE = r"[ \t\r\n]{1,40}"
ANY_SPACING = {"whitespace_pattern": SPACE}
FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance implements these for most values, and fails on the others even when it is lenient.
_PARTLY_ENFORCED = ("pattern", "patternProperties", "multipleOf", "minLength", "maxLength")
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAMED_SUBSCHEMA_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


def json_rule(schema: JsonSchema, is_strict: bool, spacing: dict[str, Any]) -> str:
    """Unless the schema is strict, llguidance ignores the keywords that it does not implement."""
    options = spacing | {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def relax(schema: JsonSchema) -> JsonSchema:
    """Drop the uses of keywords that llguidance cannot compile, and keep the rest."""
    for rewrite in (_without_unsupported_values, _without_intersections):
        if not _compiles(schema):
            schema = _map_schemas(schema, rewrite)
    return schema


def in_schema_order(value: Any, schema: Any) -> Any:
    """Reorder a value's keys as its schema lists them, which is the order that a grammar needs."""
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [in_schema_order(item, schema.get("items")) for item in value]
    properties = schema.get("properties")
    if not (isinstance(value, dict) and isinstance(properties, dict)):
        return value
    keys = [key for key in properties | value if key in value]
    return {key: in_schema_order(value[key], properties.get(key)) for key in keys}


def _compiles(schema: JsonSchema) -> bool:
    grammar = LLMatcher.grammar_from_lark(f"start: {json_rule(schema, False, FIXED_SPACING)}")
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]


def _map_schemas(schema: Any, rewrite: Callable[[JsonSchema], JsonSchema]) -> Any:
    """Apply `rewrite` to a schema and to each schema inside it."""
    if isinstance(schema, list):
        return [_map_schemas(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(rewrite(schema))
    for key, value in result.items():
        if key in _SUBSCHEMA_KEYWORDS:
            result[key] = _map_schemas(value, rewrite)
        elif key in _NAMED_SUBSCHEMA_KEYWORDS and isinstance(value, dict):
            result[key] = {name: _map_schemas(inner, rewrite) for name, inner in value.items()}
    return result


def _without_unsupported_values(schema: JsonSchema) -> JsonSchema:
    """Drop each keyword whose value does not compile, such as a pattern with a look-ahead."""
    dropped = set()
    for key in schema.keys() & _PARTLY_ENFORCED:
        value = schema[key]
        if not _compiles({key: dict.fromkeys(value, True) if isinstance(value, dict) else value}):
            dropped.add(key)
    if "patternProperties" in dropped:  # The keys that it described must stay possible.
        dropped.add("additionalProperties")
    return {key: value for key, value in schema.items() if key not in dropped}


def _without_intersections(schema: JsonSchema) -> JsonSchema:
    """llguidance cannot intersect a recursive reference with anything."""
    if "$ref" in schema:
        return {key: schema[key] for key in ("$ref", "$defs", "definitions") if key in schema}
    return {key: value for key, value in schema.items() if key != "allOf"}
