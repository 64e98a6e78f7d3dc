"""Models that are imported from Transformers: beside the library's own, eager and faster-whisper.

Whisper's recordings are made by espeak-ng. Each side must give Transformers' greedy text, except at
8 bits, where the table counts the words that differ.
"""

import difflib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import harness
from harness import Row
from lumora import models

DECODER, T5, WHISPER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google/flan-t5-small",
    "openai/whisper-base",
)
PROMPT_TOKENS, ANSWER_TOKENS = 256, 64
SENTENCES = [
    "The weather in the north will stay cold and wet until the end of the week.",
    "A new bridge over the river was opened on Monday after four years of work.",
    "Most people in the town said that they would rather take the train than drive.",
    "The library will close early on Friday so that the roof can be repaired.",
    "Prices of bread and milk went up again, but fruit is cheaper than last year.",
    "Scientists have found a small planet that goes around its star in two days.",
    "The school has asked parents to keep their children at home if they feel ill.",
    "Our team lost the first game, won the second, and will play the third tomorrow.",
    "Please remember to turn off the lights when you leave the building at night.",
    "That is all the news for today, and we will be back at the same time next week.",
]


def decoder_rows(args: Any, options: dict[str, Any]) -> list[Row]:
    ids, rows = np.random.default_rng(0).integers(100, 40000, PROMPT_TOKENS).tolist(), list[Row]()

    def prefill(model: models.Model) -> None:
        model.reset()
        model.next_logits(ids)

    def decode(model: models.Model) -> float:
        tokens = model.generate(ids, max_tokens=ANSWER_TOKENS + 1, ignore_eos=True, speculate=False)
        next(tokens)
        start = time.perf_counter()
        return (list(tokens) and time.perf_counter() - start) / ANSWER_TOKENS

    for quantize in (None, "q8"):
        load = partial(models.load_language_model, DECODER, quantize=quantize, **options)
        sides = {"library": load(), "imported": load(from_transformers=True)}
        logits = [x.next_logits(ids) for x in sides.values()]
        harness.require_agreement("the logits", *logits, tolerance=1e-2 if quantize else 1e-4)
        turns = {
            f"{name} prefill": harness.repeated(partial(prefill, x)) for name, x in sides.items()
        }
        turns |= {f"{name} decode": partial(decode, x) for name, x in sides.items()}
        seconds = harness.in_turns(
            turns | {"start": partial(warm_start, quantize, args.threads)}, args.rounds
        )
        row: Row = {"weights": quantize or "16 bits"}
        for phase, tokens in (("prefill", PROMPT_TOKENS), ("decode", 1)):
            row[f"{phase}, tokens/s"] = tokens / seconds[f"imported {phase}"]
            row[f"{phase}, x the library"] = (
                seconds[f"library {phase}"] / seconds[f"imported {phase}"]
            )
        rows.append(row | {"warm start, s": seconds["start"]})
    return rows


def warm_start(quantize: str | None, threads: int) -> float:
    """From a new process to its first token."""
    command = [sys.executable, "-m", "lumora", "generate", DECODER, "Hello", "--from-transformers"]
    command += [
        "--max-tokens=1",
        f"--threads={threads}",
        *([f"--quantize={quantize}"] if quantize else []),
    ]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def t5_rows(args: Any, options: dict[str, Any]) -> list[Row]:
    import torch
    from transformers import AutoModelForSeq2SeqLM

    model, eager = (
        models.load_language_model(T5, **options),
        AutoModelForSeq2SeqLM.from_pretrained(T5),
    )

    def ours(ids: list[int]) -> list[int]:
        model.reset()
        return list(model.generate(ids, max_tokens=ANSWER_TOKENS, speculate=False))

    def theirs(ids: list[int]) -> list[int]:
        with torch.inference_mode():
            tokens = eager.generate(torch.tensor([ids]), max_new_tokens=ANSWER_TOKENS)[
                0, 1:
            ].tolist()
        return [x for x in tokens if x not in model.eos_ids]

    rows: list[Row] = []
    for text in (f"Translate to German: {SENTENCES[0]}", f"Summarize: {' '.join(SENTENCES)}"):
        ids = model.tokenizer.encode(text)
        if (answer := ours(ids)) != theirs(ids):
            sys.exit(f"{T5}: the sides gave different tokens for {text!r}")
        seconds = race({"Lumora": partial(ours, ids), "eager": partial(theirs, ids)}, args.rounds)
        row: Row = {"tokens in": len(ids), "tokens out": len(answer), "ms": 1e3 * seconds["Lumora"]}
        rows.append(row | {"x eager": seconds["eager"] / seconds["Lumora"]})
    return rows


def whisper_rows(args: Any, options: dict[str, Any]) -> list[Row]:
    sides = {"eager": eager_whisper(), "faster-whisper": faster_whisper(args.threads)}
    for quantize in (None, "q8"):
        model = models.load_transcriber(WHISPER, quantize=quantize, **options)
        sides[quantize or "float32"] = lambda x, model=model: (
            model.reset() or model.transcribe(x, language="en").text
        )
    rows: list[Row] = []
    for count in (1, 4, len(SENTENCES)):
        command = ["espeak-ng", "-s", "140", "--stdout", " ".join(SENTENCES[:count])]
        samples = models.read_audio(subprocess.run(command, check=True, capture_output=True).stdout)
        words = {name: side(samples).split() for name, side in sides.items()}
        if words["float32"] != words["eager"]:
            sys.exit(f"{WHISPER}: the sides gave {words['float32']} and {words['eager']}")
        seconds = race({name: partial(side, samples) for name, side in sides.items()}, args.rounds)
        row: Row = {"speech, s": len(samples) / 16000, "words": len(words["eager"])}
        row |= {"float32, s": seconds["float32"], "x eager": seconds["eager"] / seconds["float32"]}
        row |= {
            "q8, s": seconds["q8"],
            "x faster-whisper int8": seconds["faster-whisper"] / seconds["q8"],
        }
        changed = (words_changed(words["eager"], words[x]) for x in ("q8", "faster-whisper"))
        rows.append(row | {"words changed: q8, int8": "{}, {}".format(*changed)})
    return rows


def eager_whisper() -> Callable[[Any], str]:
    import torch
    from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

    model, processor = (
        AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER),
        AutoProcessor.from_pretrained(WHISPER),
    )

    def transcribe(samples: Any) -> str:
        padding = {"truncation": False, "padding": "longest"} if len(samples) > 30 * 16000 else {}
        inputs = processor(
            samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True, **padding
        )
        with torch.inference_mode():
            tokens = model.generate(**inputs, language="en", return_timestamps=True)
        return processor.batch_decode(tokens, skip_special_tokens=True)[0]

    return transcribe


def faster_whisper(threads: int) -> Callable[[Any], str]:
    """Greedy, with no second try and no earlier text as a prompt: its quickest way."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        converter = TransformersConverter(
            WHISPER, copy_files=["tokenizer.json", "preprocessor_config.json"]
        )
        converter.convert(folder, quantization="int8", force=True)
        model = WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=threads)
    settings = {
        "language": "en",
        "beam_size": 1,
        "temperature": 0,
        "condition_on_previous_text": False,
    }
    return lambda samples: "".join(x.text for x in model.transcribe(samples, **settings)[0])


def words_changed(expected: list[str], found: list[str]) -> int:
    edits = difflib.SequenceMatcher(None, expected, found, autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal")


def race(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    return harness.in_turns({name: harness.repeated(call) for name, call in calls.items()}, rounds)


def main() -> None:
    tables = {
        "decoder": (DECODER, decoder_rows),
        "t5": (T5, t5_rows),
        "whisper": (WHISPER, whisper_rows),
    }
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(tables), default=list(tables))
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)  # Before PyTorch is imported.
    options = {"threads": args.threads, "search": args.search or 0}
    chosen = (tables[name] for name in args.only)
    harness.publish({title: rows(args, options) for title, rows in chosen}, args)


if __name__ == "__main__":
    main()
