"""Small Transformers models with random weights, compiled whole, against eager PyTorch."""

import sys
import time
from pathlib import Path

import torch

import harness
import lumora.torch

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.architectures import ARCHITECTURES, build


def compare(name: str, options: dict[str, object]) -> harness.Row:
    torch.compiler.reset()
    model, inputs = build(name)
    compiled = torch.compile(model, backend="lumora", fullgraph=True, options=options)
    start = time.perf_counter()
    difference = float((compiled(**inputs)[0] - model(**inputs)[0]).abs().max())
    seconds = time.perf_counter() - start
    harness.progress(f"{name}: {difference:.1e}")
    if not difference <= 1e-4:
        sys.exit(f"{name} differs from eager by {difference:.1e}")
    (report,) = lumora.torch.reports(compiled, **inputs)
    kernels = len(report.kernels)
    return {"model": name, "kernels": kernels, "first call, s": seconds, "difference": difference}


def main() -> None:
    parser = harness.options(__doc__, timed=False)
    parser.add_argument("--only", type=harness.some_of(ARCHITECTURES), default=list(ARCHITECTURES))
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    options = {"search": args.search, "threads": args.threads}
    harness.publish({"Architectures": [compare(name, options) for name in args.only]}, args)


if __name__ == "__main__":
    main()
