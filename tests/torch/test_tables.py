"""A seeded sample of PyTorch's own tables. `benchmarks/torch_tables.py` runs all of them."""

import re
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# The entries that are known to be refused. Refusing any other is a failure.
REFUSED = re.compile(
    r"""
    unique_consecutive | tensor_split  # Only some of their samples.
    | allclose | corrcoef | cov | equal | linalg\.lstsq.*  # PyTorch cannot trace these.
    | fft\..* | stft  # Complex numbers.
    | hash_tensor | igammac? | linalg\.ldl_.*
    | special\.(airy_ai | bessel_[jy][01] | .*bessel_k[01] | .*_polynomial_.*)
    """,
    re.VERBOSE,
)
# The options of each run, and the fewest samples that must pass in it.
RUNS = {
    "--table ops --entries 100": 80,
    "--table modules --entries 3": 9,
    "--table ops --entries 3 --device cpu --dynamo": 2,
}
PROGRAM = """import sys, torch_tables
sys.exit(any([torch_tables.main(["--samples=1", *run.split()]) for run in sys.argv[1:]]))"""


def test_none_is_wrong_and_each_refusal_is_documented():
    """The tables get a process of their own, since importing them freezes PyTorch's settings."""
    program = f"import sys; sys.path.insert(0, {str(BENCHMARKS)!r})\n{PROGRAM}"
    run = subprocess.run([sys.executable, "-c", program, *RUNS], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    refused = " ".join(re.findall(r"^refused .*\[(.*)\]$", run.stdout, re.MULTILINE)).split()
    assert [entry for entry in refused if not REFUSED.fullmatch(entry)] == []
    passed = map(int, re.findall(r": (\d+) passed", run.stdout))
    assert all(count >= least for count, least in zip(passed, RUNS.values(), strict=True))
