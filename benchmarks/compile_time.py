"""How long a first answer takes from an empty cache, in this checkout and at an earlier commit.

Neither side searches. They take turns, each in a new process with a cache of its own.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
from checkpoint import DEFAULT
from earlier import REPOSITORY, source_at

# It prints the seconds from `torch.compile` to the first result, which leaves out the imports.
MOBILENET = """
import sys, time, torch, transformers

torch.set_num_threads(int(sys.argv[1]))
torch.set_grad_enabled(False)
config = transformers.MobileNetV2Config(initializer_range=0.2)
model = transformers.MobileNetV2ForImageClassification(config).eval()
image = torch.randn(1, 3, 224, 224)
start = time.perf_counter()
logits = torch.compile(model, backend=sys.argv[2])(image).logits
print(time.perf_counter() - start)
expected = model(image).logits
assert (logits - expected).abs().max() <= 1e-3 * expected.abs().max(), "the results differ"
"""

Environment = dict[str, str]


def first_text(model: str, threads: int, environment: Environment) -> float:
    """The seconds from starting `lumora generate` to its first character."""
    command = [sys.executable, "-m", "lumora", "generate", model]
    command += ["Why is the sky blue?", "--max-tokens=8", "--search=0", f"--threads={threads}"]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode or not first:
        sys.exit("lumora generate failed, or gave no text")
    return seconds


def mobilenet(threads: int, backend: str, environment: Environment) -> float:
    command = [sys.executable, "-c", MOBILENET, str(threads), backend]
    return float(subprocess.check_output(command, env=environment))


def from_empty_cache(measure: Callable[[Environment], float], source: Path) -> float:
    with tempfile.TemporaryDirectory(prefix="lumora-cache-") as cache:
        settings = {"PYTHONPATH": str(source), "LUMORA_CACHE": cache, "LUMORA_SEARCH": "0"}
        return measure(os.environ | settings)


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--against", required=True, metavar="COMMIT")
    parser.add_argument("--model", default=DEFAULT, help="a language model: a Hub name or a folder")
    args = parser.parse_args()
    if args.search:
        parser.error("this measures compiling, with no search")

    measures = {
        f"First text from {args.model}": partial(first_text, args.model, args.threads),
        "MobileNetV2 through torch.compile": partial(mobilenet, args.threads, "lumora"),
        # PyTorch traces as it does for Lumora, and then runs eagerly. No back end is sooner.
        "The same with PyTorch's aot_eager": partial(mobilenet, args.threads, "aot_eager"),
    }
    rows: list[harness.Row] = []
    with tempfile.TemporaryDirectory(prefix="lumora-earlier-") as folder:
        sources = source_at(args.against, Path(folder)), REPOSITORY / "src"
        for source in sources:  # As an installation does.
            compileall.compile_dir(source, quiet=1)
        for name, measure in measures.items():
            rounds = []
            for _ in range(args.rounds):
                rounds.append([from_empty_cache(measure, source) for source in sources])
                harness.progress(f"{name}: {rounds[-1][0]:.1f} s then, {rounds[-1][1]:.1f} s now")
            then, now = map(statistics.median, zip(*rounds, strict=True))
            rows.append({"Work": name, "Then, s": then, "Now, s": now, "Now / then": now / then})
    harness.publish({f"From an empty cache, against {args.against}": rows}, args)


if __name__ == "__main__":
    main()
