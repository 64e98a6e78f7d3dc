"""A seeded sample of PyTorch's own tables. `benchmarks/torch_tables.py` runs all of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/torch_tables.py"
# The entries that docs/torch.md says are refused. Refusing any other is a failure.
REFUSED = re.compile(
    r"""
    argwhere | combinations | masked_select | nonzero | repeat_interleave  # Sizes depend on data.
    | unique(_consecutive)? | narrow
    | allclose | corrcoef | cov | equal | linalg\.lstsq.*  # PyTorch cannot trace these.
    | nn\.(functional\.(ctc|gaussian_nll)_loss | (CTC|GaussianNLL)Loss)
    | fft\..*  # Complex numbers.
    | hash_tensor | igammac? | linalg\.ldl_.*
    | special\.(airy_ai | bessel_[jy][01] | .*bessel_k[01] | .*_polynomial_.*)
    """,
    re.VERBOSE,
)


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ("--table ops --entries 250", 200),
        ("--table modules --entries 12", 30),
        ("--table ops --entries 6 --device cpu --dynamo", 4),
    ],
)
def test_none_is_wrong_and_each_refusal_is_documented(options, least):
    """The tables get a process of their own, since importing them freezes PyTorch's settings."""
    command = [sys.executable, SCRIPT, "--samples", "1", *options.split()]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    refused = " ".join(re.findall(r"^refused .*\[(.*)\]$", run.stdout, re.MULTILINE)).split()
    assert [entry for entry in refused if not REFUSED.fullmatch(entry)] == []
    assert int(re.search(r": (\d+) passed", run.stdout)[1]) >= least
