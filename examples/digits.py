"""Train a CNN with batch norm on scikit-learn's digits, and score it on those held out."""

import argparse
from functools import partial
from typing import Any

import numpy as np

import lumora as lm
from lumora import nn, train

BATCH, HELD_OUT = 64, 360

MODEL = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1, bias=False),
    nn.BatchNorm(32),
    lm.relu,
    nn.Conv2d(32, 64, 3, padding=1, bias=False),
    nn.BatchNorm(64),
    lm.relu,
    partial(lm.max_pool, size=2),
    lambda x: x.reshape(-1, 64 * 4 * 4),
    nn.Linear(64 * 4 * 4, 10),
)


def loss(params: Any, images: Any, labels: Any, *, statistics: Any) -> tuple[lm.Tensor, Any]:
    logits, statistics = MODEL.train(params, images, statistics=statistics)
    return nn.cross_entropy(logits, labels, label_smoothing=0.1), statistics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--search", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        parser.exit(1, "the digits come with scikit-learn: pip install scikit-learn\n")

    digits, shuffler = load_digits(), np.random.default_rng(args.seed)
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    held_out, seen = np.split(shuffler.permutation(len(labels)), [HELD_OUT])
    batches = len(seen) // BATCH

    options = {"device": args.device, "search": args.search, "threads": args.threads}
    optimizer = train.AdamW(train.cosine_schedule(3e-3, args.epochs * batches, warmup=batches))
    params, statistics = MODEL.init(lm.random.key(args.seed)), MODEL.init_statistics()
    trainer = train.Trainer(loss, params, optimizer, statistics=statistics, **options)
    for epoch in range(1, args.epochs + 1):
        order = shuffler.permutation(seen)[: batches * BATCH].reshape(batches, BATCH)
        losses = [float(trainer.step(images[rows], labels[rows])) for rows in order]
        print(f"epoch {epoch}: loss {np.mean(losses):.3f}", flush=True)

    @lm.compile(**options)
    def classify(images: lm.Tensor) -> lm.Tensor:
        return lm.argmax(MODEL(trainer.params, images, statistics=trainer.statistics), axis=-1)

    right = np.asarray(classify(images[held_out])) == labels[held_out]
    print(f"held out: {right.sum()} of {len(right)} right, {right.mean():.1%}")


if __name__ == "__main__":
    try:
        main()
    except lm.LumoraError as error:
        raise SystemExit(str(error)) from None
