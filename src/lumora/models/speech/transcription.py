"""The result of speech recognition, and its SRT and WebVTT subtitles."""

import html
from typing import NamedTuple


class Segment(NamedTuple):
    """A stretch of speech, from `start` to `end` in seconds.

    The statistics describe its whole window. Whisper is likely wrong where `avg_logprob` is
    below -1, and repeats itself where `compression_ratio` is above 2.4.
    """

    start: float
    end: float
    text: str
    tokens: list[int]
    avg_logprob: float
    no_speech_prob: float
    compression_ratio: float
    temperature: float


class Transcription(NamedTuple):
    """`language` is a code such as `"en"`, and `duration` is in seconds."""

    text: str
    language: str
    duration: float
    segments: list[Segment]

    def srt(self) -> str:
        cues = (
            f"{i}\n{_span(x, ',')}\n{_one_line(x.text)}\n\n" for i, x in enumerate(self.segments, 1)
        )
        return "".join(cues)

    def vtt(self) -> str:
        cues = (
            f"{_span(x, '.')}\n{html.escape(_one_line(x.text), quote=False)}\n\n"
            for x in self.segments
        )
        return "WEBVTT\n\n" + "".join(cues)


def _one_line(text: str) -> str:
    """A blank line would end a cue, and an arrow would start the next."""
    return " ".join(text.split()).replace("-->", "->")


def _span(segment: Segment, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        hours, minutes = divmod(whole // 60, 60)
        return f"{hours:02}:{minutes:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
