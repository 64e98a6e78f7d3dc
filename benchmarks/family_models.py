"""Lumora's side of families.py. As a script, it loads one model and gets one result from it."""

import argparse
from functools import partial
from typing import Any

import numpy as np

import harness
import lumora as lm
from lumora import models, nn

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
RESNET, UNET = "microsoft/resnet-50", "google/ddpm-cifar10-32"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDTH, STEPS, LAYERS = 256, 200, 2


def settings(args: argparse.Namespace) -> dict[str, Any]:
    return {"threads": args.threads, "search": args.search}


def normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(lengths: list[int]) -> dict[str, Any]:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 30_000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def minilm_file() -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(MINILM_ONNX, "onnx/model.onnx")
    return cached if isinstance(cached, str) else hf_hub_download(MINILM_ONNX, "onnx/model.onnx")


def minilm_from_onnx(**options: Any) -> Any:
    """One program, with the bounds of the library's own encoder."""
    bounds = {"batch_size": 64, "sequence_length": 512}
    dims = {name: lm.Dim(name, most, buckets=()) for name, most in bounds.items()}
    model = lm.onnx.load(minilm_file(), dims=dims, **options)
    model.prepare(tokens([128] * 8))
    return model


def lstm_parameters() -> dict[str, Any]:
    """Drawn as PyTorch draws them."""
    random, bound = np.random.default_rng(0), WIDTH**-0.5
    return {
        f"{kind}_{source}_l{layer}": random.uniform(-bound, bound, shape).astype(np.float32)
        for layer in range(LAYERS)
        for source in ("ih", "hh")
        for kind, shape in (("weight", (4 * WIDTH, WIDTH)), ("bias", 4 * WIDTH))
    }


def lstm(**options: Any) -> Any:
    layer, params = nn.LSTM(WIDTH, WIDTH, LAYERS), lstm_parameters()
    return lm.compile(lambda x: layer(params, x)[0], **options)


def classify_a_photo(**options: Any) -> Any:
    from PIL import Image

    return models.load(RESNET, **options).classify(Image.new("RGB", (640, 480), "teal"))


def first_token(name: str, **options: Any) -> int:
    """The reports load every program, that for images too, though the prompt is text."""
    model = models.load_language_model(name, **options)
    model.reports()
    ids = model.tokenizer.encode("Why is the sky blue?")
    return next(model.generate(ids, max_tokens=1, ignore_eos=True))


FIRST_RESULTS = {
    "minilm": lambda **x: models.load(MINILM, **x).embed("Why is the sky blue?"),
    "minilm-onnx": lambda **x: minilm_from_onnx(**x)(tokens([16])),
    "resnet": classify_a_photo,
    "unet": lambda **x: models.load(UNET, **x).sample(steps=1),
    "lstm": lambda **x: lstm(**x)(normal(1, STEPS, WIDTH)),
    "smolvlm": partial(first_token, SMOLVLM),
}

if __name__ == "__main__":
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("model", help=f"{', '.join(FIRST_RESULTS)}, or a language model's file")
    args = parser.parse_args()
    FIRST_RESULTS.get(args.model, partial(first_token, args.model))(**settings(args))
