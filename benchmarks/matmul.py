"""A float32 matrix product, written as a broadcast product and a sum, against NumPy's BLAS."""

import os
import sys

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

import harness
import lumora as lm


def product(a: lm.Tensor, b: lm.Tensor) -> lm.Tensor:
    return lm.sum(a[:, :, None] * b[None, :, :], axis=1)


def use_widest_blas() -> None:
    """OpenBLAS takes some processors with AVX-512 for ones without, and then runs at half speed."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]["found"]
    kernels = {library.get("architecture") for library in threadpool_info()}
    is_narrow = {"X86_V4", "AVX512_SKX"} & {*extensions} and {"Haswell", "Zen"} & kernels
    if is_narrow and "OPENBLAS_CORETYPE" not in os.environ:  # It is read once, at import.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"OPENBLAS_CORETYPE": "SkylakeX"})


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--size", type=harness.positive, default=1024, help="(default: 1024)")
    args = parser.parse_args()
    use_widest_blas()

    a, b = np.random.default_rng(0).standard_normal((2, args.size, args.size), np.float32)
    compiled = lm.compile(product, search=args.search, threads=args.threads)
    with threadpool_limits(args.threads, user_api="blas"):
        error = harness.require_agreement("matmul", compiled(a, b), a @ b)
        sides = {
            "Lumora": harness.repeated(lambda: np.asarray(compiled(a, b))),
            "NumPy": harness.repeated(lambda: a @ b),
        }
        seconds = harness.in_turns(sides, args.rounds)

    row: harness.Row = {
        "Size": args.size,
        **{f"{name}, GFLOP/s": 2 * args.size**3 / time / 1e9 for name, time in seconds.items()},
        "Ratio": seconds["NumPy"] / seconds["Lumora"],
        "Difference": error,
    }
    harness.publish({f"Matrix product in float32, against NumPy {np.__version__}": [row]}, args)


if __name__ == "__main__":
    main()
