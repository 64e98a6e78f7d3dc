"""What `generate` and `chat` share: their sampling options, chat messages, and a timed answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from lumora.cli.output import note, write

if TYPE_CHECKING:
    from lumora.models import Model

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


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

    def __post_init__(self) -> None:
        """Reject bad values before any download or compile."""
        from lumora.models import SamplingSettings

        if self.stop and "" in self.stop:
            raise BadParameter("a stop string cannot be empty.", param_hint="'--stop'")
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
        options: GenerationOptions,
        images: Any = (),
        is_plain: bool = False,
    ) -> None:
        self._max_tokens, self._prompt_tokens = (
            options.max_tokens,
            model.positions(ids, images=images),
        )
        self._room = model.context - self._prompt_tokens + 1  # The last token is never fed back.
        self._ids, self._seconds = list[int](), list[float]()
        self._finish_reason = "stop"  # This remains if a stop string ends `_timed` early.
        settings = {"max_tokens": options.max_tokens, "seed": options.seed, **options.sampling}
        tokens = self._timed(model.generate(ids, images=images, **settings))
        preceding = ids if is_plain else ()
        self._pieces = model.tokenizer.stream(tokens, stop=options.stop or (), after=preceding)

    def stream(self) -> str:
        """Print the answer as it is generated, and then its rates. Return its text."""
        text = ""
        for piece in self._pieces:
            write(piece)
            text += piece
        write("\n")
        prompt, answer = f"prompt: {self._prompt_tokens} tokens", f"answer: {len(self._ids)} tokens"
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
            self._finish_reason = "context" if len(self._ids) == self._room else "end"
