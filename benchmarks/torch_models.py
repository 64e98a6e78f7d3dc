"""Published Transformers models under `torch.compile`: Lumora beside Inductor, and eager."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import harness

Inputs = dict[str, Any]
DECODED = 32


def vit() -> tuple[torch.nn.Module, Inputs]:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def whisper() -> tuple[torch.nn.Module, Inputs]:
    """Thirty seconds of sound through the encoder, and some tokens through the decoder."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    sound, tokens = torch.randn(1, 80, 3000), torch.randint(50_000, (1, DECODED))
    return model, {"input_features": sound, "decoder_input_ids": tokens, "use_cache": False}


MODELS = {"vit-base": vit, "whisper-tiny": whisper}


def caller(model: Any, inputs: Inputs, **backend: Any) -> Callable[[], torch.Tensor]:
    function = torch.compile(model, fullgraph=True, **backend) if backend else model
    return lambda: function(**inputs).logits


def first_call(name: str, backend: str) -> float:
    model, inputs = MODELS[name]()
    options = {"search": 0, "threads": torch.get_num_threads()} if backend == "lumora" else None
    call, start = caller(model, inputs, backend=backend, options=options), time.perf_counter()
    call()
    return time.perf_counter() - start


def cold_seconds(name: str, backend: str, threads: int) -> float:
    """In a new process, with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("LUMORA_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        command = [sys.executable, __file__, "--only", name, "--first-call", backend]
        command += ["--threads", str(threads)]
        done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def race(name: str, args: argparse.Namespace) -> harness.Row:
    model, inputs = MODELS[name]()
    options = {"search": args.search, "threads": args.threads}
    sides = {
        "Lumora": caller(model, inputs, backend="lumora", options=options),
        "Inductor": caller(model, inputs, backend="inductor"),
        "eager": caller(model, inputs),
    }
    # Freezing lets Inductor pack the weights, at the price of not seeing them change.
    frozen = caller(model, inputs, backend="inductor", options={"freezing": True})
    with torch._inductor.config.patch(freezing=True):
        frozen()
    sides["Inductor, frozen"] = frozen
    error = harness.require_agreement(name, sides["Lumora"](), sides["eager"](), 1e-4)
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in sides.items()}, args.rounds)
    ratios = {"ratio": seconds["Inductor"], "to frozen": seconds["Inductor, frozen"]}
    return {
        "model": name,
        **{side: 1000 * x for side, x in seconds.items()},
        **{label: x / seconds["Lumora"] for label, x in ratios.items()},
        "distance": error,
    }


def compile_times(name: str, args: argparse.Namespace) -> harness.Row:
    ours, theirs = (cold_seconds(name, side, args.threads) for side in ("lumora", "inductor"))
    return {"model": name, "Lumora": ours, "Inductor": theirs, "ratio": theirs / ours}


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(MODELS), default=list(MODELS))
    parser.add_argument("--no-compile-times", action="store_true")
    parser.add_argument("--first-call", metavar="BACKEND", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    if args.first_call:
        print(first_call(args.only[0], args.first_call))
        return
    tables = {"One forward pass in float32, ms": [race(name, args) for name in args.only]}
    if not args.no_compile_times:
        title = "The first call with empty caches and search=0, s"
        tables[title] = [compile_times(name, args) for name in args.only]
    harness.publish(tables, args)


if __name__ == "__main__":
    main()
