"""A loaded speech recogniser. It reads a long recording 30 seconds at a time."""

import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from lumora import formats
from lumora.errors import LumoraError
from lumora.models.checks import check_unicode, non_negative
from lumora.models.engine.encoder_step import EncoderInput
from lumora.models.engine.sequence import Sequence
from lumora.models.kinds import SPEECH, LibraryModel
from lumora.models.layers.decoder import Decoder
from lumora.models.model import Model
from lumora.models.sampling import Sampler
from lumora.models.source import Source
from lumora.models.speech.audio import AudioInput, read_audio
from lumora.models.speech.features import LogMel, Spectrogram
from lumora.models.speech.tokens import Logits, WhisperTokens, log_sum_exp
from lumora.models.speech.transcription import Segment, Transcription

_FRAMES_PER_TIMESTAMP = 2
# As in Whisper's paper: a window is silent if the model says so, and is unsure of its own text.
_NO_SPEECH_THRESHOLD, _LOGPROB_THRESHOLD = 0.6, -1.0


class _Job(NamedTuple):
    spectrogram: Spectrogram
    duration: float
    language: str
    prefix: list[int]  # Any prompt, and the start token.
    task_tokens: list[int]
    has_timestamps: bool
    temperature: float


class Transcriber(LibraryModel):
    """A speech recogniser, as `load` returns it. `languages` has the codes that it knows."""

    kind = SPEECH

    def __init__(self, network: Decoder, source: Source, cache_tokens: int, **options: Any) -> None:
        super().__init__(source)
        encoder = network.config.encoder
        assert encoder and encoder.features
        self._positions = encoder.positions
        self._tokens = WhisperTokens(source.generation_config, network.config.vocab_size)
        self.languages = list(self._tokens.languages) or ["en"]
        self._log_mel = LogMel(
            source.settings("preprocessor_config.json"), encoder.features, **options
        )
        self._model = Model(network, source, cache_tokens, **options)

    @property
    def memory_bytes(self) -> int:
        """Its weights, its KV cache and its scratch memory. A recording's samples come on top."""
        return self._model.memory_bytes + self.reports()["encode"].scratch_bytes

    def transcribe(self, audio: AudioInput, **options: Any) -> Transcription:
        """The text of a recording: a file, its bytes, or an array of mono samples at 16 kHz.

        `language` is a code such as `"de"`, and is otherwise detected in the first 30 seconds.
        `task="translate"` gives English. `prompt` is text that sets the spelling and the style.
        `temperature` is 0 for the likeliest tokens. With `timestamps=False`, a recording of up to
        30 seconds is one segment.
        """
        job = self._job(audio, **options)
        return self._transcription(job, list(chain.from_iterable(self._windows(job))))

    def segments(self, audio: AudioInput, **options: Any) -> Iterator[Segment]:
        """As `transcribe`, but it yields each segment once its window is done."""
        return chain.from_iterable(self._windows(self._job(audio, **options)))

    def progress(self, audio: AudioInput, **options: Any) -> Iterator[Transcription]:
        """The transcription so far: before the first window, and after each, even a silent one."""
        job = self._job(audio, **options)
        return (self._transcription(job, x) for x in accumulate(self._windows(job), initial=[]))

    def reset(self) -> None:
        """Forget the cached windows, so that the next call encodes its own."""
        self._model.reset()

    def tune(self, seconds: float) -> None:
        """Autotune for that much longer, in equal parts for each program. The result is cached."""
        self._model.tune(seconds)

    def reports(self) -> dict[str, Any]:
        """What the compiler built: `"encode"`, `"prompt"` and `"decode"`."""
        return self._model.reports()

    def main_graph(self) -> "formats.Exportable":
        return self._model.main_graph()

    def packed(self) -> tuple[dict[str, Any], dict[str, Any], list[Any]]:
        return self._model.packed()

    def _job(
        self,
        audio: AudioInput,
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str | None = None,
        temperature: float = 0.0,
        timestamps: bool = True,
    ) -> _Job:
        self._tokens.check(language, task)
        prefix, temperature = self._prefix(prompt), non_negative("temperature", temperature)
        samples = read_audio(audio, self._log_mel.rate)
        spectrogram = Spectrogram(self._log_mel, samples)
        language = language or self._detect_language(spectrogram)
        # Only timestamps tell where the next window can start without cutting a word.
        timestamps = timestamps or spectrogram.frames > self._log_mel.frames
        task_tokens = self._tokens.task_tokens(language, task, timestamps)
        duration = len(samples) / self._log_mel.rate
        return _Job(spectrogram, duration, language, prefix, task_tokens, timestamps, temperature)

    def _prefix(self, prompt: str | None) -> list[int]:
        if not (prompt and prompt.strip()):
            return [self._tokens.start]
        check_unicode("the prompt", prompt)
        tokenizer, limit = self._model.tokenizer.backend_tokenizer, self._model.context // 2 - 1
        # Splitting inside each "<|" keeps the prompt from spelling a control token.
        pieces = f" {prompt.strip()}".replace("<|", "<\0|").split("\0")
        ids = [x for piece in pieces for x in tokenizer.encode(piece, add_special_tokens=False).ids]
        if len(ids) > limit:
            raise LumoraError(
                f"the prompt has {len(ids)} tokens, but the limit is {limit}: shorten it"
            )
        return [self._tokens.previous, *ids, self._tokens.start]

    def _detect_language(self, spectrogram: Spectrogram) -> str:
        if not self._tokens.languages:
            return "en"
        with closing(self._start(spectrogram, 0, [self._tokens.start])) as sequence:
            logits = self._logits(sequence)
        return max(self._tokens.languages, key=lambda code: logits[self._tokens.languages[code]])

    def _start(self, spectrogram: Spectrogram, first_frame: int, prefix: list[int]) -> Sequence:
        source = EncoderInput(spectrogram.window(first_frame), self._positions)
        return self._model.engine.add([*prefix], source=source)

    def _logits(self, sequence: Sequence) -> Logits:
        self._model.engine.run_until_ready(sequence)
        return sequence.logits

    def _transcription(self, job: _Job, segments: list[Segment]) -> Transcription:
        text = self._model.tokenizer.decode(x for segment in segments for x in segment.tokens)
        return Transcription(text.strip(), job.language, job.duration, segments)

    def _windows(self, job: _Job) -> Iterator[list[Segment]]:
        first_frame, frame_seconds = 0, self._log_mel.hop / self._log_mel.rate
        sampler = Sampler(job.temperature)
        while first_frame < job.spectrogram.frames:
            answer, avg_logprob, no_speech_prob = self._decode_window(job, first_frame, sampler)
            frames = min(self._log_mel.frames, job.spectrogram.frames - first_frame)
            if job.has_timestamps:
                spans, advance = _split(answer, self._tokens.first_timestamp, frames)
            else:  # The model may still emit timestamps, but no rule has kept them in order.
                spans, advance = [(0, frames, answer)], frames
            if no_speech_prob > _NO_SPEECH_THRESHOLD and avg_logprob < _LOGPROB_THRESHOLD:
                spans, advance = [], frames
            utf8 = self._model.tokenizer.decode(x for x in answer if x < self._tokens.end).encode()
            statistics = avg_logprob, no_speech_prob, len(utf8) / len(zlib.compress(utf8))
            segments = []
            for *bounds, tokens in spans:
                start, end = (
                    min(round((first_frame + x) * frame_seconds, 2), job.duration) for x in bounds
                )
                tokens = [x for x in tokens if x < self._tokens.end]
                if (text := self._model.tokenizer.decode(tokens)).strip():
                    segments.append(Segment(start, end, text, tokens, *statistics, job.temperature))
            yield segments
            first_frame += advance

    def _decode_window(
        self, job: _Job, first_frame: int, sampler: Sampler
    ) -> tuple[list[int], float, float]:
        """Its tokens, their mean log-probability, and the probability that it has no speech."""
        answer, total = list[int](), 0.0
        with closing(self._start(job.spectrogram, first_frame, job.prefix)) as sequence:
            logits = self._logits(sequence)
            no_speech_prob = float(np.exp(logits[self._tokens.no_speech] - log_sum_exp(logits)))
            for token in job.task_tokens:
                sequence.append(token)
            while len(sequence) < self._model.context:
                logits = self._tokens.suppress(self._logits(sequence), answer, job.has_timestamps)
                token = sampler(logits)
                total += float(logits[token]) - log_sum_exp(logits)
                if token == self._tokens.end:
                    break
                answer.append(token)
                sequence.append(token)
        return answer, total / (len(answer) + 1), no_speech_prob


def _split(
    answer: list[int], first_timestamp: int, frames: int
) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Each segment's first frame, last frame and tokens, and how many frames to advance by.

    Two consecutive timestamps separate segments. Text after the last such pair is unfinished, and
    is left to the next window, unless a single timestamp closes it.
    """

    def frame(token: int) -> int:
        return (token - first_timestamp) * _FRAMES_PER_TIMESTAMP

    is_timestamp = [x >= first_timestamp for x in answer]
    cuts = [i for i in range(1, len(answer)) if is_timestamp[i - 1] and is_timestamp[i]]
    if not cuts:
        last = max((frame(x) for x in answer if x >= first_timestamp), default=0)
        return [(0, last or frames, answer)], frames
    is_closed = is_timestamp[-2:] == [False, True]
    if is_closed:
        cuts.append(len(answer))
    pieces = [answer[a:b] for a, b in pairwise([0, *cuts])]
    spans = [(frame(x[0]), frame(x[-1]), x) for x in pieces]
    return spans, frames if is_closed else spans[-1][1] or frames
