"""How far quantised models' predictions lie from the float32 model's: Lumora's and its peers'."""

import hashlib
import json
import sys
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import harness
import lumora as lm
from checkpoint import DEFAULT, Checkpoint
from lumora import models
from lumora.storage import code_version
from peer_formats import PEERS, WIDTHS, Format, formats, version
from prose import prose

WINDOW, TOKENS = 500, 2000
SIDES = ("lumora", *PEERS)


class Quality(NamedTuple):
    nats: float
    bytes_per_weight: float


class Judge:
    """Measures mean KL divergence, in nats a token, and keeps each figure until its side changes.

    Every window of the text starts from no context.
    """

    def __init__(self, checkpoint: Checkpoint, text: str, tokens: int, threads: int) -> None:
        self._checkpoint, self._threads = checkpoint, threads
        ids = models.Tokenizer(checkpoint.folder).encode(text)[:tokens]
        if len(ids) < tokens:
            sys.exit(f"the text has only {len(ids):,} tokens: give a longer one, or lower --tokens")
        self._windows = [ids[start : start + WINDOW] for start in range(0, tokens, WINDOW)]

    def lumora(self, width: str, **options: object) -> Quality:
        """`options` are those of `models.load`."""
        options = {key: value for key, value in options.items() if value is not None}

        def measure() -> Quality:
            model = models.load(
                self._checkpoint.name,
                quantize=None if width == "16" else width,
                threads=self._threads,
                context=WINDOW,
                search=0,  # A search changes no more than the order of sums.
                **options,
            )
            return Quality(self._divergence(model.logits), model.bytes_per_weight)

        return self._kept((width, options, code_version("")), measure)

    def prefill_on_tensor_cores(self) -> Quality:
        """The roundings of a GPU's prefill with bfloat16 weights, but computed on the CPU."""
        claimed = lm.capabilities()._replace(tensor_core_types=frozenset({lm.bfloat16}))

        def measure() -> Quality:
            with patch("lumora.capabilities", return_value=claimed):
                name, threads = self._checkpoint.name, self._threads
                model = models.load_language_model(name, threads=threads, context=WINDOW, search=0)
            return Quality(self._divergence(model.logits), model.bytes_per_weight)

        return self._kept(("tensor cores", code_version("")), measure)

    def peer(self, format: Format) -> Quality:
        def measure() -> Quality:
            load, *_ = format.loaders(self._checkpoint, WINDOW, self._threads, True).values()
            with closing(load()) as engine:
                size = engine.weight_bytes / self._checkpoint.weight_count()
                return Quality(self._divergence(engine.logits), size)

        return self._kept((format, version(format)), measure)

    def _kept(self, side: object, measure: Callable[[], Quality]) -> Quality:
        name = f"divergence-{self._digest(side, harness.processor())}.json"
        path = self._checkpoint.converted(name, lambda to: to.write_text(json.dumps(measure())))
        return Quality(*json.loads(path.read_bytes()))

    def _digest(self, *more: object) -> str:
        return hashlib.sha256(repr((self._windows, more)).encode()).hexdigest()[:12]

    def _divergence(self, logits: Callable[[list[int]], np.ndarray]) -> float:
        rows = (row for window in self._windows for row in logits(window))
        nats = []
        for reference, row in zip(self._reference, rows, strict=True):
            expected = _log_softmax(reference)
            nats.append((np.exp(expected) * (expected - _log_softmax(row))).sum())
        return float(np.mean(nats))

    @cached_property
    def _reference(self) -> np.ndarray:
        """The logits of Transformers in float32."""

        def write(path: Path) -> None:
            import torch
            import transformers

            torch.set_num_threads(self._threads)
            model = transformers.AutoModelForCausalLM.from_pretrained(
                self._checkpoint.folder, dtype=torch.float32
            )
            with torch.no_grad(), path.open("wb") as file:
                windows = [model(torch.tensor([ids])).logits[0] for ids in self._windows]
                np.save(file, torch.cat(windows).numpy())

        return np.load(self._checkpoint.converted(f"logits-{self._digest()}.npy", write), "r")


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: see prose.py)")
    parser.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    parser.add_argument("--widths", type=harness.some_of(WIDTHS), default=["q8", "q4"])
    parser.add_argument("--sides", type=harness.some_of(SIDES), default=SIDES, help=",".join(SIDES))
    parser.add_argument("--tokens", type=harness.positive, default=TOKENS, help=f"({TOKENS})")
    parser.add_argument("--kv-cache", help="as in models.load")
    parser.add_argument("--tensor-cores", action="store_true", help="at 16 bits, round as a GPU")
    args = parser.parse_args()

    text = args.file.read_text("utf-8-sig") if args.file else prose()
    judge = Judge(Checkpoint(args.model), text, args.tokens, args.threads)
    rows: list[harness.Row] = []
    for width in args.widths:
        found = {(x.peer, str(x)): judge.peer(x) for x in formats(width, args.sides)}
        if "lumora" in args.sides:
            found = {("Lumora", width): judge.lumora(width, kv_cache=args.kv_cache)} | found
        if args.tensor_cores and width == "16":
            found["Lumora", "bfloat16 activations in prefill"] = judge.prefill_on_tensor_cores()
        rows += [
            {"Width": width, "Side": side, "Format": name, "Bytes a weight": size, "KL, nats": nats}
            for (side, name), (nats, size) in found.items()
        ]
    source = args.file.name if args.file else "the Python Language Reference"
    title = (
        f"{args.model}: mean KL divergence from float32, over {args.tokens:,} tokens of {source}"
    )
    harness.publish({title: rows}, args)


if __name__ == "__main__":
    main()
