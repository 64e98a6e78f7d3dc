"""The work that families.py times, with each peer set up to do its best."""

import copy
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs

import family_models as ours
from lumora import models

# Kept between runs: the exported ResNet, and what Inductor has compiled.
KEPT = Path(platformdirs.user_cache_dir("lumora-benchmarks"))
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(KEPT / "inductor"))
BATCHES = {
    "8 x 128": [128] * 8,
    "1 x 16": [16],
    "13 x 101, padded": [101, 9, 47, 88, 23, 64, 15, 72, 33, 96, 58, 12, 40],
}

Call = Callable[[], Any]


class Race(NamedTuple):
    name: str
    ours: Call
    peers: dict[str, Call]
    expected: Any


def session(path: str | Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def torch_peers(module: Any, inputs: tuple[Any, ...], args: Namespace) -> dict[str, Call]:
    """Eager, and Inductor with freezing, which lets it pack the weights."""
    import torch

    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    peers = {"eager": partial(module, *inputs)}
    if inputs[0].ndim == 4:
        turned = copy.deepcopy(module).to(memory_format=torch.channels_last)
        first = inputs[0].contiguous(memory_format=torch.channels_last)
        peers["eager channels-last"] = partial(turned, first, *inputs[1:])
    if not args.no_inductor:
        peers["Inductor"] = partial(torch.compile(module, dynamic=False), *inputs)
        with torch._inductor.config.patch(freezing=True):
            peers["Inductor"]()
    return peers


def minilm(args: Namespace) -> Iterator[Race]:
    """Lumora's time includes the pooling and the norm, and the peer's does not."""
    model = models.load_encoder(ours.MINILM, **ours.settings(args))
    peer = session(ours.minilm_file(), args.threads)
    for name, lengths in BATCHES.items():
        inputs = ours.tokens(lengths)
        theirs = partial(peer.run, None, inputs)
        total = (theirs()[0] * inputs["attention_mask"][..., None]).sum(axis=1)
        expected = total / np.sqrt(np.square(total).sum(axis=1, keepdims=True))
        call = partial(model.embed_ids, inputs["input_ids"], np.array(lengths))
        yield Race(f"MiniLM, {name}", call, {"ONNX Runtime": theirs}, expected)


def minilm_onnx(args: Namespace) -> Iterator[Race]:
    model = ours.minilm_from_onnx(**ours.settings(args))
    peer = session(ours.minilm_file(), args.threads)
    for name, lengths in BATCHES.items():
        inputs = ours.tokens(lengths)
        call, theirs = partial(model, inputs), partial(peer.run, None, inputs)
        yield Race(f"MiniLM from ONNX, {name}", call, {"ONNX Runtime": theirs}, theirs())


def exported_resnet(pixels: Any) -> Path:
    path = KEPT / "resnet-50.onnx"
    if not path.exists():
        import torch
        import transformers

        model = transformers.ResNetForImageClassification.from_pretrained(ours.RESNET)
        KEPT.mkdir(parents=True, exist_ok=True)
        new = path.with_suffix(f".{os.getpid()}")
        torch.onnx.export(model, torch.from_numpy(pixels), new, input_names=["x"], dynamo=False)
        new.replace(path)
    return path


def resnet(args: Namespace) -> Iterator[Race]:
    model = models.load_classifier(ours.RESNET, **ours.settings(args))
    pixels = ours.normal(1, 3, 224, 224)
    theirs = partial(session(exported_resnet(pixels), args.threads).run, None, {"x": pixels})
    call = partial(model.logits, pixels)
    yield Race("ResNet-50, one image", call, {"ONNX Runtime": theirs}, theirs()[0])


def unet(args: Namespace) -> Iterator[Race]:
    import diffusers
    import torch

    model = models.load_diffusion(ours.UNET, **ours.settings(args))
    module = diffusers.UNet2DModel.from_pretrained(ours.UNET).eval()
    x = ours.normal(1, *model.shape)
    peers = torch_peers(module, (torch.from_numpy(x), torch.tensor([500])), args)
    yield Race("U-Net step", partial(model.predict, x, 500), peers, peers["eager"]().sample)


def lstm(args: Namespace) -> Iterator[Race]:
    """Dynamo keeps out of `nn.LSTM` unless it is let in, so it is, to give Inductor its turn."""
    import torch

    torch._dynamo.config.allow_rnn = True
    module = torch.nn.LSTM(ours.WIDTH, ours.WIDTH, ours.LAYERS, batch_first=True).eval()
    module.load_state_dict({k: torch.from_numpy(x) for k, x in ours.lstm_parameters().items()})
    function = ours.lstm(**ours.settings(args))
    for batch in (1, 32):
        x = ours.normal(batch, ours.STEPS, ours.WIDTH)
        peers = torch_peers(module, (torch.from_numpy(x),), args)
        yield Race(f"LSTM, batch {batch}", partial(function, x), peers, peers["eager"]()[0])


RACES = {"minilm": minilm, "minilm-onnx": minilm_onnx, "resnet": resnet, "unet": unet, "lstm": lstm}
