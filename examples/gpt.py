"""Train a small GPT on the characters of a text file, and let it write some more."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import lumora as lm
from lumora import nn, train


@dataclass(frozen=True)
class Inputs(nn.Layer):
    """A learnt vector for each token, plus one for its position."""

    vocabulary: int
    context: int
    width: int

    def parts(self) -> dict[str, nn.Layer]:
        sizes = {"tokens": self.vocabulary, "positions": self.context}
        return {name: nn.Embedding(size, self.width) for name, size in sizes.items()}

    def __call__(self, params: Any, ids: Any, *, statistics: Any = None) -> lm.Tensor:
        positions = params["positions"]["weight"][: ids.shape[-1]]
        return self.parts()["tokens"](params["tokens"], ids) + positions


def gpt(vocabulary: int, context: int, width: int, heads: int, layers: int) -> nn.Layer:
    block = nn.Sequential(
        nn.Residual(nn.LayerNorm(width), nn.MultiheadAttention(width, heads, causal=True)),
        nn.Residual(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), lm.gelu, nn.Linear(4 * width, width)
        ),
    )
    return nn.Sequential(
        inputs=Inputs(vocabulary, context, width),
        blocks=nn.Sequential(*[block] * layers),
        norm=nn.LayerNorm(width),
        head=nn.Linear(width, vocabulary, bias=False),
    )


def loss_of(model: nn.Layer) -> Any:
    """Each row of a batch is one token longer than the context, since its targets are shifted."""
    return lambda params, ids: nn.cross_entropy(model(params, ids[:, :-1]), ids[:, 1:])


def write(model: nn.Layer, params: Any, window: lm.Tensor, keys: lm.Tensor) -> lm.Tensor:
    """Draw one token for each key. The window slides along, inside the graph."""

    def step(window: lm.Tensor, key: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
        token = lm.random.categorical(key, model(params, window)[-1] / 0.8)
        return lm.concat([window[1:], token[None]]), token

    return lm.scan(step, window, keys)[1]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: Python's own manual")
    sizes = {"steps": 1000, "batch": 16, "context": 64, "width": 128, "heads": 4, "layers": 2}
    for name, default in (sizes | {"write": 400}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--checkpoint", type=Path, help="save here, and go on from here")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--search", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    try:
        args.text = args.file.read_text("utf-8") if args.file else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.exit(1, f"cannot read {args.file}: {error}\n")
    if len(args.text) <= args.context:
        parser.exit(1, f"the text must be longer than the context of {args.context} characters\n")
    return args


def main() -> None:
    args = arguments()
    alphabet, ids = np.unique(list(args.text), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(ids, args.context + 1)
    model = gpt(len(alphabet), args.context, args.width, args.heads, args.layers)

    options = {"device": args.device, "search": args.search, "threads": args.threads}
    rate = train.cosine_schedule(5e-3, args.steps, warmup=args.steps // 20)
    optimizer = train.AdamW(rate, weight_decay=0.1, decays=lambda _, x: x.ndim > 1, max_norm=1.0)
    trainer = train.Trainer(loss_of(model), model.init(lm.random.key(0)), optimizer, **options)
    if args.checkpoint and args.checkpoint.exists():
        trainer.restore(args.checkpoint)
    for step in range(trainer.steps + 1, args.steps + 1):
        # A batch depends only on the step's number, so a resumed run sees the same ones.
        loss = trainer.step(windows[np.random.default_rng(step).choice(len(windows), args.batch)])
        if step % 100 == 0 or step in (1, args.steps):
            print(f"step {step}: loss {float(loss):.3f}", flush=True)
            if args.checkpoint:
                trainer.save(args.checkpoint)

    writer = lm.compile(lambda *given: write(model, trainer.params, *given), **options)
    start = ids[: args.context]
    written = writer(start, lm.random.split(lm.random.key(1), args.write))
    print("\n" + "".join(alphabet[np.concatenate([start, written])]))


if __name__ == "__main__":
    try:
        main()
    except lm.LumoraError as error:
        raise SystemExit(str(error)) from None
