"""Train a recurrent network on Python's manual to put the spaces back into text that lost them."""

import argparse
import re
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import lumora as lm
from lumora import nn, train

BATCH, WINDOW, WIDTH = 32, 48, 64
SAMPLE = "thefunctionreturnsanewlistwhenitiscalledwithoutarguments"


def labelled(words: list[str]) -> tuple[Any, Any]:
    """The letters of these words, and whether a word ends at each."""
    letters = np.frombuffer("".join(words).encode(), np.uint8).astype(np.int64) - ord("a")
    ends = np.zeros(len(letters), np.float32)
    ends[np.cumsum([len(word) for word in words]) - 1] = 1
    return letters, ends


def manual() -> tuple[list[str], list[str]]:
    """Words to learn from and to test on. Topics repeat paragraphs, and each is kept once."""
    paragraphs = dict.fromkeys(x for text in topics.values() for x in text.lower().split("\n\n"))
    words = re.findall("[a-z]+", " ".join(paragraphs))
    return words[: len(words) * 9 // 10], words[len(words) * 9 // 10 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default=SAMPLE, help="letters to cut into words")
    parser.add_argument("--cell", choices=["LSTM", "GRU"], default="LSTM")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--search", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if not re.fullmatch("[A-Za-z]+", args.text):
        parser.error("the text must be letters from a to z, and nothing else")

    model = nn.Sequential(
        nn.Embedding(26, 32),
        getattr(nn, args.cell)(32, WIDTH, args.layers, bidirectional=True),
        lambda outputs_and_state: outputs_and_state[0],
        nn.Linear(2 * WIDTH, 1),
        lambda logits: logits[..., 0],
    )

    def loss(params: Any, letters: Any, ends: Any) -> lm.Tensor:
        return nn.binary_cross_entropy_with_logits(model(params, letters), ends)

    options = {"device": args.device, "search": args.search, "threads": args.threads}
    rate = train.cosine_schedule(2e-2, args.steps, warmup=args.steps // 20)
    params = model.init(lm.random.key(args.seed))
    trainer = train.Trainer(loss, params, train.AdamW(rate, max_norm=1.0), **options)
    (letters, ends), (unseen, truth) = map(labelled, manual())
    random = np.random.default_rng(args.seed)
    for step in range(1, args.steps + 1):
        rows = random.integers(len(letters) - WINDOW, size=(BATCH, 1)) + np.arange(WINDOW)
        value = float(trainer.step(letters[rows], ends[rows]))
        if step % 100 == 0:
            print(f"step {step}: loss {value:.3f}", flush=True)

    # The scan is not unrolled, so one program reads a line or the whole of the held-out text.
    length = lm.Dim("length", max=max(len(unseen), len(args.text)), buckets=())

    @lm.compile(dynamic={"letters": {0: length}}, **options)
    def find_ends(letters: lm.Tensor) -> lm.Tensor:
        return model(trainer.params, letters) > 0

    found = np.asarray(find_ends(unseen))
    right = truth[found].sum()
    precision, recall = right / max(found.sum(), 1), right / truth.sum()
    print(f"held out: {recall:.1%} of the spaces found, and {precision:.1%} of those put are right")
    found = np.asarray(find_ends(labelled([args.text.lower()])[0]))
    print(
        "".join(x + " " * int(is_end) for x, is_end in zip(args.text, found, strict=True)).strip()
    )


if __name__ == "__main__":
    try:
        main()
    except lm.LumoraError as error:
        raise SystemExit(str(error)) from None
