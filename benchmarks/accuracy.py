"""The largest error of each compiled function, against NumPy or PyTorch in float64.

It is a sample, not every float. Half of the arguments are spread evenly over all bit patterns. A
quarter lie between 1/16 and 1,024 in size, and a quarter cluster around zeros, poles, overflow
thresholds and the points where a formula changes. A result below the smallest normal float counts
as that size, and an overflow as the largest float. docs/accuracy.md has a summary.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

import lumora as lm

Array: TypeAlias = np.ndarray[Any, Any]


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Array], Array]:
    return lambda x: function(torch.from_numpy(x)).numpy()


def _sigmoid(x: Array) -> Array:
    """In extended precision, whose exponential does not overflow where the result is small."""
    return 1 / (1 + np.exp(-x.astype(np.longdouble)))


def _digamma(x: Array) -> Array:
    """PyTorch's own reflection loses digits next to the poles."""
    right = _from_torch(torch.digamma)(np.where(x < 0, 1 - x, x))
    reflected = np.where(
        x == np.round(x), np.nan, right - np.pi / np.tan(np.pi * (x - np.round(x)))
    )
    return np.where(x < 0, reflected, right)


_ROOTS_AND_LOGS = ["sqrt", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"]
_CIRCULAR = ["sin", "cos", "tan", "asin", "acos", "atan"]
_HYPERBOLIC = ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
_SPECIAL = ["erf", "erfc", "erfinv"]
UNARY: dict[str, Callable[..., Array]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: getattr(np, name) for name in _ROOTS_AND_LOGS + _CIRCULAR + _HYPERBOLIC},
    **{name: _from_torch(getattr(torch, name)) for name in _SPECIAL},
    # PyTorch's overflows a little early. That far out, Stirling's first term is all there is.
    "lgamma": lambda x: np.where(x > 1e300, x * (np.log(x) - 1), _from_torch(torch.lgamma)(x)),
    "digamma": _digamma,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "round")},
}
BINARY: dict[str, Callable[..., Array]] = {
    **{
        name: getattr(np, name)
        for name in ("pow", "atan2", "hypot", "logaddexp", "remainder", "fmod")
    },
    "floor_divide": np.floor_divide,
}
# Near a zero these are judged by their absolute error: results below this size count as this size.
FLOORS = {
    lm.float32: {"cos": 0.1, "logaddexp": 1e-9},
    lm.float64: {"cos": 0.1, "lgamma": 0.1, "digamma": 0.1, "logaddexp": 0.1},
}
# Zeros, poles, ends of domains, and where a formula changes or a result leaves the range.
_LANDMARKS = [0.35, 0.5, 1, 1.4616321, 2, 2.4570247, 2.7476826, 3.1435809, 3.92, 9.19, 10, 26.5]
_LANDMARKS += [np.pi / 2, np.pi, 87.33655, 88.72284, 89.41599, 91.85, 709.7827, 710.4758, 2**28]


def _bit_patterns(dtype: np.dtype[Any], count: int, rng: np.random.Generator) -> Array:
    """One at random from each of `count` equal ranges of all bit patterns."""
    width = 2 ** (8 * dtype.itemsize) // count
    bits = np.arange(count, dtype=np.uint64) * width + rng.integers(width, size=count, dtype="u8")
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def arguments(dtype: np.dtype[Any], count: int, rng: np.random.Generator) -> Array:
    """Half from all bit patterns, a quarter of moderate size, a quarter close to landmarks."""
    quarter, signs = count // 4, rng.choice([-1, 1], count // 4)
    moderate = signs * 2 ** rng.uniform(-4, 10, quarter)
    distance = rng.uniform(-1, 1, quarter) * 2 ** -rng.uniform(3, np.finfo(dtype).nmant, quarter)
    close = signs * rng.choice(_LANDMARKS, quarter) * (1 + distance)
    return np.concatenate(
        [_bit_patterns(dtype, count - 2 * quarter, rng), moderate, close], dtype=dtype
    )


def _partners(name: str, x: Array, rng: np.random.Generator) -> Array:
    """Half are unrelated to `x`. The others are the hard ones for this function."""
    wide, most = x.astype(np.float64), np.finfo(x.dtype).maxexp
    if name == "pow":  # Results all over the range, and whole exponents for negative bases.
        hard = rng.uniform(-1.1 * most, most, x.size) / np.log2(np.abs(wide))
        hard = np.where(x < 0, np.round(hard), hard)
    elif name == "logaddexp":  # Results near zero.
        hard = np.log(-np.expm1(wide)) * (1 + rng.normal(0, 1e-4, x.size))
    else:
        hard = wide * rng.standard_normal(x.size)
    return np.where(rng.random(x.size) < 0.5, rng.permutation(x), hard.astype(x.dtype))


def errors(found: Array, exact: Array, floor: float = 0) -> Array:
    """Relative errors. A subnormal result counts as the smallest normal one."""
    info = np.finfo(found.dtype)
    agree = (found == exact) | (np.isnan(found) & np.isnan(exact))
    # An overflow counts as the largest float, so that the last roundings may go either way.
    a, b = (np.clip(x.astype(np.float64), info.min, info.max) for x in (found, exact))
    relative = np.abs(a - b) / np.maximum(np.abs(b), max(floor, float(info.tiny)))
    return np.where(agree, 0, np.nan_to_num(relative, nan=np.inf))


def measure(
    names: list[str], dtype: np.dtype[Any], count: int, device: str, seed: int = 0
) -> Iterator[tuple[str, float, list[float]]]:
    """Each function's largest error over `count` points, and the arguments that gave it."""
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        x = arguments(dtype, count, rng)
        for name in names:
            given = [x] if name in UNARY else [x, _partners(name, x, rng)]
            exact = (UNARY | BINARY)[name](*(a.astype(np.float64) for a in given))
            found = lm.compile(getattr(lm, name), device=device, search=0, threads=1)(*given)
            missed = errors(np.asarray(found), exact, FLOORS[dtype].get(name, 0))
            yield name, float(missed.max()), [a[missed.argmax()] for a in given]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*UNARY, *BINARY])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--points", type=int, default=1 << 23)
    options = parser.parse_args()
    singles = measure(options.names, lm.float32, options.points, options.device)
    doubles = measure(options.names, lm.float64, options.points // 8, options.device)
    print("| Function | float32 | At | float64 |\n|---|---|---|---|")
    for (name, single, worst), (_, double, _) in zip(singles, doubles, strict=True):
        at = ", ".join(f"{value:.7g}" for value in worst) if single else ""
        print(f"| `{name}` | {single:.2g} | {at} | {double:.2g} |", flush=True)


if __name__ == "__main__":
    main()
