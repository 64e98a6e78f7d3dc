"""Random mixtures of products, views and constants give what they gave before folding."""

import random

import numpy as np
import pytest

import lumora as lm
from lumora import graph

SEEDS = range(60)


class RandomProgram:
    def __init__(self, seed):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)

    def __call__(self, x):
        earlier = [x]
        for _ in range(self.random.randint(3, 9)):
            step = self.random.choices([self.product, self.affine, self.view], [2, 5, 3])[0]
            earlier.append(step(earlier[-1]))
        return earlier[-1], self.random.choice(earlier + [x] * 10)

    def constant(self, shape):
        weight = lm.asarray(self.values.uniform(0.5, 1.5, shape))
        return self.random.choice(
            [
                lambda: weight,
                lambda: lm.flip(weight) if shape else weight,
                lambda: lm.sqrt(weight + 1),
                lambda: weight * self.constant(shape[-1:]),
                lambda: lm.asarray(self.values.uniform(0.5, 1, (*shape, 2))).sum(axis=-1),
                lambda: lm.asarray(self.values.uniform(0.5, 1, shape[::-1])).transpose(),
                lambda: lm.full(shape, 2.0, dtype=lm.float64),
            ]
        )()

    def product(self, x):
        return x @ self.constant((x.shape[-1], self.random.choice([1, 2, 4, 6])))

    def affine(self, x):
        shape = tuple(self.random.choice([1, size]) for size in x.shape)
        constant = self.constant(shape[self.random.randint(0, x.ndim) :])
        if self.random.random() < 0.3:
            return self.random.choice([lm.subtract, lm.multiply])(constant, x)
        return self.random.choice([lm.add, lm.subtract, lm.multiply, lm.divide])(x, constant)

    def view(self, x):
        axis = self.random.randrange(x.ndim)
        return self.random.choice(
            [
                lambda: lm.moveaxis(x, axis, 0),
                lambda: x.reshape(-1, x.shape[-1]),
                lambda: x.reshape(x.shape[::-1]),
                lambda: x.reshape(x.shape[0], -1, 2) if x.shape[-1] == 4 and x.ndim > 1 else x,
                lambda: lm.flip(x, axis=axis),
                lambda: x[::2],
                lambda: lm.pad(x, 1, constant_values=self.random.choice([0, 1])),
                lambda: lm.take(x, np.array([0, -1, 0]), axis=axis),
                lambda: lm.concat([self.product(x), self.product(x)], axis=-1),
            ]
        )()


@pytest.mark.parametrize("in_scan", [False, True])
def test_folding_keeps_the_results(fold, in_scan):
    xs, changed = np.random.default_rng(0).uniform(-1, 1, (2, 4, 4)), 0
    for seed in SEEDS:
        program = RandomProgram(seed)

        def scanned(xs, program=program):
            return lm.scan(lambda _, x: (None, program(x)), None, xs)[1]

        folded = fold(scanned if in_scan else program, xs)
        before, after = (
            graph.interpret(g.outputs, {g.inputs[0]: xs}, {}) for g in (folded.traced, folded.graph)
        )
        for found, expected in zip(after, before, strict=True):
            np.testing.assert_allclose(found, expected, 1e-9, 1e-9, err_msg=str(seed), strict=True)
        changed += not folded.is_unchanged
    assert changed > len(SEEDS) / 2
