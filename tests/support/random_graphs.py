"""Seeded random programs, with their results worked out in NumPy as they are traced."""

import math
from random import Random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from support import tracked
from support.cases import DTYPES, FLOATS, HALVES, INTEGERS
from support.tracked import Tracked

import lumora as lm
from lumora.graph import walk
from lumora.graph.index import high

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 5, 7, 8, 11, 13, 16, 17, 31, 33, 64, 67, 70]
MOST_ELEMENTS, MOST_AXES, LARGEST = 20_000, 4, 1000
BINARY = [tracked.add, tracked.multiply, tracked.divide, tracked.remainder]
BINARY += [tracked.less, tracked.bitand]


class RandomProgram:
    """Call it, in a trace, on its `inputs`. It then knows its `expected` results."""

    def __init__(self, seed, steps=16):
        self.seed, self.steps = seed, steps
        self.rng = Random(f"inputs {seed}")
        sizes = [*self.rng.choices(SIZES, k=3), self.rng.choice([0, 1, 2, 3, 5, 7])]
        shapes = [self.shape(sizes) for _ in range(self.rng.randint(1, 3))]
        self.inputs = [self.array(shape, self.dtype()) for shape in shapes]
        varying = sizes[0] if self.rng.random() < 0.4 else None
        dim = lm.Dim("n", max(SIZES))
        marks = [{axis: dim for axis, n in enumerate(s) if n == varying} for s in shapes]
        self.dynamic = {"inputs": marks}

    def __call__(self, inputs):
        self.rng = Random(f"steps {self.seed}")
        self.pool = [Tracked(*pair) for pair in zip(inputs, self.inputs, strict=True)]
        with np.errstate(all="ignore"):
            while len(self.pool) < len(inputs) + self.steps:
                self.grow()
        # The results are the newest values that no other result is made from.
        self.expected, reached = [], set()
        for x in reversed(self.pool):
            if len(self.expected) < 4 and (x.tensor.node not in reached or self.chance(0.05)):
                self.expected.append(x)
                reached.update(walk([x.tensor.node]))
        return [x.tensor for x in self.expected]

    def check(self, device):
        self.compare(lm.compile(self, device=device, search=0, dynamic=self.dynamic)(self.inputs))

    def compare(self, results):
        for number, (result, expected) in enumerate(zip(results, self.expected, strict=True)):
            expected.assert_matches(result, f"seed {self.seed}, result {number}")

    def traced(self):
        """Its graph, the values of the graph's inputs, and its dynamic sizes."""
        compiled = lm.compile(self, device="reference", dynamic=self.dynamic)
        self.compare(compiled(self.inputs))
        traced, call = compiled._prepare([self.inputs], {})
        return traced.graph, dict(zip(traced.graph.inputs, self.inputs, strict=True)), call.sizes

    def nodes(self):
        return walk(x.tensor.node for x in self.expected)

    def grow(self):
        x = self.rng.choice(self.pool[-2:] if self.chance(0.7) else self.pool)
        (step,) = self.rng.choices(list(STEPS), list(STEPS.values()))
        y = step(self, x)
        if y is None or y.tensor.node is x.tensor.node:
            return
        small = y.value.size <= MOST_ELEMENTS and y.value.ndim <= MOST_AXES
        size = np.abs(y.value) if y.is_float else 0
        # A value with a loose bound would let any result pass, and a constant one says little.
        tame = np.all((size <= LARGEST) & (y.error <= 0.05 * (1 + size)))
        if small and tame and (len(np.unique(y.value)) > 1 or self.chance(0.25)):
            self.pool.append(y)

    def chance(self, probability):
        return self.rng.random() < probability

    def dtype(self):
        return lm.float32 if self.chance(0.4) else self.rng.choice(DTYPES)

    def shape(self, sizes):
        shape = self.rng.choices(sizes, k=self.rng.choice([0, 1, 2, 2, 2, 3, 3]))
        return shape if math.prod(shape) <= MOST_ELEMENTS else shape[1:]

    def array(self, shape, dtype):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        if dtype in INTEGERS and self.chance(0.3):
            return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        whole = rng.integers(-16, 17, shape)
        if dtype == lm.bool:
            return np.asarray(whole > 0)
        return np.asarray(whole / 8 if dtype in FLOATS else whole).astype(dtype)

    def weight(self, shape, dtype):
        array = self.array(shape, dtype)
        return Tracked(lm.asarray(array), array)

    def partner(self, shape, dtype):
        """A value that broadcasts to the symbolic `shape`: an earlier one, or a new weight."""
        fitting = [
            x
            for x in self.pool
            if x.tensor.ndim <= len(shape)
            and all(
                str(a) in ("1", str(b))
                for a, b in zip(x.tensor.shape[::-1], shape[::-1], strict=False)
            )
        ]
        if fitting and self.chance(0.6):
            found = tracked.cast(self.rng.choice(fitting), dtype)
            if found and (not found.is_float or np.all(np.abs(found.value) <= LARGEST)):
                return found
        sizes = [n if isinstance(n, int) and self.chance(0.8) else 1 for n in shape]
        return self.weight(sizes[self.chance(0.2) :], dtype)

    def axes(self, x):
        rank = x.value.ndim
        return tuple(self.rng.sample(range(rank), min(rank, self.rng.choice([1, 1, 1, 2, 3]))))

    def indices(self, x):
        """Indices of one shape for some leading axes, which repeat and count from both ends."""
        sizes = x.value.shape[: self.rng.randint(1, 2)]
        if not sizes or 0 in sizes:
            return None
        shape, found = self.shape([1, 2, 3, 7, 13])[:2], []
        for size, symbol in zip(sizes, x.tensor.shape, strict=False):
            if self.chance(0.4):
                raw = self.weight(shape, lm.int32)
                found.append(Tracked(raw.tensor % symbol, raw.value % size))
            else:
                dtype = self.rng.choice([lm.int16, lm.int32, lm.int64])
                values = [self.rng.randrange(-size, size) for _ in range(math.prod(shape))]
                array = np.array(values, dtype).reshape(shape)
                found.append(Tracked(lm.asarray(array), array))
        return tuple(i.tensor for i in found), tuple(i.value for i in found)


def number(x):
    return tracked.cast(x, lm.int32) if x.dtype == lm.bool else x


def as_float(x):
    """`None` for integers so large that rounding them would decide what follows."""
    x = x if x.is_float else tracked.cast(x, lm.float32)
    return x if np.all(np.abs(x.value) <= LARGEST) else None


def unary(p, x):
    x = as_float(x)
    return x and tracked.unary(p.rng.choice(["exp2", "log2", "sin", "sqrt"]), x)


def binary(p, x):
    x = number(x)
    operands = p.rng.sample([x, p.partner(x.tensor.shape, x.dtype)], 2)
    return p.rng.choice(BINARY)(*operands)


def select(p, x):
    shape = x.tensor.shape
    return tracked.select(p.partner(shape, lm.bool), x, p.partner(shape, x.dtype))


def cast(p, x):
    return tracked.cast(x, p.dtype())


def bitcast(p, x):
    if x.is_float:  # The sign of a zero may hang on the order of a sum.
        x = tracked.positive(x) if np.any(x.value == 0) else x
    if x.dtype == lm.bool or not x.is_exact:
        return None
    dtype = p.rng.choice([t for t in INTEGERS if t.itemsize == x.dtype.itemsize])
    return Tracked(lm.bitcast(x.tensor, dtype), x.value.astype(x.dtype).view(dtype))


def reduce(p, x):
    reduction = p.rng.choice([tracked.total, tracked.largest, tracked.product])
    return reduction(number(x), p.axes(x), keepdims=p.chance(0.3))


def reduce_and_read_back(p, x):
    x = number(x)
    statistic = p.rng.choice([tracked.total, tracked.largest])(x, p.axes(x), keepdims=True)
    return statistic and p.rng.choice(BINARY[:3])(x, statistic)


def softmax(p, x):
    """The pattern that the rewrite rules make one pass of."""
    x, axes = as_float(tracked.cast(x, lm.float32)), p.axes(x)
    if x is None or (top := tracked.largest(x, axes, keepdims=True)) is None:
        return None
    weights = tracked.unary(
        "exp2", tracked.add(x, tracked.multiply(top, tracked.constant(-1, x.dtype)))
    )
    # In one pass each term is rescaled whenever the maximum rises, and rounded each time.
    rises = math.prod(x.value.shape[axis] for axis in axes)
    weights = tracked.rounded(weights.tensor, weights.value, weights.error, ulps=min(rises, 64))
    return tracked.total(tracked.multiply(weights, p.partner(x.tensor.shape, x.dtype)), axes)


def contract(p, x):
    if x.value.ndim == 0:
        return None
    x = tracked.cast(x, lm.float32) if x.dtype in HALVES else number(x)
    if p.chance(0.3) and x.value.ndim > 1:
        other = x.moved(x.tensor.mT[..., None, :, :], lambda y: y.mT[..., None, :, :])
    else:
        inner = x.tensor.shape[-1]
        stored = p.rng.choice([x.dtype, lm.bfloat16 if x.is_float else lm.int8])
        other = p.weight([high(inner), p.rng.choice(SIZES)], stored)
        other = other.moved(other.tensor[:inner], lambda y: y[: x.value.shape[-1]])
        other = tracked.cast(other, x.dtype)
    if x.value.size * other.value.shape[-1] > 20 * MOST_ELEMENTS:
        return None
    terms = tracked.multiply(x.moved(x.tensor[..., None], lambda y: y[..., None]), other)
    return tracked.total(terms, (terms.value.ndim - 2,))


def reshape(p, x):
    shape, symbols = list(x.value.shape), list(x.tensor.shape)
    axis = p.rng.randint(0, len(shape))
    merged, symbol = math.prod(shape[axis : axis + 2]), math.prod(symbols[axis : axis + 2])
    factor = p.rng.choice([n for n in range(1, 9) if str(symbol % n) == "0"])
    shape[axis : axis + 2] = [merged // factor, factor][: 1 + (factor > 1)]
    symbols[axis : axis + 2] = [symbol // factor, factor][: 1 + (factor > 1)]
    return x.moved(x.tensor.reshape(symbols), lambda y: y.reshape(shape))


def permute(p, x):
    order = p.rng.sample(range(x.value.ndim), x.value.ndim)
    return x.moved(lm.permute_dims(x.tensor, order), lambda y: y.transpose(order))


def broadcast(p, x):
    axis, size = p.rng.randint(0, x.value.ndim), p.rng.choice([0, *SIZES])

    def stretch(xp, y):
        return xp.broadcast_to(xp.expand_dims(y, axis), (*y.shape[:axis], size, *y.shape[axis:]))

    return x.moved(stretch(lm, x.tensor), lambda y: stretch(np, y))


def slice_(p, x):
    def one(size):
        start, stop = p.rng.randint(0, size // 3), size - p.rng.randint(0, size // 3)
        part = slice(start, stop - size or None, p.rng.choice([1, 1, 2, 3]))
        return p.rng.choice([part, part, slice(None), slice(None, None, -p.rng.randint(1, 2))])

    subscript = tuple(map(one, x.value.shape))
    return x.moved(x.tensor[subscript], lambda y: y[subscript])


def pad(p, x):
    if x.value.ndim == 0:
        return None
    widths = [p.rng.choices([0, 0, 1, 3], k=2) for _ in x.value.shape]
    fill = p.rng.randint(0, 1)
    value = np.pad(x.value, widths, constant_values=fill)
    return Tracked(lm.pad(x.tensor, widths, constant_values=fill), value, np.pad(x.error, widths))


def window(p, x):
    size, step, dilation = (p.rng.randint(1, most) for most in (4, 3, 2))
    span = (size - 1) * dilation + 1
    if not (axes := [axis for axis, n in enumerate(x.value.shape) if n >= span]):
        return None
    axis = p.rng.choice(axes)
    every = (*[slice(None)] * axis, slice(None, None, step), ..., slice(None, None, dilation))
    tensor = lm.sliding_window(x.tensor, size, axis, step=step, dilation=dilation)
    return x.moved(tensor, lambda y: sliding_window_view(y, span, axis)[every])


def positions(p, x):
    if x.value.ndim == 0:
        return None
    x, start = number(x), p.rng.randint(-3, 3)
    tensor = lm.arange(start, start + x.tensor.shape[-1])
    counts = Tracked(tensor, np.arange(start, start + x.value.shape[-1]))
    return p.rng.choice(BINARY)(x, tracked.cast(counts, x.dtype))


def gather(p, x):
    found = p.indices(x)
    return found and x.moved(x.tensor[found[0]], lambda y: y[found[1]])


def scatter(p, x):
    if (found := p.indices(x)) is None:
        return None
    tensors, arrays = found
    new = p.partner(x.tensor[tensors].shape, x.dtype)

    def update(base, values, adds):
        base = base.copy()
        values = np.broadcast_to(values, base[arrays].shape)
        for at in np.ndindex(arrays[0].shape):
            place = tuple(index[at] for index in arrays)
            base[place] = base[place] + values[at] if adds else values[at]
        return base

    adds = x.dtype != lm.bool and p.chance(0.5)
    value, error = update(x.value, new.value, adds), update(x.error, new.error, adds)
    if not adds:
        return Tracked(x.tensor.at[tensors].set(new.tensor), value, error)
    size, ulps = update(np.abs(x.value), np.abs(new.value), True), arrays[0].size
    tensor, ulps = x.tensor.at[tensors].add(new.tensor), 1 if x.dtype in HALVES else ulps
    return tracked.rounded(tensor, value, error, ulps, size, [x.value, new.value])


def scan(p, x):
    if x.value.ndim == 0 or len(x.value) > max(SIZES):
        return None
    x, reverse = number(x), p.chance(0.5)
    shape, inner = x.tensor.shape[1:], x.value.shape[1:]
    captured, decay = p.partner(shape, x.dtype), tracked.constant(0.5 if x.is_float else 3, x.dtype)

    def step(carry, row):
        new = carry * decay.tensor + row * captured.tensor
        return new, new

    start = lm.zeros(shape, x.dtype)
    last, stacked = lm.scan(step, start, x.tensor, reverse=reverse)
    carry = Tracked(start, np.zeros(inner))
    values, errors = np.empty_like(x.value), np.empty_like(x.error)
    for i in reversed(range(len(values))) if reverse else range(len(values)):
        row = Tracked(start, x.value[i], x.error[i])
        carry = tracked.add(tracked.multiply(carry, decay), tracked.multiply(row, captured))
        values[i], errors[i] = carry.value, carry.error
    return (
        Tracked(last, carry.value, carry.error)
        if p.chance(0.3)
        else Tracked(stacked, values, errors)
    )


STEPS = {binary: 12, unary: 4, cast: 4, reduce: 3, contract: 3, reduce_and_read_back: 2}
STEPS |= dict.fromkeys([select, reshape, permute, slice_, gather, scatter, window], 2)
STEPS |= dict.fromkeys([bitcast, softmax, broadcast, pad, positions, scan], 1)
