"""A tiny random Whisper, saved by Transformers, and recordings to give it."""

import io
import json

import av
import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers

RATE = 16000
POSITIONS = 100  # A window is then 2 seconds, and not 30.
_CONTROL = ["endoftext", "startoftranscript", "en", "de", "translate", "transcribe"]
_CONTROL += ["startofprev", "nospeech", "notimestamps"]
END, START, ENGLISH, GERMAN, TRANSLATE, TRANSCRIBE, PREVIOUS, _, NO_TIMESTAMPS = range(256, 265)


def save_whisper(folder):
    ids = {
        "bos_token_id": END,
        "eos_token_id": END,
        "pad_token_id": END,
        "decoder_start_token_id": START,
    }
    sizes = {"d_model": 32, "max_source_positions": POSITIONS, "max_target_positions": 24}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 64}
    config = transformers.WhisperConfig(
        vocab_size=NO_TIMESTAMPS + POSITIONS + 2, init_std=0.4, **sizes, **ids
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **ids,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMESTAMPS,
        prev_sot_token_id=PREVIOUS,
        max_initial_timestamp_index=10,
        max_length=24,
        # Only letters are left, so that every token is a character.
        suppress_tokens=[*range(32), *range(90, 256), *range(START, NO_TIMESTAMPS + 1)],
        begin_suppress_tokens=[END],
    )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _CONTROL])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder


def chirp(seconds, rate=RATE):
    """A tone that rises and falls, so that no two windows are alike."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (900 * time + 150 * np.sin(2.3 * time)))).astype(np.float32)


CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus", "ipod": "aac"}


def encoded(channels, rate=RATE, form="wav", codec=None):
    """The bytes of a file. `channels` is `[1 or 2, samples]`. FFmpeg calls M4A "ipod"."""
    file, layout = io.BytesIO(), "mono" if len(channels) == 1 else "stereo"
    with av.open(file, "w", format=form) as container:
        stream = container.add_stream(codec or CODECS[form], rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
