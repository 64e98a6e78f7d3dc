"""ONNX's own node tests: how many pass, how many are refused and why, and which are wrong.

python benchmarks/onnx_nodes.py --device cpu

Ten cases expect the very numbers that NumPy draws, which ONNX does not ask of a runtime.
They are left out here, and the test suite checks those operators' distributions. So are two
inverse DFTs that expect NumPy's rounding error of 2e-7, to within 1e-7, where the result is 0.
"""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from lumora.onnx import Backend, UnsupportedError

_LEFT_OUT = re.compile(
    r"test_(bernoulli|training_dropout(_default)?(_mask)?$|dft_inverse(_opset19)?$)"
)


def cases() -> list[Any]:
    with warnings.catch_warnings():  # Some expected values overflow on purpose.
        warnings.simplefilter("ignore")
        found = [case for case in collect_testcases(None) if not _LEFT_OUT.match(case.name)]
    return sorted(found, key=lambda case: case.name)


def _arrays(items: Any) -> list[Any]:
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in items]


def _flat(items: Any) -> list[Any]:
    """Replaces each sequence by its length and items, since the runner fails on one of scalars."""
    groups = [[np.array(len(x)), *x] if isinstance(x, list) else [x] for x in items]
    return [x for group in groups for x in group]


def check(case: Any, device: str) -> list[tuple[Any, Any]]:
    """Runs a case and compares as ONNX's runner does. Returns (found, expected) for each output."""
    prepared, pairs = Backend.prepare(case.model, device, search=0, threads=1), []
    for inputs, outputs in case.data_sets:
        found, expected = _flat(prepared.run(_arrays(inputs))), _flat(_arrays(outputs))
        Runner.assert_similar_outputs(expected, found, case.rtol, case.atol)
        pairs += zip(found, expected, strict=True)
    return pairs


def outcomes(
    chosen: list[Any], device: str, check: Callable[[Any, str], Any] = check
) -> tuple[int, dict[str, list[str]], dict[str, str]]:
    """The number that pass, the names refused for each reason, and what is wrong with the rest."""
    passed, refused, wrong = 0, defaultdict(list), {}
    for case in chosen:
        try:
            check(case, device)
            passed += 1
        except UnsupportedError as error:
            refused[str(error)].append(case.name)
        except Exception as error:
            wrong[case.name] = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return passed, refused, wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a pattern for the tests' names")
    options = parser.parse_args()
    chosen = [case for case in cases() if re.search(options.only, case.name)]
    passed, refused, wrong = outcomes(chosen, options.device)
    for reason, names in sorted(refused.items()):
        print(f"refused {len(names):3}  {reason}")
    for name, problem in wrong.items():
        print(f"WRONG {name}: {problem[:300]}")
    counts = f"{passed} passed, {sum(map(len, refused.values()))} refused, {len(wrong)} wrong"
    print(f"onnx {onnx.__version__} on {options.device}: {counts}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
