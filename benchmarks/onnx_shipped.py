"""MiniLM as people ship it, against ONNX Runtime: optimised, at 8 bits and at 4 bits.

ONNX Runtime gets the faster of two files: the one that Lumora runs, and the same model with or
without its transformer optimiser. Errors are relative to the float32 model's results.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

import harness
import lumora.onnx
from family_models import MINILM_ONNX, minilm_file
from family_races import session

HEADS, WIDTH = 12, 384
BATCHES = {"1 x 16": (1, 16), "8 x 128": (8, 128)}
BOUNDS = {"batch_size": 64, "sequence_length": 512}
MODELS = {
    "optimised": "float32, optimised",
    "8": "8 bits",
    "4": "4 bits",
    "4-int8": "4 bits, accuracy_level=4",
}
TEXT = """A river that leaves the hills slows down, and drops the sand that it has carried. Each
flood lays a little more on the banks, until the water runs above the fields on either side. The
farmers welcome the new soil but fear the spring, so they build walls, plant willows, and watch the
snow on the mountains. Towns grow where a bridge can stand, and markets follow the bridges."""
# A tie that rounds the other way moves all later codes, so two runtimes' errors differ by chance.
MAX_ERROR_RATIO, FLOAT32_ERROR = 1.15, 1e-5


def optimised(source: str | Path, target: Path) -> Path:
    optimize_model(str(source), "bert", HEADS, WIDTH).save_model_to_file(str(target))
    return target


def files(name: str, folder: Path) -> list[str | Path]:
    """The file that Lumora runs, and then the other one that ONNX Runtime may run."""
    source: str | Path = minilm_file()
    if name == "8":
        source = hf_hub_download(MINILM_ONNX, "onnx/model_quantized.onnx")
    elif name != "optimised":
        level = 4 if name == "4-int8" else None
        quantiser = MatMulNBitsQuantizer(
            onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=level
        )
        quantiser.process()
        source = folder / f"{name}.onnx"
        onnx.save(quantiser.model.model, source)
    fused = optimised(source, folder / f"{name}.optimised.onnx")
    return [fused, source] if name == "optimised" else [source, fused]


def sentences(batch: int, length: int) -> dict[str, Any]:
    """Each row starts at another word of the text."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM_ONNX, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(length)
    words = TEXT.split() * 4
    ids = np.array([tokenizer.encode(" ".join(words[7 * i :])).ids for i in range(batch)])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def race(name: str, args: argparse.Namespace, folder: Path) -> Iterator[harness.Row]:
    harness.progress(MODELS[name])
    paths = files(name, folder)
    ours = lumora.onnx.load(paths[0], dims=BOUNDS, search=args.search, threads=args.threads)
    peers = {f"ONNX Runtime {i}": session(x, args.threads) for i, x in enumerate(paths)}
    for label, shape in BATCHES.items():
        feed = sentences(*shape)
        (exact,) = session(minilm_file(), 1).run(None, feed)
        sides = {side: partial(peer.run, None, feed) for side, peer in peers.items()}
        theirs = harness.require_agreement(name, sides["ONNX Runtime 0"]()[0], exact, np.inf)
        allowed = max(MAX_ERROR_RATIO * theirs, FLOAT32_ERROR)
        error = harness.require_agreement(f"{MODELS[name]}, {label}", ours(feed)[0], exact, allowed)
        turns = {side: harness.repeated(call) for side, call in sides.items()}
        turns["Lumora"] = harness.repeated(partial(ours, feed))
        seconds = harness.in_turns(turns, args.rounds)
        own, peer = seconds.pop("Lumora"), min(seconds.values())
        yield {
            "model": MODELS[name],
            "tokens": label,
            "ONNX Runtime, ms": 1000 * peer,
            "Lumora, ms": 1000 * own,
            "speed": peer / own,
            "ONNX Runtime's error": theirs,
            "Lumora's error": error,
        }


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(MODELS), default=list(MODELS))
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    logging.disable(logging.INFO)  # The quantiser logs each node.
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in args.only for row in race(name, args, Path(folder))]
    harness.publish({"MiniLM: Lumora's speed over ONNX Runtime's": rows}, args)


if __name__ == "__main__":
    main()
