"""SmolVLM's time to its first token, beside Transformers in PyTorch eager and under Inductor.

Lumora's time includes scaling and tiling the image, and the peers' does not. All work in float32.
"""

import argparse
import copy
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import harness
from lumora import models

KEPT = Path(platformdirs.user_cache_dir("lumora-benchmarks"))
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(KEPT / "inductor"))
PARTS = [{"type": "image"}, {"type": "text", "text": "Describe this image."}]
MESSAGES = [{"role": "user", "content": PARTS}]


def peer_inputs(name: str, image: Image.Image) -> dict[str, torch.Tensor]:
    settings = transformers.Idefics3Processor.get_processor_dict(name)[0]
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
        settings["image_seq_len"],
        settings["chat_template"],
    )
    text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True)
    inputs = processor([image], text, add_special_tokens=False, return_tensors="pt")
    # Without the masks, which hide nothing, attention takes its fastest path.
    return {key: inputs[key] for key in ("input_ids", "pixel_values")}


def peers(inputs: dict[str, Any], args: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """Each gives the logits of the last position, and fills a cache to go on from."""
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    eager = transformers.AutoModelForImageTextToText.from_pretrained(
        args.model, dtype=torch.float32
    )

    def last_logits(module: Any) -> Callable[[], Any]:
        return lambda: module(**inputs, logits_to_keep=1, use_cache=True).logits[0, -1]

    calls = {"eager": last_logits(eager)}
    if not args.no_inductor:
        # What lies between the two stacks depends on the data, and would break the graph.
        compiled = copy.deepcopy(eager)
        compiled.model.vision_model.encoder.compile(dynamic=False)
        compiled.model.text_model.compile(dynamic=False)
        calls["Inductor"] = last_logits(compiled)
        with torch._inductor.config.patch(freezing=True):  # This lets it pack the weights.
            calls["Inductor"]()
    return calls


def timed(call: Callable[[], object]) -> harness.Turn:
    def turn() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return turn


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--width", type=harness.positive, default=640)
    parser.add_argument("--height", type=harness.positive, default=480)
    parser.add_argument("--no-inductor", action="store_true", help="its first compile is slow")
    args = parser.parse_args()
    colours = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    image = Image.fromarray(colours).resize((args.width, args.height))

    harness.progress("vision-language: compiling")
    model = models.load_language_model(args.model, threads=args.threads, search=args.search)
    ids = model.tokenizer.encode_chat(MESSAGES)
    inputs = peer_inputs(args.model, image)
    calls = peers(inputs, args)

    def first_token() -> int:
        model.reset()
        return next(model.generate(ids, images=[image], max_tokens=1, ignore_eos=True))

    # These are the logits of the program that is timed. `model.logits` would compile another.
    ours = model.next_logits(ids, images=[image])
    errors = [harness.require_agreement(name, ours, call(), 1e-4) for name, call in calls.items()]
    harness.progress("vision-language: timing")
    sides = {name: timed(call) for name, call in {"Lumora": first_token, **calls}.items()}
    seconds = harness.in_turns(sides, args.rounds)
    row: harness.Row = {
        "image": f"{args.width} x {args.height}",
        "tiles": inputs["pixel_values"].shape[1],
        "tokens": inputs["input_ids"].shape[1],
        **seconds,
        "ratio": min(seconds[name] for name in calls) / seconds["Lumora"],
        "distance": max(errors),
    }
    harness.publish({"Time to the first token, seconds": [row]}, args)


if __name__ == "__main__":
    main()
