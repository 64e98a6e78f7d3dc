"""Seeded sums of scaled products, on inputs whose rows span the whole exponent range of float32.

Each value is worked out in float64, with a bound on the error of the program as written. The
bound counts every rounding and underflow, and is infinite where the program may overflow. So a
result within it is as good as the program's own, wherever that is finite and accurate.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from random import Random

import numpy as np

import lumora as lm

FLOAT32 = np.finfo(np.float32)
EPS, TINY, LARGEST = float(FLOAT32.eps), float(FLOAT32.tiny), float(FLOAT32.max)
UNDERFLOW = 2.0**-139  # A number below this has fewer than 11 bits, and so is not accurate.
CONSTANTS = [0.25, 0.9, 3.0, 1000.0, 1e-20, 1e20]
FLUSHED_BELOW = ContextVar("the device takes a smaller number for zero", default=0.0)
SUMMED = 1  # Every value has three axes: rows, the summed axis, and columns.


@dataclass
class Bounded:
    tensor: lm.Tensor
    value: np.ndarray
    error: np.ndarray
    factors: tuple = ()  # If it is a product, the values of its factors.
    has_weights: bool = False  # One of those is at most 1, for a maximum was taken out of it.

    @property
    def leaves(self):
        return self.factors or (self.value,)


def rounded(tensor, value, error, size=None, underflow=UNDERFLOW, **product):
    size = np.abs(value) if size is None else size
    error = error + EPS * (size + error) + max(underflow, FLUSHED_BELOW.get())
    return Bounded(tensor, value, np.where(size + error < LARGEST, error, np.inf), **product)


def given(tensor, value):
    value = value.astype(np.float64)
    return Bounded(tensor, value, np.where(np.abs(value) < FLUSHED_BELOW.get(), np.abs(value), 0))


def flushes_subnormals(device):
    """WGSL and XLA allow it."""
    halved = lm.compile(lambda x, y: x * y, device=device)(np.float32([TINY]), np.float32([0.5]))
    return not np.asarray(halved).any()


def exact(value):
    value = np.float32(value)
    return Bounded(lm.asarray(value.item(), dtype=lm.float32), np.float64(value), np.float64(0))


def add(a, b):
    return rounded(a.tensor + b.tensor, a.value + b.value, a.error + b.error, underflow=0)


def multiply(a, b):
    error = a.error * np.abs(b.value) + b.error * np.abs(a.value) + a.error * b.error
    product = {"factors": a.leaves + b.leaves, "has_weights": a.has_weights or b.has_weights}
    return rounded(a.tensor * b.tensor, a.value * b.value, error, **product)


def divide(a, b):
    value, least = a.value / b.value, np.abs(b.value) - b.error
    error = np.where(least > 0, (a.error + np.abs(value) * b.error) / least, np.inf)
    return rounded(a.tensor / b.tensor, value, error, factors=a.leaves, has_weights=a.has_weights)


def magnitude(x):
    return Bounded(abs(x.tensor), np.abs(x.value), x.error)


def root(x):
    value = np.sqrt(x.value)
    return rounded(lm.sqrt(x.tensor), value, value - np.sqrt(x.value - x.error))


def masked(keep, x):
    value, error = (np.where(keep.value, y, 0) for y in (x.value, x.error))
    return Bounded(lm.where(keep.tensor, x.tensor, 0), value, error, x.leaves, x.has_weights)


def largest(x):
    value, error = (y.max(SUMMED, keepdims=True) for y in (x.value, x.error))
    return Bounded(x.tensor.max(axis=SUMMED, keepdims=True), value, error)


def total(x, axis=SUMMED):
    value, size, error = (y.sum(axis, keepdims=True) for y in (x.value, np.abs(x.value), x.error))
    error = error + x.value.shape[axis] * (EPS * size + FLUSHED_BELOW.get())
    # The one allowance: weights of at most 1 may meet their values before they are divided.
    for factor in x.leaves if x.has_weights else ():
        undivided = np.abs(np.broadcast_to(factor, x.value.shape)).sum(axis, keepdims=True)
        error = np.where(undivided < LARGEST, error, np.inf)
    return rounded(x.tensor.sum(axis=axis, keepdims=True), value, error, size, underflow=0)


def exponential_weights(x):
    """In one pass, a weight is rounded again each time that the maximum rises."""
    peak = largest(x)
    shifted = add(x, Bounded(-peak.tensor, -peak.value, peak.error))
    value = np.exp2(shifted.value)
    error = np.exp2(shifted.value + shifted.error) - value + 16 * EPS * value
    return rounded(lm.exp2(shifted.tensor), value, error, underflow=TINY, has_weights=True)


def over_largest(x):
    scaled = divide(x, largest(magnitude(x)))
    error = scaled.error + 16 * EPS * np.abs(scaled.value)
    return Bounded(scaled.tensor, scaled.value, error, has_weights=True)


class WideProgram:
    """It has the methods of a `RandomProgram`."""

    def __init__(self, seed):
        self.seed, self.rng = seed, Random(f"inputs {seed}")
        rows, columns = self.rng.choice([5, 16, 33]), self.rng.choice([1, 3, 16, 17])
        length = self.rng.choice([2, 7, 16, 64, 70, 300])
        shapes = [(rows, length, 1)] * 2 + [(1, length, columns), (1, length, 1)]
        shapes += [(rows, 1, 1), (1, 1, columns)]
        random = np.random.default_rng(seed)
        scores = random.standard_normal((rows, length, 1)) * 2 ** random.uniform(0, 7, (rows, 1, 1))
        keep = random.random((rows, length, 1)) < random.choice([0, 0.1, 0.7, 1], (rows, 1, 1))
        self.inputs = [*(self.array(random, shape) for shape in shapes), scores.astype("f4"), keep]
        self.dynamic = {"inputs": [{} for _ in self.inputs]}

    def array(self, random, shape):
        """Each row or column has an exponent of its own, and its elements lie near or far."""
        own = (shape[0], 1, shape[2])
        anywhere = random.uniform(-149, 128, own)
        usual = random.choice([-140, -126, -100, -64, -30, 0, 0, 0, 30, 64, 100, 126], own)
        centres = np.where(random.random(own) < 0.5, anywhere, usual)
        spread = random.uniform(-1, 1, shape) * random.choice([1, 1, 1, 20, 140], own)
        signs = random.choice(self.rng.choice([[1], [1], [1, -1], [1, 1, 0]]), shape)
        return (signs * np.minimum(np.exp2(centres + spread), LARGEST)).astype(np.float32)

    def __call__(self, inputs):
        self.rng = Random(f"steps {self.seed}")
        values = [given(*pair) for pair in zip(inputs, self.inputs, strict=True)]
        self.rows, self.others, self.scales = values[:2], values[2:4], values[4:6]
        self.scores, self.keep = values[6:]
        with np.errstate(all="ignore"):
            self.terms = []
            self.expected = [self.result() for _ in range(self.rng.choice([1, 1, 1, 2]))]
        return [x.tensor for x in self.expected]

    def result(self):
        x, pick = total(self.term()), self.rng.random()
        if pick < 0.1:
            return divide(exact(1), x)
        if pick < 0.2:
            return total(x, axis=0)
        if pick < 0.35:  # The same factors once more, in another order or outside the sum.
            return add(x, divide(total(self.rng.choice(self.terms)), self.scale(self.rows[0])))
        return x

    def term(self):
        x = self.factor()
        for _ in range(self.rng.randint(1, 3)):
            pick = self.rng.random()
            if pick < 0.3:
                x = self.rng.choice([multiply, divide])(x, self.scale(self.rng.choice(self.rows)))
            elif pick < 0.4:
                x = masked(self.keep, x)
            elif pick < 0.45:
                x = divide(x, self.rng.choice(self.others))
            else:
                other = self.rng.choice([x, self.factor(), *self.others, *self.others])
                x = multiply(*self.rng.sample([x, other], 2))
            self.terms.append(x)
        return x

    def factor(self):
        x, pick = self.rng.choice(self.rows), self.rng.random()
        if pick < 0.3:
            x = exponential_weights(self.rng.choice([self.scores, self.scores, x]))
            x = masked(self.keep, x) if self.rng.random() < 0.2 else x
            return divide(x, total(x)) if self.rng.random() < 0.7 else x
        if pick < 0.4:
            return over_largest(x)
        return self.rng.choice([multiply, divide, divide])(x, self.scale(x)) if pick < 0.9 else x

    def scale(self, x):
        """A value that does not vary along the summed axis."""
        pick = self.rng.random()
        if pick < 0.3:
            return self.rng.choice(self.scales)
        if pick < 0.5:
            return exact(self.rng.choice(CONSTANTS))
        if pick < 0.8:
            return total(self.rng.choice([x, magnitude(x)]))
        norm = root(add(total(multiply(x, x)), exact(self.rng.choice([0, 1e-6]))))
        return divide(exact(1), norm) if self.rng.random() < 0.3 else norm

    def check(self, device):
        token = FLUSHED_BELOW.set(TINY if flushes_subnormals(device) else 0.0)
        try:
            self.compare(lm.compile(self, device=device, search=0)(self.inputs))
        finally:
            FLUSHED_BELOW.reset(token)

    def compare(self, results):
        for number, (result, x) in enumerate(zip(results, self.expected, strict=True)):
            result = np.asarray(result).astype(np.float64)
            assert result.shape == x.value.shape
            with np.errstate(invalid="ignore"):
                bad = np.isfinite(x.error) & ~(np.abs(result - x.value) <= x.error)
            found = f"{result[bad][:4]} != {x.value[bad][:4]} +- {x.error[bad][:4]}"
            assert not bad.any(), f"seed {self.seed}, result {number}: {found}"

    def accurate_share(self):
        """The share of the results that the program as written gets right to three digits."""
        return np.mean([np.mean(x.error < 1e-3 * np.abs(x.value)) for x in self.expected])

    def traced(self):
        compiled = lm.compile(self, device="reference")
        self.compare(compiled(self.inputs))
        traced, call = compiled._prepare([self.inputs], {})
        return traced.graph, dict(zip(traced.graph.inputs, self.inputs, strict=True)), call.sizes
