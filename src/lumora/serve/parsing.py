"""Parses a JSON request body into a pydantic model, and reports a mistake as a 400."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from lumora.serve.errors import ApiError, without_pydantic_wording

_Model = TypeVar("_Model", bound=BaseModel)
# In an error's location, pydantic names the member of a union that it tried as if it were a field.
_UNION_MEMBER = re.compile(r"\[|^(bool|int|str|constrained-str|([A-Z][a-z]+)+)$")


def read_json(body: bytes) -> Any:
    try:
        return from_json(body.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ApiError(400, "the request is not UTF-8: convert it, as with iconv") from error
    except ValueError as error:
        raise ApiError(400, f"the request is not valid JSON: {error}") from error


def parse(model: type[_Model], body: bytes) -> _Model:
    return validate(model, read_json(body))


def validate(model: type[_Model], fields: Any) -> _Model:
    if not isinstance(fields, dict):
        raise ApiError(400, "the request must be a JSON object")
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        deepest = max(error.errors(include_input=False), key=lambda item: len(item["loc"]))
        steps = [step for step in map(str, deepest["loc"]) if not _UNION_MEMBER.search(step)]
        field = ".".join(steps)[:200]
        problem = without_pydantic_wording(deepest["msg"])
        raise ApiError(400, f"{field}: {problem}", param=field) from error
