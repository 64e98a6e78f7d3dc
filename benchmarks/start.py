"""How soon `lumora generate` shows text from an empty and a warm cache, and in how much memory."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

import harness
from checkpoint import DEFAULT, Checkpoint

QUESTION = "Why is the sky blue?"
# Lengths on either side of the question's, up to several chunks of prefill.
OTHER_PROMPTS = ["Hi", " ".join([QUESTION] * 7), " ".join([QUESTION] * 60)]
COLD_SECONDS, WARM_SECONDS = 120, 3
# With the 16-bit scale that 32 weights share.
QUANTIZED_BITS = {"q8": 8.5, "q4": 4.5}


class Run(NamedTuple):
    output: bytes
    first_output_seconds: float
    peak_bytes: int


def generate(args: argparse.Namespace, cache: Path, prompt: str, *flags: str) -> Run:
    command = [Path(sysconfig.get_path("scripts"), "lumora"), "generate", args.model, prompt]
    for name in ("max_tokens", "threads", "search", "quantize"):
        if (value := getattr(args, name)) is not None:
            command.append(f"--{name.replace('_', '-')}={value}")
    environment = os.environ | {"LUMORA_CACHE": str(cache)}
    start = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [*command, "--temperature=0", *flags],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process,
    ):
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        output = first + process.stdout.read()
        # Unlike getrusage, wait4 keeps this child's peak apart from the earlier ones'.
        _, status, usage = os.wait4(process.pid, 0)
        if status or not output.strip():
            log.seek(0)
            sys.exit(f"lumora generate failed, or gave no text:\n{log.read()}")
    return Run(output, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def files_in(cache: Path) -> set[Path]:
    return {path for path in cache.rglob("*") if path.is_file()}


def weight_bytes(checkpoint: Checkpoint, quantize: str | None) -> float:
    if quantize is None:
        return sum(path.stat().st_size for path in checkpoint.weight_files())
    count = 0
    for path in checkpoint.weight_files():
        with safe_open(path, "numpy") as file:
            count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys())
    return count * QUANTIZED_BITS[quantize] / 8


def memory_limit(checkpoint: Checkpoint, quantize: str | None, tokens: int) -> float:
    """1.25 x the weights, plus the float32 keys and values in use, plus 200 MB."""
    cached = tokens * checkpoint.layers * 2 * checkpoint.kv_heads * checkpoint.head_size * 4
    return 1.25 * weight_bytes(checkpoint, quantize) + cached + 200e6


def row(measure: str, value: float, limit: float) -> harness.Row:
    within = "yes" if value <= limit else "no"
    return {"Measure": measure, "Measured": value, "Limit": limit, "Within": within}


def measure(args: argparse.Namespace, cache: Path) -> list[harness.Row]:
    checkpoint = Checkpoint(args.model)
    harness.progress("start: empty cache")
    cold = generate(args, cache, QUESTION)
    if not (compiled := files_in(cache)):
        sys.exit("the first run left nothing in LUMORA_CACHE, so no run can be called warm")

    harness.progress("start: warm cache")
    warm = [generate(args, cache, QUESTION) for _ in range(args.rounds)]
    if any(run.output != cold.output for run in warm):
        sys.exit("a warm run gave another text than the first run")
    warm_seconds = statistics.median(run.first_output_seconds for run in warm)
    rows = [
        row("First text, empty cache (one run), s", cold.first_output_seconds, COLD_SECONDS),
        row("First text, warm cache, s", warm_seconds, WARM_SECONDS),
    ]

    for prompt in OTHER_PROMPTS:
        run = generate(args, cache, prompt, "--json")
        answer = json.loads(run.output)
        tokens = answer["prompt_tokens"] + len(answer["tokens"])
        limit = memory_limit(checkpoint, args.quantize, tokens)
        rows.append(
            row(f"Peak memory, warm, {tokens} tokens, MB", run.peak_bytes / 1e6, limit / 1e6)
        )
    added = files_in(cache) - compiled
    return [*rows, row("Cache files that new prompt lengths added", len(added), 0)]


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    parser.add_argument("--quantize", choices=QUANTIZED_BITS)
    parser.add_argument("--max-tokens", type=harness.positive, default=64, help="(default: 64)")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="lumora-start-") as cache:
        rows = measure(args, Path(cache))
    harness.publish({f"Starting `lumora generate {args.model}`": rows}, args)
    if any(result["Within"] == "no" for result in rows):
        sys.exit("a limit was exceeded")


if __name__ == "__main__":
    main()
