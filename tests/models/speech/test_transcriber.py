import subprocess

import numpy as np
import pytest
import torch
import transformers
from support.tiny_speech import END, PREVIOUS, RATE, START, chirp, encoded, save_whisper

import lumora as lm
from lumora import models
from lumora.errors import LumoraError


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def model(whisper):
    return models.load(whisper)


def transformers_segments(name, samples, **options):
    """The start, the end and the text's tokens of each segment."""
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    is_long = len(samples) > extractor.n_samples
    padding = {"truncation": False, "padding": "longest"} if is_long else {}
    inputs = extractor(
        samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **padding
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    (segments,) = model.generate(
        **inputs, return_segments=True, **{"task": "transcribe"} | options
    )["segments"]
    end = model.generation_config.eos_token_id
    found = (
        (x["start"].item(), x["end"].item(), [t for t in x["tokens"].tolist() if t < end])
        for x in segments
    )
    return [x for x in found if x[2]]


def transformers_tokens(name, samples, **options):
    """All of the text tokens of one window, which is decoded without timestamps."""
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(name)
    inputs = extractor(samples, sampling_rate=RATE, return_tensors="pt")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    options = {"task": "transcribe", "force_unique_generate_call": True} | options
    ids = model.generate(**inputs, **options)[0].tolist()
    return [token for token in ids[ids.index(START) :] if token < END]


@pytest.mark.parametrize("options", [{}, {"language": "de", "task": "translate"}], ids=str)
def test_a_short_recording_gives_the_greedy_tokens_of_transformers(whisper, model, options):
    expected = transformers_tokens(whisper, chirp(1.3), **options)
    found = model.transcribe(chirp(1.3), timestamps=False, **options)
    assert [(x.start, x.end, x.tokens) for x in found.segments] == [(0, 1.3, expected)]
    assert found.duration == 1.3


def test_a_long_recording_gives_the_segments_of_transformers(whisper, model):
    expected = transformers_segments(whisper, chirp(7.3), return_timestamps=True)
    found = model.transcribe(encoded(chirp(7.3)[None], codec="pcm_f32le")).segments
    assert len(expected) > 3
    assert [x.tokens for x in found] == [tokens for _, _, tokens in expected]
    times = np.minimum([x[:2] for x in expected], 7.3)
    np.testing.assert_allclose([(x.start, x.end) for x in found], times, atol=0.011)


def test_a_prompt_precedes_the_start_and_stays_text(whisper, model):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(whisper / "tokenizer.json"))
    prompt_ids = torch.tensor([PREVIOUS, *tokenizer.encode(" Ab")])
    expected = transformers_tokens(whisper, chirp(1), prompt_ids=prompt_ids, language="en")
    found = model.transcribe(chirp(1), prompt="Ab", language="en", timestamps=False)
    assert found.segments[0].tokens == expected
    *spelled, last = model._prefix("<|de|>")[1:]
    assert last == START and max(spelled) < END


def test_bad_options_are_refused(model):
    for options, phrase in [
        ({"language": "xx"}, "codes: de, en"),
        ({"task": "sing"}, "task must be"),
        ({"prompt": "long " * 9}, "the limit is 11"),
        ({"temperature": -1}, "temperature"),
    ]:
        with pytest.raises(LumoraError, match=phrase):
            model.segments(chirp(1), **options)
    with pytest.raises(LumoraError, match="speech recogniser, which cannot generate"):
        model.generate([1])


def test_an_exported_file_transcribes_alike(model, tmp_path):
    lm.export(model, tmp_path / "whisper.lumora")
    assert models.load(tmp_path / "whisper.lumora").transcribe(chirp(3)) == model.transcribe(
        chirp(3)
    )


def test_subtitles():
    segments = [
        models.Segment(*x, [], 0, 0, 1, 0)
        for x in [(0, 1.5, " a <b>\n\nc"), (3599.9996, 3725.25, " -->")]
    ]
    result = models.Transcription("", "en", 3726, segments)
    assert (
        result.srt()
        == "1\n00:00:00,000 --> 00:00:01,500\na <b> c\n\n2\n01:00:00,000 --> 01:02:05,250\n->\n\n"
    )
    assert result.vtt().startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; c\n\n01:00"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("voice", "repeats"), [("en", 1), ("en", 9), ("de", 1)])
def test_whisper_base_hears_what_transformers_does(voice, repeats):
    name, text = "openai/whisper-base", "The quick brown fox jumps over the lazy dog, {} times. "
    text = text if voice == "en" else "Guten Morgen, heute ist das Wetter in Berlin sehr schön. "
    spoken = "".join(text.format(i + 2) for i in range(repeats))
    wav = subprocess.run(
        ["espeak-ng", "-v", voice, "-s", "140", "--stdout", spoken], capture_output=True, check=True
    )
    found = models.load(name).transcribe(wav.stdout)
    expected = transformers_segments(name, models.read_audio(wav.stdout), return_timestamps=True)
    assert [x.tokens for x in found.segments] == [tokens for _, _, tokens in expected]
    assert found.language == voice
