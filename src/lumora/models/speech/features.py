"""Whisper's input: the log-mel spectrogram of a recording, one window of it at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import lumora as lm
from lumora.graph import primitives
from lumora.models.checkpoints.settings import Settings

_DYNAMIC_RANGE = 8.0  # In powers of ten, below the recording's loudest bin.
_HIGHEST_HERTZ = 8000.0
# Slaney's mel scale is linear up to 1,000 Hz, which is mel 15, and logarithmic above.
_KNEE_HERTZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27

Floats = NDArray[np.float32]


class LogMel:
    """`shape` is the encoder's input: `(mel bins, frames)`."""

    def __init__(self, settings: Settings, shape: tuple[int, ...], **options: Any) -> None:
        settings.refuse("dither")
        bins, self.frames = shape
        settings.expect(settings.size("feature_size", 80) == bins, "feature_size", f"{bins}")
        self.rate = settings.only("sampling_rate", 16000)
        self.hop = settings.only("hop_length", 160)
        self._n_fft = size = settings.only("n_fft", 400)
        angles = 2 * np.pi / size * np.outer(np.arange(size), np.arange(size // 2 + 1))
        hann = np.hanning(size + 1)[:-1, None]
        cos, sin = ((hann * f(angles)).astype(np.float32) for f in (np.cos, np.sin))
        filters = _mel_filters(bins, np.linspace(0, self.rate / 2, size // 2 + 1))

        def log_mel(samples: lm.Tensor) -> lm.Tensor:
            frames = lm.Tensor(primitives.window(samples.node, 0, size, self.hop))
            power = lm.square(frames @ cos) + lm.square(frames @ sin)
            return lm.log10(lm.maximum(power @ filters, 1e-10)).T

        self._log_mel = lm.compile(log_mel, **options | {"search": 0})
        self._log_mel.prepare(np.zeros((self.frames - 1) * self.hop + size, np.float32))

    def window(self, samples: Floats, first: int, length: int) -> Floats:
        """The window that starts at frame `first`. `samples` are zero-padded to `length`."""
        start = first * self.hop - self._n_fft // 2
        index = np.abs(np.arange(start, start + (self.frames - 1) * self.hop + self._n_fft))
        index = np.where(index < length, index, 2 * (length - 1) - index)  # Both ends reflect.
        window = np.where(index < len(samples), samples.take(index, mode="clip"), np.float32(0))
        return np.asarray(self._log_mel(window))[:, : length // self.hop - first]


class Spectrogram:
    """One recording's features, computed a window at a time. Only the first window is cached."""

    def __init__(self, log_mel: LogMel, samples: Floats) -> None:
        self._log_mel, self._samples = log_mel, samples
        self._length = max(len(samples), log_mel.frames * log_mel.hop)
        self.frames = max(len(samples) // log_mel.hop, 1)
        self._first = log_mel.window(samples, 0, self._length)
        starts = range(0, self.frames, log_mel.frames)
        self._floor = max(self._unscaled(start).max() for start in starts) - _DYNAMIC_RANGE

    def window(self, first: int) -> Floats:
        # Whisper's own scaling, which brings the values to about -1 to 1.
        scaled = (np.maximum(self._unscaled(first), self._floor) + 4) / 4
        return np.pad(scaled, ((0, 0), (0, self._log_mel.frames - scaled.shape[1])))

    def _unscaled(self, first: int) -> Floats:
        return self._log_mel.window(self._samples, first, self._length) if first else self._first


def _mel_filters(bins: int, hertz: NDArray[Any]) -> Floats:
    """`[frequencies, bins]`: triangles of equal area, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MEL + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_STEP, bins + 2)
    above = _KNEE_HERTZ * np.exp(_LOG_STEP * (mels - _KNEE_MEL))
    edges = np.where(mels < _KNEE_MEL, mels * _KNEE_HERTZ / _KNEE_MEL, above)
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (hertz[:, None] - low) / (peak - low), (high - hertz[:, None]) / (high - peak)
    return (np.maximum(np.minimum(rising, falling), 0) * 2 / (high - low)).astype(np.float32)
