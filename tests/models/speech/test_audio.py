import io
import wave

import numpy as np
import pytest
from support.tiny_speech import CODECS, RATE, chirp, encoded

from lumora.errors import LumoraError
from lumora.models import read_audio


@pytest.mark.parametrize(
    ("form", "rate", "channels", "error"),
    [
        ("wav", 16000, 1, 1e-4),
        ("wav", 8000, 2, 5e-3),
        ("flac", 44100, 2, 5e-3),
        ("mp3", 22050, 1, 0.1),
        ("ogg", 48000, 2, 0.1),
        ("ipod", 44100, 2, 0.1),
    ],
)
def test_each_format_gives_the_same_samples(tmp_path, form, rate, channels, error):
    gains = np.array([[1.0]] if channels == 1 else [[1.5], [0.5]], np.float32)
    path = tmp_path / "a recording.wav"  # The suffix does not matter.
    path.write_bytes(encoded(gains * chirp(2, rate), rate, form))
    found, expected = read_audio(path), chirp(2)
    assert abs(len(found) - len(expected)) < RATE // 20
    inner = slice(RATE // 10, -RATE // 10 + len(expected))
    assert np.linalg.norm(found[inner] - expected[inner]) < error * np.linalg.norm(expected)
    for same in (path.read_bytes(), io.BytesIO(path.read_bytes()), str(path)):
        np.testing.assert_array_equal(read_audio(same), found)


@pytest.mark.parametrize("form", CODECS)
def test_a_file_that_is_cut_short_is_refused(form):
    whole = encoded(chirp(6, 48000)[None], 48000, form)
    with pytest.raises(LumoraError, match="damaged"):
        read_audio(whole[: len(whole) * 3 // 5])


@pytest.mark.parametrize(
    ("form", "codec"), [("webm", "libopus"), ("matroska", "flac"), ("w64", "pcm_s16le")]
)
def test_a_file_that_is_smaller_than_its_header_says_is_refused(form, codec):
    whole = encoded(chirp(6, 48000)[None], 48000, form, codec)
    assert len(read_audio(whole)) == 6 * RATE
    with pytest.raises(LumoraError, match="cut short"):
        read_audio(whole[: len(whole) * 3 // 5])


def test_a_live_recording_has_no_size():
    """RFC 8794, section 6.2: a size of all ones is unknown. Browsers record WebM like this."""
    webm = encoded(chirp(1, 48000)[None], 48000, "webm", "libopus")
    size = webm.index(b"\x18\x53\x80\x67") + 4
    assert len(read_audio(webm[:size] + b"\x01" + b"\xff" * 7 + webm[size + 8 :])) == RATE
    w64 = encoded(chirp(1)[None], RATE, "w64", "pcm_s16le")
    assert len(read_audio(w64[:16] + b"\xff" * 8 + w64[24:])) == RATE


def test_an_unknown_codec_is_refused():
    whole = encoded(chirp(1)[None])
    with pytest.raises(LumoraError, match="unknown codec"):
        read_audio(whole[:20] + b"\x01\x7f" + whole[22:])  # A WAV file's format tag.


@pytest.mark.parametrize("form", ["flac", "ogg"])
def test_a_format_with_checksums_is_refused_if_bytes_have_changed(form):
    whole = bytearray(encoded(chirp(6, 48000)[None], 48000, form))
    whole[len(whole) // 2 : len(whole) // 2 + 40] = bytes(range(40))
    with pytest.raises(LumoraError, match="damaged"):
        read_audio(bytes(whole))


@pytest.mark.parametrize("size", [b"\xff\xff\xff\xff", b"\x24\xf0\xff\x7f"])
def test_a_wav_that_was_written_to_a_pipe_has_no_length(size):
    whole = encoded(chirp(1)[None])
    data = whole.index(b"data") + 4
    assert len(read_audio(whole[:4] + size + whole[8:data] + size + whole[data + 4 :])) == RATE


def test_what_is_not_sound_is_refused(tmp_path):
    silent = io.BytesIO()
    with wave.open(silent, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
    for audio, phrase in [
        (b"", "empty"),
        (silent.getvalue(), "empty"),
        (b"just some text\n" * 99, "not audio"),
        (tmp_path / "absent.wav", "cannot read"),
        (tmp_path, "cannot read"),
        (np.zeros((2, 9), np.float32), "one row of floats"),
        (np.zeros(9, np.int16), "one row of floats"),
        (np.array([0, np.nan]), "not finite"),
        (7, "not int"),
    ]:
        with pytest.raises(LumoraError, match=phrase):
            read_audio(audio)


def test_a_playlist_is_not_followed_to_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(encoded(chirp(1)[None]))
    with pytest.raises(LumoraError, match="not audio"):
        read_audio(b"ffconcat version 1.0\nfile private.wav\n")


def test_a_recording_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("lumora.models.speech.audio.MAX_HOURS", 1 / 3600)
    with pytest.raises(LumoraError, match="hours long"):
        read_audio(encoded(chirp(2)[None]))
