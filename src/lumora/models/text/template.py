"""Chat templates: Jinja from the checkpoint, run in a sandbox with the helpers of Transformers."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lumora.errors import LumoraError


class ChatTemplate:
    def __init__(self, text: str, path: Path) -> None:
        self._path = path
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": lambda f: datetime.now().strftime(f)}
        try:
            self._template = environment.from_string(text, helpers)
        except TemplateSyntaxError as error:
            raise LumoraError(
                f"{path}: line {error.lineno} of the chat template is not valid Jinja "
                f"({error.message}): correct it, or give a raw prompt"
            ) from error

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(str(error).split())
            raise LumoraError(
                f"the chat template in {self._path} failed on these messages ({cause}): "
                "change them, or give a raw prompt"
            ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
