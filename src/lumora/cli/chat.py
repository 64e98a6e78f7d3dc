"""`lumora chat`: a conversation with a model, in which each line of input is a message."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lumora.cli import options
from lumora.cli.generation import GenerationOptions, TimedAnswer, chat_message
from lumora.cli.output import note, report_error, write
from lumora.cli.text import read_lines
from lumora.errors import LumoraError

if TYPE_CHECKING:
    from lumora.models import Model

_Messages = list[dict[str, Any]]


def chat(
    name: options.ModelName,
    generation: GenerationOptions,
    loading: options.LanguageModelOptions,
    adapter: options.Adapter = None,
) -> None:
    """Chat with a model. /reset starts over; /quit or Ctrl-D leaves."""
    model = loading.load(name, adapter=adapter)
    if not model.tokenizer.has_chat_template:
        remedy = "choose an instruction-tuned model, or continue text with `lumora generate`"
        raise LumoraError(f"{name} has no chat template: {remedy}")
    system = [] if generation.system is None else [chat_message(model, "system", generation.system)]
    history: _Messages = []
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    lines = _typed_lines() if is_interactive else read_lines(None)
    for line in filter(None, map(str.strip, lines)):
        if line in ("/quit", "/exit"):
            break
        if line == "/reset":
            history = []
            continue
        question = chat_message(model, "user", line)
        try:
            messages, ids = _fit_context(model, system, [*history, question])
            answer = TimedAnswer(model, ids, generation)
        except LumoraError as error:
            if not sys.stdin.isatty():
                raise
            report_error(error)  # Someone at a terminal can try again, and keeps the conversation.
            continue
        if len(messages) <= len(history):
            note("[the context is full, so the oldest messages are forgotten]")
        history = [*messages, chat_message(model, "assistant", answer.stream())]


def _fit_context(
    model: "Model", system: _Messages, turns: _Messages
) -> tuple[_Messages, list[int]]:
    """Return the latest messages that leave room for an answer, and the prompt's token ids."""
    ids = model.tokenizer.encode_chat(system + turns)
    if len(ids) > model.context * 7 // 8:
        # Dropping messages invalidates the cached prefix, so make room for many turns at once.
        while len(turns) > 1 and len(ids) > model.context // 2:
            turns = turns[2:]
            ids = model.tokenizer.encode_chat(system + turns)
    return turns, ids


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    note("[/reset starts over; /quit or Ctrl-D leaves]")
    try:
        while True:
            yield input("> ")
    except EOFError:
        write("\n")
    except UnicodeDecodeError as error:
        raise LumoraError("the input is not valid UTF-8: set the terminal to UTF-8") from error
