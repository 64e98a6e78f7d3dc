"""LoRA on a real model: the held-out loss, and how far PEFT's logits lie from Lumora's."""

import json
import random
import resource
import sys
import tempfile
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

import harness
from checkpoint import DEFAULT, Checkpoint
from lumora import models

THINGS = ("kettle", "lamp", "ladder", "pillow", "basket", "mirror", "candle", "blanket")
COLOURS = ("red", "green", "blue", "white", "black")
ROOMS = ("attic", "cellar", "kitchen", "garage", "hall")
EXAMPLES, HELD_OUT = 96, 16


def conversations() -> list[list[dict[str, str]]]:
    """Sentences to be turned into a record, in a form that the model has to learn."""
    facts = random.Random(0).sample(list(product(COLOURS, THINGS, ROOMS)), EXAMPLES)
    return [
        [
            {"role": "system", "content": "File it."},
            {"role": "user", "content": f"The {colour} {thing} is in the {room}."},
            {"role": "assistant", "content": f"{room} > {thing} ({colour})"},
        ]
        for colour, thing, room in facts
    ]


def peft_logits(checkpoint: Checkpoint, adapter: Path, ids: list[int]) -> np.ndarray:
    # Imported late, so that they do not count in the memory of training.
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(base, adapter)(torch.tensor([ids])).logits[0].numpy()


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("--model", default=DEFAULT, help="a Llama model: a Hub name or a folder")
    parser.add_argument("--steps", type=harness.positive, default=20, help="(default: 20)")
    args = parser.parse_args()
    checkpoint, chats, times = Checkpoint(args.model), conversations(), []
    options = {"threads": args.threads, "search": args.search}

    def progress(step: int, steps: int, loss: float) -> None:
        times.append(perf_counter())
        harness.progress(f"finetune: step {step} of {steps}, loss {loss:.4f}")

    with tempfile.TemporaryDirectory() as scratch:
        data, held_out, adapter = (Path(scratch, name) for name in ("data", "held", "adapter"))
        for path, part in ((data, chats[HELD_OUT:]), (held_out, chats[:HELD_OUT])):
            path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in part))
        result = models.finetune(
            args.model,
            data,
            adapter,
            steps=args.steps,
            learning_rate=1e-3,
            held_out=held_out,
            note=harness.progress,
            progress=progress,
            **options,
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        model = models.load(args.model, adapter=adapter, context=256, **options)
        ids = model.tokenizer.encode_chat(chats[0])
        ours, theirs = model.logits(ids), peft_logits(checkpoint, adapter, ids)
    harness.require_agreement("the adapted logits", ours, theirs, 1e-4)
    if result.loss_after >= result.loss_before:
        sys.exit(f"the held-out loss did not fall: {result}")
    exact = 0
    for chat in chats[:HELD_OUT]:
        answer = model.generate(model.tokenizer.encode_chat(chat[:-1]), max_tokens=16)
        exact += model.tokenizer.decode(answer) == chat[-1]["content"]
    row = {
        "Held-out loss before": result.loss_before,
        "After": result.loss_after,
        "Exact answers": f"{exact} of {HELD_OUT}",
        "Largest difference from PEFT's logits": f"{np.abs(ours - theirs).max():.1e}",
        "Seconds a step": median(b - a for a, b in pairwise(times)) if times[1:] else None,
        "Peak memory, MB": peak // (2**20 if sys.platform == "darwin" else 2**10),
    }
    harness.publish({f"{args.model}: {args.steps} steps of LoRA": [row]}, args)


if __name__ == "__main__":
    main()
