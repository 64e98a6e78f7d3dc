"""Seeded random functions of a batch, of which some mix the rows and some do not.

A step picks its axes blindly, so it falls on the rows, on an axis merged with them, or on neither.
All values are integers, so that results can be compared exactly.
"""

from contextlib import suppress
from random import Random

import numpy as np

import lumora as lm
from lumora.errors import ShapeError
from lumora.graph.index import high

MAX_ROWS = 4
# Symbolic buckets, static ones, and both. A static bucket has to be proved without any symbol.
BUCKETS = [(), (1,), (1, 2), (1, 2, 3)]
STEPS = []


def step(function):
    STEPS.append(function)
    return function


def along(values, axis, rank):
    return lm.reshape(values, (-1, *[1] * (rank - axis - 1)))


def front(x, axis):
    return lm.moveaxis(x, axis, 0)


def part(x, axis, *ends):
    return x[(*[slice(None)] * axis, slice(*ends))]


@step
def transpose(rng, x, axis, rows):
    return lm.permute_dims(x, rng.sample(range(x.ndim), x.ndim))


@step
def merge(rng, x, axis, rows):
    return lm.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))


@step
def split(rng, x, axis, rows):
    sizes = rng.choice([(rows, -1), (-1, rows), (2, -1), (-1, 2), (2, rows, -1)])
    return lm.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


@step
def reduce(rng, x, axis, rows):
    total = rng.choice([lm.sum, lm.max, lm.argmax])(x, axis=axis, keepdims=True)
    return rng.choice([total, x - total])


@step
def cut(rng, x, axis, rows):
    half = x.shape[axis] // 2
    ends = [(1, None), (None, None, -1), (None, None, 2), (half,), (half, None), (rows,), (1,)]
    return part(x, axis, *rng.choice(ends))


@step
def shift(rng, x, axis, rows):
    width, size = rng.choice([1, rows, 2 * rows]), x.shape[axis]
    padded = lm.pad(x, [(width * (i == axis), 0) for i in range(x.ndim)])
    return part(padded, axis, size) if rng.random() < 0.7 else padded


@step
def window(rng, x, axis, rows):
    padded = lm.pad(x, [(int(i == axis), 0) for i in range(x.ndim)])
    return lm.sum(lm.sliding_window(padded, 2, axis), axis=-1)


@step
def join(rng, x, axis, rows):
    return rng.choice([lm.concat, lm.stack])([x, x * 3 + 1], axis=axis)


@step
def reorder(rng, x, axis, rows):
    function = rng.choice([lm.sort, lm.cumulative_sum, lambda x, axis: lm.roll(x, 1, axis=axis)])
    return function(x, axis=axis)


@step
def use_position(rng, x, axis, rows):
    positions = along(lm.arange(x.shape[axis]), axis, x.ndim)
    limit = rng.choice([1, 2, rows, x.shape[axis]])
    return rng.choice([x + positions, lm.where(positions < limit, x, 7), x + limit, x + rows // 3])


@step
def gather(rng, x, axis, rows):
    size = x.shape[axis]
    own = along(lm.arange(size), axis, x.ndim)
    index = rng.choice(
        [x % size, x % 2 % size, own, size - 1 - own, own - 1, own * 0, own + own - own]
    )
    return lm.take_along_axis(x, index, axis=axis)


@step
def gather_flat(rng, x, axis, rows):
    """A row's own offset into the flattened tensor, and an offset that may leave the row."""
    x = lm.reshape(front(x, axis), (x.shape[axis], -1))
    width = x.shape[1]
    start = lm.arange(x.shape[0])[:, None] * (width - rng.choice([0, 0, 1]))
    offset = rng.choice([x % width, x % width - 1, lm.arange(width), lm.argmax(x, axis=1)[:, None]])
    return lm.reshape(x, -1)[lm.astype(start + offset, rng.choice([lm.int32, lm.int64]))]


@step
def scatter(rng, x, axis, rows):
    x = front(x, axis)
    own, key = lm.arange(x.shape[0]), lm.sum(lm.reshape(x, (x.shape[0], -1)), axis=1)
    place = x.at[rng.choice([own, own, own - 1, key % x.shape[0], own * 0])]
    return rng.choice([place.set, place.add])(x * 2 + 1)


@step
def scan(rng, x, axis, rows):
    x = front(x, axis)
    bodies = [
        lambda total, row: (total + row, total),
        lambda total, row: (total, row * row),
        lambda total, row: (total.T.reshape(total.shape) + row, total),
        lambda total, row: (total + row, total + x[0]),
    ]
    last, stacked = lm.scan(rng.choice(bodies), lm.zeros_like(x[0]), x, reverse=rng.random() < 0.3)
    return rng.choice([stacked, stacked, last[None]])


@step
def add_fill(rng, x, axis, rows):
    """NumPy can make a table for the rows only in a bucket of one size."""
    size, step = x.shape[axis], rng.choice([0, 0, 1])
    table = np.arange(size) * step + 5 if isinstance(size, int) else lm.arange(size) * step + 5
    return x + along(table, axis, x.ndim)


class RandomBatchFunction:
    def __init__(self, seed):
        rng = Random(seed)
        self.dim = lm.Dim("rows", MAX_ROWS, rng.choice(BUCKETS))
        shape = (MAX_ROWS, *rng.choices([1, 2, 3, 4], k=rng.randint(1, 3)))
        self.example = np.random.default_rng(seed).integers(0, 50, shape)
        self.steps, self._rows_axis = [], 0
        for _ in range(rng.randint(1, 5)):
            self.steps.append((rng.choice(STEPS), rng.random()))
            if not self._traces():
                self.steps.pop()

    def __call__(self, x):
        return lm.reshape(front(self._apply_steps(x), self._rows_axis), (x.shape[0], -1))

    def _apply_steps(self, x):
        rows = x.shape[0]
        for function, seed in self.steps:
            rng = Random(seed)
            x = function(rng, x, rng.randrange(x.ndim), rows)
        return x

    def _traces(self):
        """Whether the steps suit any number of rows. It notes where the rows end up."""

        def run(x):
            rows, x = x.shape[0], self._apply_steps(x)
            axes = [i for i, n in enumerate(x.shape) if not isinstance(n, int) and n % rows == 0]
            if not axes or not 0 < high(x.size) < 2000 or x.ndim > 5:
                raise ShapeError("the result has no rows, or is too large")
            self._rows_axis = axes[0]
            return x

        dynamic = [{0: lm.Dim("rows", MAX_ROWS, ())}]
        with suppress(lm.LumoraError):
            lm.compile(run, dynamic=dynamic, device="reference").prepare(self.example)
            return True
        return False
