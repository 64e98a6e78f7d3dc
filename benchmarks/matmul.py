"""A float32 matrix product, written as a broadcast product and a sum, against NumPy's BLAS."""

import numpy as np
from threadpoolctl import threadpool_limits

import harness
import lumora as lm


def product(a: lm.Tensor, b: lm.Tensor) -> lm.Tensor:
    return lm.sum(a[:, :, None] * b[None, :, :], axis=1)


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("--size", type=harness.positive, default=1024, help="(default: 1024)")
    args = parser.parse_args()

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
