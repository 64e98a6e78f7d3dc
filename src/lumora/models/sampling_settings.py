"""Sampling settings: those of a request, with defaults from the checkpoint."""

from dataclasses import dataclass
from typing import Any

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.checks import non_negative, positive, whole_number
from lumora.models.sampling import MIN_TEMPERATURE, Sampler

_FRACTIONS = ("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# Settings that would change what is drawn, each with the value that changes nothing.
_NOT_IMPLEMENTED: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "mirostat": 0,
    "sequence_bias": [],
    "top_h": None,
    "watermarking_config": None,
    "xtc_probability": 0,
}


@dataclass(frozen=True)
class SamplingSettings:
    """The names are those of Transformers, except for llama.cpp's `repeat_penalty` and its window.

    The defaults here leave the model's distribution as it is.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        positive("repetition_penalty", self.repetition_penalty)

    def sampler(self, seed: int | None) -> Sampler:
        fractions = {name: getattr(self, name) for name in _FRACTIONS}
        return Sampler(self.temperature, self.top_k, seed=seed, **fractions)


def resolve(checkpoint: Settings, **request: Any) -> SamplingSettings:
    """The request's settings, with those of `generation_config.json` where it gives None.

    A greedy request takes nothing from the checkpoint.
    """
    given = {name: value for name, value in request.items() if value is not None}
    if "temperature" not in given:
        given["temperature"] = _default_temperature(checkpoint)
    if non_negative("temperature", given["temperature"]) < MIN_TEMPERATURE:
        return SamplingSettings(**given)
    if given.keys() & {"repetition_penalty", "repeat_penalty"}:
        # These are two forms of one penalty, so the checkpoint's must not add to the request's.
        given = {"repetition_penalty": 1.0, "repeat_penalty": 1.0} | given
    return SamplingSettings(**_defaults(checkpoint) | given)


def _default_temperature(checkpoint: Settings) -> float:
    if checkpoint.get("do_sample") is False:
        return 0.0
    return non_negative(f"{checkpoint.path}: temperature", checkpoint.get("temperature", 1.0))


def _defaults(checkpoint: Settings) -> dict[str, Any]:
    for name, neutral in _NOT_IMPLEMENTED.items():
        if checkpoint.get(name, neutral) != neutral:
            raise LumoraError(
                f"{checkpoint.path}: sampling with {name} is not implemented: "
                "remove that setting, or use a temperature of 0"
            )

    def integer(name: str, default: int, minimum: int) -> int:
        return whole_number(f"{checkpoint.path}: {name}", checkpoint.get(name, default), minimum)

    defaults = {x: checkpoint.get(x) for x in _FRACTIONS if checkpoint.get(x) is not None}
    for name, x in defaults.items():
        checkpoint.expect(type(x) in (int, float) and 0 <= x <= 1, name, "from 0 to 1")
    # `penalty_repeat` and `penalty_last_n` are what llama.cpp's converter reads from this file.
    return defaults | {
        "top_k": max(integer("top_k", 0, -1), 0),
        "repetition_penalty": checkpoint.number("repetition_penalty", 1.0),
        "repeat_penalty": checkpoint.number("penalty_repeat", 1.0),
        "repeat_last_n": integer("penalty_last_n", SamplingSettings.repeat_last_n, -1),
        "no_repeat_ngram_size": integer("no_repeat_ngram_size", 0, 0),
        "suppress_tokens": tuple(checkpoint.integers("suppress_tokens")),
    }
