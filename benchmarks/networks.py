"""Whole convolutional networks as their authors wrote them, against ONNX Runtime.

Each runs through `torch.compile`, with and without freezing, and from its export to ONNX.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import onnxruntime
import torch
import transformers
from torch import nn

import harness
import lumora.onnx
from family_models import RESNET, UNET
from family_races import session

Network = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


class FirstResult(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(*inputs, return_dict=False)[0]


def resnet() -> Network:
    model = transformers.ResNetForImageClassification.from_pretrained(RESNET)
    return model, (torch.randn(1, 3, 224, 224),)


def mobilenet() -> Network:
    """Random weights, large enough that the activations do not vanish."""
    config = transformers.MobileNetV2Config(initializer_range=0.2, num_labels=1000)
    return transformers.MobileNetV2ForImageClassification(config), (torch.randn(1, 3, 224, 224),)


def unet() -> Network:
    model = diffusers.UNet2DModel.from_pretrained(UNET)
    side, channels = model.config.sample_size, model.config.in_channels
    return model, (torch.randn(1, channels, side, side), torch.tensor([500]))


class VGG16(torch.nn.Sequential):
    """Random weights, scaled so that the activations keep their size."""

    def __init__(self) -> None:
        super().__init__()
        inputs = 3
        for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
            for _ in range(count):
                self.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()])
                inputs = width
            self.append(nn.MaxPool2d(2))
        self.extend([nn.Flatten(), nn.Linear(512 * 7 * 7, 4096), nn.ReLU()])
        self.extend([nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)])
        for weight in (x for x in self.parameters() if x.ndim > 1):
            nn.init.kaiming_normal_(weight)

    def forward(self, pixels: torch.Tensor, return_dict: bool = False) -> tuple[torch.Tensor]:
        return (super().forward(pixels),)


def vgg() -> Network:
    return VGG16(), (torch.randn(1, 3, 224, 224),)


NETWORKS = {"ResNet-50": resnet, "VGG-16": vgg, "MobileNetV2": mobilenet, "U-Net": unet}


def race(name: str, args: argparse.Namespace, folder: Path) -> harness.Row:
    harness.progress(name)
    torch.compiler.reset()
    model, inputs = NETWORKS[name]()
    model, path = FirstResult(model).eval(), folder / f"{name}.onnx"
    with warnings.catch_warnings(action="ignore"):  # The newer exporter needs another package.
        torch.onnx.export(model, inputs, path, dynamo=False)
    options = {"search": args.search, "threads": args.threads}
    theirs, ours = session(path, args.threads), lumora.onnx.load(path, **options)
    feed = {port.name: x.numpy() for port, x in zip(theirs.get_inputs(), inputs, strict=True)}
    compiled = partial(torch.compile, model, backend="lumora", fullgraph=True)
    sides: dict[str, Callable[[], Any]] = {
        "ONNX Runtime": lambda: theirs.run(None, feed)[0],
        "from ONNX": lambda: ours(feed)[0],
        "from PyTorch, frozen": partial(compiled(options=options | {"freezing": True}), *inputs),
        "from PyTorch": partial(compiled(options=options), *inputs),
    }
    expected = model(*inputs)
    for side, call in sides.items():
        found = torch.tensor(np.asarray(call()))
        harness.require_agreement(f"{name} {side}", found, expected, 1e-4)
        if found.ndim == 2 and not found.topk(5).indices.equal(expected.topk(5).indices):
            raise SystemExit(f"{name} {side}: the top five classes differ")
    seconds = harness.in_turns({k: harness.repeated(x) for k, x in sides.items()}, args.rounds)
    peer = seconds.pop("ONNX Runtime")
    return {"network": name, "ONNX Runtime, ms": 1000 * peer} | {
        side: peer / own for side, own in seconds.items()
    }


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--only", type=harness.some_of(NETWORKS), default=list(NETWORKS))
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [race(name, args, Path(folder)) for name in args.only]
    harness.publish({"Lumora's speed over ONNX Runtime's, in float32": rows}, args)


if __name__ == "__main__":
    main()
