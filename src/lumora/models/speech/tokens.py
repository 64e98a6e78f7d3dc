"""Whisper's control tokens: its languages, tasks and timestamps, and which may follow which."""

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.checks import one_of

Logits = NDArray[np.float32]


class WhisperTokens:
    """The ids in generation_config.json. Every id from `first_timestamp` on is a timestamp."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        def token(section: Settings, name: str) -> int:
            found = section.size(name, minimum=0)
            section.expect(found < vocab_size, name, f"a token id, below {vocab_size}")
            return found

        def tokens(name: str) -> NDArray[np.int64]:
            return np.array([x for x in settings.integers(name) if 0 <= x < vocab_size], np.int64)

        self.start = token(settings, "decoder_start_token_id")
        self.end = token(settings, "eos_token_id")
        self.no_timestamps = token(settings, "no_timestamps_token_id")
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        self.previous = token(
            settings.with_defaults(prev_sot_token_id=self.no_speech - 1), "prev_sot_token_id"
        )
        languages, tasks = settings.section("lang_to_id"), settings.section("task_to_id")
        is_multilingual = settings.flag("is_multilingual", bool(languages.values))
        names = languages.values if is_multilingual else ()
        self.languages = {name.strip("<|>"): token(languages, name) for name in names}
        self._tasks = {name: token(tasks, name) for name in ("transcribe", "translate") if names}
        self._suppressed = tokens("suppress_tokens")
        self._suppressed_at_begin = tokens("begin_suppress_tokens")
        self._max_initial_index = settings.size(
            "max_initial_timestamp_index", vocab_size, minimum=0
        )

    def check(self, language: str | None, task: str) -> None:
        one_of("task", task, ("transcribe", "translate"))
        if not self.languages and (language not in (None, "en") or task != "transcribe"):
            raise LumoraError("this model knows only English: choose one without .en in its name")
        if self.languages and language not in (None, *self.languages):
            codes = ", ".join(sorted(self.languages))
            raise LumoraError(
                f"the language {language!r} is not one of this model's codes: {codes}"
            )

    def task_tokens(self, language: str, task: str, has_timestamps: bool) -> list[int]:
        """The language, task and no-timestamps tokens that follow the start token."""
        chosen = [self.languages[language], self._tasks[task]] if self.languages else []
        return chosen if has_timestamps else [*chosen, self.no_timestamps]

    def suppress(self, logits: Logits, answer: list[int], has_timestamps: bool) -> Logits:
        """`logits`, with minus infinity for each token that may not follow `answer`."""
        logits = logits.copy()
        logits[self._suppressed] = -np.inf
        if not answer:
            logits[self._suppressed_at_begin] = -np.inf
        if has_timestamps:
            self._apply_timestamp_rules(logits, answer)
        return logits

    def _apply_timestamp_rules(self, logits: Logits, answer: list[int]) -> None:
        """Each segment is a timestamp, text and a later timestamp. Timestamps never decrease."""
        first = self.first_timestamp
        text, times = logits[:first], logits[first:]
        text[self.no_timestamps] = -np.inf
        if not answer:
            text[:] = times[self._max_initial_index + 1 :] = -np.inf
            return
        ends_segment = len(answer) > 1 and answer[-2] < first <= answer[-1]
        if ends_segment:
            text[: self.end] = -np.inf
        elif answer[-1] >= first:
            times[:] = -np.inf
        latest = next(x for x in reversed(answer) if x >= first) - first
        times[: latest if ends_segment else latest + 1] = -np.inf
        # A pause's probability is spread over many timestamps, so their sum competes with the text.
        if log_sum_exp(times) > text.max():
            text[:] = -np.inf


def log_sum_exp(logits: Logits) -> float:
    top = float(logits.max(initial=-np.inf))
    return top + float(np.log(np.exp(logits - top).sum())) if top > -np.inf else top
