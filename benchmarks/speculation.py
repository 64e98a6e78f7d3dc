"""Decoding with speculation and without. With --caches, the KV cache's types instead."""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

import harness
from checkpoint import DEFAULT
from generation import lumora_side, time_decode
from lumora import models
from prose import prose

WIDTHS, CACHES = ("16", "q8", "q4"), ("float32", "float16", "int8")
ANSWER_TOKENS, TURN_TOKENS = 160, 16
KL_WINDOW, KL_TOKENS, DEPTH, DEPTH_TOKENS = 500, 2000, 4096, 32
CODE = '''def summarise(records, threshold):
    """Group the records by city, and report those above the threshold."""
    totals = {}
    for record in records:
        if record["amount"] is None:
            continue
        city = record["city"].strip().title()
        totals[city] = totals.get(city, 0) + record["amount"]
    report = []
    for city, amount in sorted(totals.items(), key=lambda item: -item[1]):
        if amount > threshold:
            report.append(f"{city}: {amount:.2f}")
    print(f"{len(report)} of {len(totals)} cities are above {threshold}")
    return report'''


def prompts() -> dict[str, str]:
    text = " ".join(prose().split("\n\n")[:3])
    return {
        "Editing": f"```python\n{CODE}\n```\nRewrite this function, with `totals` renamed `sums`.",
        "Quoting": f"Repeat this text exactly, word for word:\n\n{text}",
        "Open chat: a story": "Tell me a story about a lighthouse keeper.",
        "Open chat: advice": "How should I prepare for my first job interview?",
    }


def load(args: argparse.Namespace, width: str, **options: object) -> models.Model:
    quantize = None if width == "16" else width
    return models.load_language_model(
        args.model, quantize=quantize, threads=args.threads, search=args.search, **options
    )


def rounding_noise(model: models.Model, prompt: list[int], answer: list[int]) -> float:
    """How far rounding alone moves the gap between the two best logits, with no speculation.

    It is the most by which decoding an answer and prefilling it differ, over its positions.
    """
    prefilled = model.logits(prompt + answer)[len(prompt) - 1 :]
    gaps = []
    for count, row in enumerate(prefilled):
        best_two = row.argsort()[-2:]
        decoded = model.next_logits(prompt + answer[:count])
        gaps.append(abs(np.diff(decoded[best_two] - row[best_two]).item()))
    return max(gaps)


def agreement(model: models.Model, ids: list[int], answers: list[list[int]]) -> int:
    """How many tokens the answers share. Only a tie, which is within that noise, may part them."""
    for count, (plain, other) in enumerate(zip(*answers, strict=False)):
        if plain != other:
            logits = model.next_logits(ids + answers[0][:count])
            gap, noise = abs(logits[plain] - logits[other]), rounding_noise(model, ids, answers[0])
            harness.progress(f"token {count} differs: a gap of {gap:.2g}, and noise of {noise:.2g}")
            if gap > noise:
                sys.exit("speculation changed a token that was no tie")
            return count
    return len(answers[0])


def decode_in_turns(answers: list[Iterator[int]], count: int) -> list[float]:
    """Each answer's seconds for the `count` tokens after its first.

    The machine's speed changes by more within one answer than speculation changes a chat's, so
    the answers take turns every few tokens.
    """
    seconds = [0.0] * len(answers)
    for answer in answers:
        next(answer)
    for turn in range(count // TURN_TOKENS + 1):
        for i, answer in list(enumerate(answers))[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            list(islice(answer, TURN_TOKENS))
            seconds[i] += time.perf_counter() - start
    return seconds


def speculation(args: argparse.Namespace, width: str) -> list[harness.Row]:
    # One engine would batch the two answers. These share their weights, and swap sides each round.
    copies, rows = [load(args, width, context=2048) for _ in range(2)], []
    for model in copies:
        model.engine.prepare(speculate=True)
    for task, prompt in prompts().items():
        ids = model.tokenizer.encode_chat([{"role": "user", "content": prompt}])
        answers = [list(model.generate(ids, max_tokens=ANSWER_TOKENS, speculate=False))]
        count = len(answers[0]) - 1  # Past its end token a model repeats itself, which is easy.
        settings = {"max_tokens": 1 + count, "ignore_eos": True}
        answers.append(list(model.generate(ids, draft=args.draft, **settings)))
        same, rounds = agreement(model, ids, answers), []
        for _ in range(1 + args.rounds):  # The first is the warm-up.
            plain = copies[0].generate(ids, speculate=False, **settings)
            drafting = copies[1].generate(ids, draft=args.draft, **settings)
            rounds.append(decode_in_turns([plain, drafting], count))
            copies.reverse()
        seconds = dict(zip(("without", "with"), np.median(rounds[1:], axis=0), strict=True))
        rows.append(
            {
                "Width": width,
                "Task": task,
                "Without, tokens/s": count / seconds["without"],
                "With, tokens/s": count / seconds["with"],
                "Ratio": seconds["without"] / seconds["with"],
                "Same tokens": f"{same} of {1 + count}" + (", then a tie" if same <= count else ""),
            }
        )
    return rows


def log_probabilities(model: models.Model, ids: list[int]) -> np.ndarray:
    logits = model.logits(ids).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def caches(args: argparse.Namespace, width: str) -> list[harness.Row]:
    loaded = {x: load(args, width, context=2 * DEPTH, kv_cache=x) for x in CACHES}
    text, nats = loaded["float32"].tokenizer.encode(prose())[:KL_TOKENS], dict.fromkeys(CACHES, 0.0)
    for start in range(0, len(text), KL_WINDOW):
        window = text[start : start + KL_WINDOW]
        expected = log_probabilities(loaded["float32"], window)
        for name in CACHES[1:]:
            differences = expected - log_probabilities(loaded[name], window)
            nats[name] += float((np.exp(expected) * differences).sum()) / len(text)
    ids = random.Random(0).choices(range(loaded["float32"].vocab_size), k=DEPTH)
    turns = {x: partial(time_decode, lumora_side(loaded[x]), ids, DEPTH_TOKENS) for x in CACHES}
    seconds = harness.in_turns(turns, args.rounds)
    return [
        {
            "Width": width,
            "KV cache": name,
            "Bytes a position": model.cost(1, 2).bytes - model.cost(1, 1).bytes,
            "KL from a float32 cache, nats": nats[name],
            f"Tokens/s at a depth of {DEPTH:,}": DEPTH_TOKENS / seconds[name],
        }
        for name, model in loaded.items()
    ]


def main() -> None:
    parser = harness.options(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--model", default=DEFAULT, help="a chat model: a Hub name or a folder")
    parser.add_argument("--draft", metavar="MODEL", help="a small model that drafts for it")
    parser.add_argument("--widths", type=harness.some_of(WIDTHS), default=["16", "q8"])
    parser.add_argument("--caches", action="store_true", help="compare the KV cache's types")
    args = parser.parse_args()

    measure = caches if args.caches else speculation
    title = "the KV cache's types" if args.caches else "greedy decoding with speculation"
    rows = [row for width in args.widths for row in measure(args, width)]
    harness.publish({f"{args.model}: {title}": rows}, args)


if __name__ == "__main__":
    main()
