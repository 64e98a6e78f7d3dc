"""`lumora generate` answers one prompt, and `lumora chat` each line of its input."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Context, Option

from lumora.cli import mpi, options
from lumora.cli.output import note, report_error, write, write_json
from lumora.cli.text import read_lines, read_stdin
from lumora.errors import LumoraError

if TYPE_CHECKING:
    from lumora.models import Model

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
_CHAT_TRIM_ABOVE = 7 / 8  # Of the context. A longer prompt leaves too little room for an answer.
# Dropping messages invalidates the cached prefix, so each trim makes room for many turns.
_CHAT_TRIM_TO = 1 / 2
_Messages = list[dict[str, Any]]


def _sampling(description: str) -> Any:
    return Option(help=description, show_default="the model's, when sampling")


@dataclass
class GenerationOptions:
    max_tokens: Annotated[int, Option(min=0, help="The maximum length of an answer.")] = 512
    temperature: Annotated[float, Option(help="0 is greedy. Higher is more random.")] = 0.0
    top_k: Annotated[int | None, _sampling("Keep the K likeliest tokens. 0 keeps all.")] = None
    top_p: Annotated[float | None, _sampling("The threshold of nucleus sampling.")] = None
    min_p: Annotated[float | None, _sampling("Least probability, relative to the top's.")] = None
    typical_p: Annotated[float | None, _sampling("The threshold of typical sampling.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages repeats.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    system: Annotated[str | None, Option(help="The system message.")] = None
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Stop before this text. May be repeated.")
    ] = None
    speculate: options.Speculate = None
    draft: options.Draft = None

    def __post_init__(self) -> None:
        """Reject bad values before any download or compile."""
        from lumora.models import SamplingSettings

        if self.stop and "" in self.stop:
            raise BadParameter("a stop string cannot be empty.", param_hint="'--stop'")
        if self.draft is not None and self.speculate is False:
            raise BadParameter("it cannot be used with --no-speculate.", param_hint="'--draft'")
        SamplingSettings(**self.sampling).sampler(self.seed)

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling settings that were given. The model has defaults for the others."""
        return {name: vars(self)[name] for name in _SAMPLING_FIELDS if vars(self)[name] is not None}


def chat_message(model: "Model", role: str, text: str, images: int = 0) -> dict[str, Any]:
    if model.image_token_id is None:
        return {"role": role, "content": text}
    # Some templates for images silently drop content that is not a list of parts.
    image_parts = [{"type": "image"} for _ in range(images)]
    return {"role": role, "content": [*image_parts, {"type": "text", "text": text}]}


class TimedAnswer:
    """Generates one answer, and records its tokens, their times, and why it ended.

    `is_plain` means that the answer continues the prompt's text, without a chat template.
    """

    def __init__(
        self,
        model: "Model",
        ids: list[int],
        settings: GenerationOptions,
        images: Any = (),
        is_plain: bool = False,
    ) -> None:
        self._max_tokens = settings.max_tokens
        self._prompt_tokens = model.positions(ids, images=images)
        self._context_left = model.room(self._prompt_tokens)
        self._ids, self._seconds = list[int](), list[float]()
        self._finish_reason = "stop"  # This remains if a stop string ends `_timed` early.
        sampling = {"max_tokens": settings.max_tokens, "seed": settings.seed, **settings.sampling}
        speculation: dict[str, Any] = {"speculate": settings.speculate, "draft": settings.draft}
        tokens = self._timed(model.generate(ids, images=images, **sampling, **speculation))
        preceding = ids if is_plain and not model.has_encoder else ()
        self._pieces = model.tokenizer.stream(tokens, stop=settings.stop or (), after=preceding)

    def stream(self) -> str:
        """Print the answer as it is generated, and then its rates. Return its text."""
        text = ""
        for piece in self._pieces:
            write(piece)
            text += piece
        write("\n")
        prompt, answer = (
            f"{part}: {count} token{'s' * (count != 1)}"
            for part, count in (("prompt", self._prompt_tokens), ("answer", len(self._ids)))
        )
        if self._seconds:
            prompt += f" in {self._seconds[0]:.2f} s"
        if rate := self._decode_rate():
            answer += f" at {rate:.1f} tokens/s"
        cut = {"max_tokens": ", cut short by --max-tokens", "context": ", cut short by --context"}
        note(f"[{prompt}; {answer}{cut.get(self._finish_reason, '')}]")
        return text

    def record(self) -> dict[str, Any]:
        """Generate the whole answer silently, and return what `--json` prints."""
        return {
            "text": "".join(self._pieces),
            "tokens": self._ids,
            "finish_reason": self._finish_reason,
            "prompt_tokens": self._prompt_tokens,
            "first_token_seconds": self._seconds[0] if self._seconds else None,
            "decode_tokens_per_second": self._decode_rate(),
        }

    def _decode_rate(self) -> float | None:
        decode_seconds = self._seconds[1:]
        return len(decode_seconds) / sum(decode_seconds) if decode_seconds else None

    def _timed(self, tokens: Iterator[int]) -> Iterator[int]:
        """Time only the model, so that a slow terminal or pipe does not count against it."""
        start = perf_counter()
        for token in tokens:
            self._seconds.append(perf_counter() - start)
            self._ids.append(token)
            yield token
            start = perf_counter()
        if len(self._ids) == self._max_tokens:
            self._finish_reason = "max_tokens"
        else:
            self._finish_reason = "context" if len(self._ids) == self._context_left else "end"


def generate(
    invocation: Context,
    name: options.ModelName,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text, or - for standard input.")],
    generation: GenerationOptions,
    loading: options.LanguageModelOptions,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no template.")] = False,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image for the prompt. May be repeated.")
    ] = None,
    as_json: options.Json = False,
    adapter: options.Adapter = None,
    tensor_parallel: Annotated[
        int, Option(metavar="N", min=1, help="Shard each layer across N MPI ranks.")
    ] = 1,
    pipeline_parallel: Annotated[
        int, Option(metavar="N", min=1, help="Split the layers into N pipeline stages.")
    ] = 1,
) -> None:
    """Answer a prompt, streaming the text as it is generated."""
    from lumora import models

    system, ranks, mesh = generation.system, tensor_parallel * pipeline_parallel, None
    if raw and system is not None:
        raise LumoraError("--system needs the chat template, which --raw turns off: drop one")
    if ranks > 1 and not mpi.is_rank():
        models.check_language_model(name)  # A wrong name is reported before any rank starts.
        return mpi.launch(ranks, invocation.obj, read_stdin() if prompt == "-" else "")
    if ranks > 1:
        mesh = mpi.join_mesh(tensor_parallel, pipeline_parallel, loading.device)
    if prompt == "-":
        prompt = mesh.agree(read_stdin() if mesh.rank == 0 else "") if mesh else read_stdin()
        prompt = prompt if raw else prompt.rstrip()  # Editors leave blank lines at the end.
    if not prompt and not raw:
        raise LumoraError("the prompt is empty: give some text, or pipe it in and write -")
    if image:  # A model that takes only text is reported before any weight is fetched.
        models.check_language_model(name, images=True)
    images = [models.read_image(path) for path in image or []]

    model = loading.load(name, adapter=adapter, device=mesh or loading.device)
    is_plain = raw or (system is None and not model.tokenizer.has_chat_template)
    messages = [] if system is None else [chat_message(model, "system", system)]
    messages.append(chat_message(model, "user", prompt, len(images)))
    ids = model.tokenizer.encode(prompt) if is_plain else model.tokenizer.encode_chat(messages)
    answer = TimedAnswer(model, ids, generation, images, is_plain)
    if is_plain and not raw and not model.has_encoder:
        note("[this model has no chat template, so it continues the prompt as plain text]")
    if as_json:
        write_json(answer.record())
    else:
        answer.stream()


def chat(
    name: options.ModelName,
    generation: GenerationOptions,
    loading: options.LanguageModelOptions,
    adapter: options.Adapter = None,
) -> None:
    """Chat with a model. /reset starts over; /quit or Ctrl-D leaves."""
    model = loading.load(name, adapter=adapter)
    if generation.draft is not None:  # A wrong one is reported before the first question.
        model.load_draft(generation.draft)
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
    if len(ids) > model.context * _CHAT_TRIM_ABOVE:
        while len(turns) > 1 and len(ids) > model.context * _CHAT_TRIM_TO:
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
