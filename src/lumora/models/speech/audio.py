"""Reads an audio file as mono samples at one rate. FFmpeg does the decoding, through PyAV."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError

AudioInput: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | NDArray[Any]

SAMPLE_RATE = 16000  # Whisper's.
MAX_HOURS = 12  # A small file can hold days of silence, and an hour's samples take 230 MB.
_FORMATS = "WAV, FLAC, MP3, Ogg, M4A or WebM"
# FFmpeg also reads playlists, which can name other files and URLs. These formats cannot.
_DEMUXERS = "wav,w64,aiff,flac,mp3,ogg,mov,matroska,aac"
# How much shorter than its stated duration an intact file can be. Lossy codecs pad and trim.
_LOSSLESS_SLACK_SECONDS, _LOSSY_SLACK_SECONDS = 0.01, 0.25
_MAX_HEADER = 64  # Some programs count a WAV file's header twice in its size.
_MAX_OGG_PAGE = 1 << 16
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_SAMPLE_BYTES = 4  # Of float32.


def read_audio(audio: AudioInput, rate: int = SAMPLE_RATE) -> NDArray[np.float32]:
    """Samples from -1 to 1, with the channels averaged. An array is taken to have that `rate`."""
    if isinstance(audio, np.ndarray):
        return _checked_samples(audio, "the audio")
    with ExitStack() as stack:
        name, file = "the audio", io.BytesIO(audio) if isinstance(audio, bytes) else audio
        if isinstance(file, str | os.PathLike):
            name = os.fspath(file)
            try:
                file = stack.enter_context(open(os.path.expanduser(name), "rb"))
            except OSError as error:
                raise LumoraError(
                    f"cannot read {name} ({error.strerror}): check the path"
                ) from error
        elif not hasattr(file, "read"):
            raise LumoraError(
                f"audio must be a path, bytes, a file or an array, not {type(audio).__name__}"
            )
        return _checked_samples(_decode(file, name, rate), name)


def _decode(file: BinaryIO, name: str, rate: int) -> NDArray[np.float32]:
    try:
        import av
    except ImportError as error:
        raise LumoraError("reading audio needs PyAV: run `pip install av`") from error
    samples = bytearray()  # It grows in place, where joining a list would need twice the memory.
    try:
        options = {"format_whitelist": _DEMUXERS}
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise LumoraError(f"{name} has no sound: give a recording as {_FORMATS}")
            stream = container.streams.audio[0]
            if stream.codec_context is None:
                raise LumoraError(f"{name} is damaged, or has an unknown codec: give {_FORMATS}")
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            for frame in _resampled(av, container.decode(stream), rate):
                samples += frame.to_ndarray().mean(axis=0, dtype=np.float32).data
                if len(samples) > MAX_HOURS * 3600 * rate * _SAMPLE_BYTES:
                    raise LumoraError(f"{name} is over {MAX_HOURS} hours long: split it")
            kind = container.format.name
            stated = _stated_seconds(file, kind, stream)
            if file.seekable() and _is_truncated(file, kind):
                raise LumoraError(f"{name} is damaged or cut short: copy it again, or convert it")
    except (av.FFmpegError, OSError, ValueError) as error:  # A bad offset fails in `seek`.
        if isinstance(error, LumoraError):
            raise
        cause = getattr(error, "strerror", None) or error
        raise LumoraError(
            f"{name} is empty, damaged or not audio ({cause}): give {_FORMATS}"
        ) from error
    slack = _LOSSLESS_SLACK_SECONDS if kind in ("flac", "wav") else _LOSSY_SLACK_SECONDS
    if (seconds := len(samples) / _SAMPLE_BYTES / rate) < stated - slack:
        raise LumoraError(
            f"{name} is damaged or cut short (it has {seconds:.1f} of its {stated:.1f} seconds): "
            "copy it again, or convert it to keep what is left"
        )
    return np.frombuffer(samples, np.float32)


def _resampled(av: Any, frames: Iterable[Any], rate: int) -> Iterator[Any]:
    """A stream may change its rate or its channels, and each change needs a new resampler."""
    resampler: Any = None
    form = None
    for frame in frames:
        if form != (form := (frame.sample_rate, frame.layout.name, frame.format.name)):
            yield from resampler.resample(None) if resampler else ()
            resampler = av.AudioResampler("fltp", rate=rate)
        frame.pts = None
        yield from resampler.resample(frame)
    yield from resampler.resample(None) if resampler else ()


def _stated_seconds(file: BinaryIO, kind: str, stream: Any) -> float:
    """The length that the file itself states, or 0 where FFmpeg can only estimate one."""
    if not stream.duration or not file.seekable():
        return 0.0
    seconds = float(stream.duration * stream.time_base)
    file.seek(0)
    if kind == "wav":
        # FFmpeg's duration comes from the file's actual size, so the header's is checked here.
        # A file that was written to a pipe has a placeholder there: 0, or 2^31 or so and above.
        header = file.read(8)
        size, found = int.from_bytes(header[4:], "little") + 8, file.seek(0, os.SEEK_END)
        is_cut = header[:4] == b"RIFF" and found + _MAX_HEADER < size < 0x7FFF0000
        return seconds * size / found if is_cut else 0.0
    if kind == "mp3":  # Only a Xing or LAME tag counts the frames. It also sets the start time.
        return seconds if stream.start_time else 0.0
    return 0.0 if kind == "aac" else seconds


def _is_truncated(file: BinaryIO, kind: str) -> bool:
    """Checks the containers for which FFmpeg reports neither an error nor a reliable duration."""
    if kind == "ogg":
        return not _ends_with_whole_page(file)
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if kind == "w64":  # Its size follows a GUID. Written to a pipe, it has -1 or 2^63 - 1 there.
        return size + _MAX_HEADER < int.from_bytes(file.read(24)[16:], "little") < 2**63 - 1
    return kind == "matroska,webm" and size < _matroska_size(file)


def _matroska_size(file: BinaryIO) -> int:
    """The size in bytes that the file states, or 0 if it has none, as a live recording does."""
    file.seek(4)  # Past the ID of the EBML header, which the segment follows.
    file.seek(_read_ebml_size(file), os.SEEK_CUR)
    if file.read(4) != _MATROSKA_SEGMENT_ID:
        return 0
    segment_size = _read_ebml_size(file)
    return file.tell() + segment_size if segment_size else 0


def _read_ebml_size(file: BinaryIO) -> int:
    """The leading zero bits count the bytes that follow. All ones means unknown, and gives 0."""
    first = file.read(1)
    length = 9 - int.from_bytes(first, "big").bit_length()
    all_ones = (1 << 7 * length) - 1
    size = int.from_bytes(first + file.read(length - 1), "big") & all_ones
    return 0 if size == all_ones else size


def _ends_with_whole_page(file: BinaryIO) -> bool:
    """Ogg states no length, and many recorders do not mark their last page."""
    file.seek(max(file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE, 0))
    tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]
    # Byte 26 counts a page's segments, and their sizes follow it.
    return len(page) > 26 and len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])


def _checked_samples(samples: NDArray[Any], name: str) -> NDArray[np.float32]:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        found = f"{samples.dtype}{list(samples.shape)}"
        raise LumoraError(f"samples must be one row of floats from -1 to 1, not {found}")
    if not samples.size:
        raise LumoraError(f"{name} is empty: it has no samples")
    if not np.isfinite([samples.min(), samples.max()]).all():
        raise LumoraError(f"{name} is damaged: it has samples that are not finite")
    return samples.astype(np.float32, copy=False)
