"""Runs a checkpoint's Jinja chat template in a sandbox, with the helpers of Transformers."""

import io
import json
from collections.abc import Iterable
from contextvars import ContextVar
from operator import length_hint
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lumora.errors import LumoraError
from lumora.models.text.marks import unmarked

# A template comes with the model, and is untrusted. These limits on one rendering are far beyond
# any real conversation. A step is a loop's iteration, a call, or one item of a repetition.
MAX_STEPS = 5_000_000
MAX_CHARACTERS = 128 << 20
_steps = ContextVar[int]("steps")


def _count_steps(steps: int) -> None:
    _steps.set(_steps.get(0) + steps)
    if _steps.get() > MAX_STEPS:
        raise TemplateError(f"it takes over {MAX_STEPS:,} steps")


@pass_context  # Without this, Jinja may constant-fold the filter, and so run it only once.
def _counted(_: Context, items: Iterable[Any]) -> list[Any]:
    items = list(items)
    _count_steps(len(items))
    return items


class TemplateSandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from reaching Python. This also limits its work."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters |= {"tojson": _to_json, "_counted": _counted}

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_steps(1)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        # One `"a" * n` or `2 ** n` can take any amount of memory.
        for grown, times in ((left, right), (right, left)):
            if isinstance(times, int) and times > 0:
                _count_steps(times * (length_hint(grown) if operator == "*" else 1))
        return super().call_binop(context, operator, left, right)

    def parse_counted(self, text: str) -> nodes.Template:
        """Parses a template, and makes each of its loops count its iterations."""
        tree = self.parse(text)
        for loop in tree.find_all(nodes.For):
            loop.iter = nodes.Filter(loop.iter, "_counted", [], [], None, None, lineno=loop.lineno)
        return tree.set_environment(self)  # type: ignore[return-value]


class ChatTemplate:
    def __init__(self, text: str, path: Path, environment: TemplateSandbox) -> None:
        self._path = path
        helpers = {"raise_exception": _raise}
        try:
            self._template = environment.from_string(environment.parse_counted(text), helpers)
        except TemplateSyntaxError as error:
            raise LumoraError(
                f"{path}: line {error.lineno} of the chat template is not valid Jinja "
                f"({error.message}): correct it, or give a raw prompt"
            ) from error

    def render(self, variables: dict[str, Any]) -> str:
        _steps.set(0)
        text = io.StringIO()
        try:
            for piece in self._template.generate(variables):
                if text.tell() + text.write(piece) > MAX_CHARACTERS:
                    raise TemplateError(f"it writes over {MAX_CHARACTERS:,} characters")
            return text.getvalue()
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(unmarked(str(error)).split()) or type(error).__name__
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
