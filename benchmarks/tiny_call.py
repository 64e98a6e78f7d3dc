"""What one call costs when there is almost nothing to compute, from NumPy, ONNX and PyTorch.

Each side takes and gives its own library's arrays. Through `torch.compile` the peer is Inductor,
and otherwise it is ONNX Runtime.
"""

import argparse
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

import harness
import lumora as lm
import lumora.onnx
from family_races import session

Call = Callable[[], Any]
WIDTH = 8
PARAMETER_COUNT = 300  # About as many tensors as ResNet-50 has.


class ManyParameters(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.terms = nn.ParameterList(torch.rand(WIDTH) for _ in range(PARAMETER_COUNT))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for term in self.terms:
            x = x + term
        return x


def race(name: str, ours: Call, peer: str, theirs: Call, args: argparse.Namespace) -> harness.Row:
    harness.progress(name)
    harness.require_agreement(name, ours(), theirs())
    sides = {"Lumora": harness.repeated(ours), peer: harness.repeated(theirs)}
    seconds = harness.in_turns(sides, args.rounds)
    return {
        "call": name,
        "Lumora, us": 1e6 * seconds["Lumora"],
        "peer": peer,
        "peer, us": 1e6 * seconds[peer],
        "cost over the peer's": seconds["Lumora"] / seconds[peer],
    }


def against_onnx_runtime(args: argparse.Namespace) -> list[harness.Row]:
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(1, WIDTH)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # The newer exporter needs another package.
        model = nn.Sequential(layer, nn.ReLU())
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    options = {"search": args.search, "threads": args.threads}
    array, weight, bias = (y.detach().numpy() for y in (x, layer.weight, layer.bias))
    function = lm.compile(lambda x: lm.relu(x @ weight.T + bias), **options)
    imported = lumora.onnx.load(onnx.load_from_string(file.getvalue()), **options)
    runtime, feed = session(file.getvalue(), args.threads), {"x": array}
    calls: dict[str, Call] = {
        "`lm.compile`": lambda: np.asarray(function(array)),
        "ONNX": lambda: np.asarray(imported(feed)[0]),
    }
    return [
        race(name, call, "ONNX Runtime", lambda: runtime.run(None, feed)[0], args)
        for name, call in calls.items()
    ]


def against_inductor(
    name: str, model: nn.Module, x: torch.Tensor, args: argparse.Namespace, dynamic: bool = False
) -> harness.Row:
    torch.compiler.reset()
    options = {"search": args.search, "threads": args.threads}
    compile_model = partial(torch.compile, model, fullgraph=True, dynamic=dynamic)
    ours = partial(compile_model(backend="lumora", options=options), x)
    return race(f"`torch.compile`{name}", ours, "Inductor", partial(compile_model(), x), args)


def main() -> None:
    parser = harness.options(__doc__)
    parser.set_defaults(search=0)
    args = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    layer, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()), torch.randn(2, WIDTH)
    rows = [
        *against_onnx_runtime(args),
        against_inductor("", layer, x, args),
        against_inductor(", one ReLU", nn.ReLU(), x, args),
        against_inductor(", dynamic sizes", layer, x, args, dynamic=True),
        against_inductor(f", {PARAMETER_COUNT} parameters", ManyParameters(), x, args),
        against_inductor(", a result of 64 MiB", nn.ReLU(), torch.randn(16 << 20), args),
    ]
    harness.publish({f"One call. The default is a layer of {WIDTH} units with a ReLU": rows}, args)


if __name__ == "__main__":
    main()
