"""An embedder and a reranker beside ONNX Runtime, from texts to vectors and scores.

Both sides tokenise. The peer is the fastest of the exported graph and of that graph with ONNX
Runtime's own fusions for transformers, each in batches of 8 texts of similar length or one by one.
"""

import argparse
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

import harness
from families import timed
from family_models import settings
from family_races import KEPT, Race, session
from lumora import models
from prose import prose

EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When is an object garbage collected in Python?"
SENTENCE = "An object may be collected once it becomes unreachable."
PARAGRAPHS = prose().split("\n\n")[:32]
PEER_BATCHES = 8, 1  # Larger batches lose more to padding than they gain.


def divided_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, **_: Any) -> Any:
    """As Transformers 4 wrote it. ONNX Runtime fuses this form, and not the present one."""
    scores = q @ k.transpose(-1, -2) / module.attention_head_size**0.5 + mask
    return (scores.softmax(-1) @ v).transpose(1, 2), None


def exported(name: str) -> dict[str, Path]:
    """The model's ONNX files, made once: as PyTorch exports it, and with the fusions."""
    plain, fused = (KEPT / f"{Path(name).name}{suffix}.onnx" for suffix in ("", "-fused"))
    if not fused.exists():
        import torch
        import transformers
        from onnxruntime.transformers.optimizer import optimize_model

        harness.progress(f"exporting {name}")
        is_reranker = name == RERANKER
        auto = transformers.AutoModelForSequenceClassification
        transformers.AttentionInterface.register("divided", divided_attention)
        model = (auto if is_reranker else transformers.AutoModel).from_pretrained(
            name, attn_implementation="divided" if is_reranker else "eager"
        )
        inputs = ["input_ids", "attention_mask", *["token_type_ids"] * is_reranker]

        class Wrapper(torch.nn.Module):
            """It masks as Transformers 4 did, since that is the pattern that the fusions find."""

            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *values: Any) -> Any:
                given = dict(zip(inputs, values, strict=True))
                mask = given["attention_mask"].unsqueeze(1).unsqueeze(2).float()
                return self.model(**given | {"attention_mask": (1.0 - mask) * -10000.0})[0]

        KEPT.mkdir(parents=True, exist_ok=True)
        example = tuple(torch.ones((2, 9), dtype=torch.int64) for _ in inputs)
        axes = {x: {0: "batch", 1: "length"} for x in inputs}
        options: Any = {"input_names": inputs, "dynamic_axes": axes, "opset_version": 17}
        torch.onnx.export(Wrapper().eval(), example, plain, dynamo=False, **options)
        sizes = model.config.num_attention_heads, model.config.hidden_size
        new = fused.with_suffix(f".{os.getpid()}")
        optimize_model(str(plain), "bert", *sizes, opt_level=0).save_model_to_file(str(new))
        new.replace(fused)
    return {"plain": plain, "fused": fused}


def peer_results(runtime: Any, tokenizer: Any, inputs: list[Any], batch: int) -> Any:
    """A reranker's logit, or the normalised mean of an embedder's tokens, for each input."""
    encodings, results = tokenizer.encode_batch_fast(inputs), {}
    order = sorted(range(len(inputs)), key=lambda i: len(encodings[i]))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    for rows in (order[start : start + batch] for start in range(0, len(order), batch)):
        shape = len(rows), len(encodings[rows[-1]])
        feed = {x.name: np.zeros(shape, np.int64) for x in runtime.get_inputs()}
        for name, array in feed.items():
            for target, row in zip(array, rows, strict=True):
                target[: len(encodings[row])] = getattr(encodings[row], fields[name])
        (output,) = runtime.run(None, feed)
        if output.ndim == 3:
            total = np.einsum("bld,bl->bd", output, feed["attention_mask"].astype(np.float32))
            output = total / np.sqrt(np.square(total).sum(axis=1, keepdims=True))
        results.update(zip(rows, output, strict=True))
    return np.array([results[row] for row in range(len(inputs))])


def races(name: str, args: argparse.Namespace) -> Iterator[Race]:
    model = models.load(name, **settings(args))
    runtimes = {form: session(path, args.threads) for form, path in exported(name).items()}
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_length)

    def scores(documents: list[str]) -> Any:
        return [[x.score] for x in sorted(model.rerank(QUERY, documents, truncate=True))]

    ours = scores if name == RERANKER else partial(model.embed, truncate=True)
    for texts in ([SENTENCE], PARAGRAPHS[:8], PARAGRAPHS):
        inputs = [(QUERY, text) for text in texts] if name == RERANKER else texts
        peers = {
            f"ONNX Runtime {form} by {batch}": partial(peer_results, x, tokenizer, inputs, batch)
            for form, x in runtimes.items()
            for batch in {min(size, len(texts)) for size in PEER_BATCHES}
        }
        tokens = sum(map(len, tokenizer.encode_batch(inputs)))
        work = f"{Path(name).name}, {len(texts)} of {tokens / len(texts):.0f} tokens"
        yield Race(work, partial(ours, texts), peers, next(iter(peers.values()))())


def main() -> None:
    parser, names = harness.options(__doc__), {"embedder": EMBEDDER, "reranker": RERANKER}
    parser.add_argument("--only", type=harness.some_of(names), default=list(names))
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)  # The tokenizers' threads, on both sides.
    rows = [timed(race, args) for name in args.only for race in races(names[name], args)]
    harness.publish({"From texts to results in float32, ms": rows}, args)


if __name__ == "__main__":
    main()
