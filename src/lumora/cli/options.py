"""The arguments and options that several commands share.

Options that go together are the fields of a dataclass. A command takes such a group as one
parameter, and `expand_groups` presents its fields to Typer as separate options.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

if TYPE_CHECKING:
    from lumora.models import Model

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A folder, a GGUF or .lumora file, or a Hub name.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(help="Where to run: see `lumora devices`.")]
Threads = Annotated[int | None, Option(min=1, help="CPU threads to use.")]
Search = Annotated[
    float | None, Option(metavar="SECONDS", help="Autotuning budget. 0 uses only the cost model.")
]
Quantize = Annotated[Literal["q8", "q4"] | None, Option(help="Quantise weights to 8 or 4 bits.")]
ContextLength = Annotated[
    int | None, Option(min=1, help="Context length. Default: the model's own, if memory allows.")
]
Adapter = Annotated[
    Path | None, Option(metavar="DIR", help="A LoRA adapter, from `lumora finetune` or from PEFT.")
]
Speculate = Annotated[
    bool | None,
    Option(
        "--speculate/--no-speculate",
        help="Check several guessed tokens in a step. Default: on, but not on a GPU.",
        show_default=False,
    ),
]
Draft = Annotated[
    str | None, Option(metavar="MODEL", help="A small model that guesses tokens for speculation.")
]


@dataclass
class CompileOptions:
    device: Device = "cpu"
    threads: Threads = None
    search: Search = None


@dataclass
class ModelOptions:
    """The options that change which programs a language model has."""

    context: ContextLength = None
    quantize: Quantize = None
    kv_cache: Annotated[
        Literal["float32", "float16", "int8"] | None,
        Option(help="The KV cache's type. Default: float16 with --quantize, and else float32."),
    ] = None
    activations: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(
            help="bfloat16 rounds the input of each matmul, and needs bfloat16 weights. "
            "Default: float32, but 16 bits for prompts on tensor cores."
        ),
    ] = None
    from_transformers: Annotated[
        bool,
        Option("--from-transformers", help="Import the architecture, even if the library has it."),
    ] = False


@dataclass
class LanguageModelOptions(ModelOptions, CompileOptions):
    def load(self, name: str, **overrides: Any) -> "Model":
        from lumora import models

        return models.load_language_model(name, **vars(self) | overrides)


def expand_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that each dataclass parameter is replaced by that dataclass's fields."""
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    expanded = [p for p in own if p.name not in groups]
    for group in groups.values():
        expanded += inspect.signature(group).parameters.values()

    @wraps(command)
    def wrapper(**values: Any) -> Any:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        return command(**values)

    signature = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in expanded])
    wrapper.__signature__ = signature  # type: ignore[attr-defined]
    return wrapper


def parse_dims(texts: list[str] | None) -> dict[str, int]:
    """The upper bounds that `--dim NAME=MAX` options give."""
    dims = {}
    for text in texts or []:
        name, _, bound = text.rpartition("=")
        if not name or not bound.isdecimal() or int(bound) < 1:
            raise BadParameter(f"{text!r} is not NAME=MAX, as in batch=8.", param_hint="'--dim'")
        dims[name] = int(bound)
    return dims


def check_folder_exists(file: Path, flag: str) -> None:
    """Report a missing folder now, and not after a long search."""
    if not file.absolute().parent.is_dir():
        raise BadParameter(f"there is no folder {file.parent}.", param_hint=f"'{flag}'")
