"""The random programs that `fit_cost_model.py` times. None of them comes from the suite."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

import lumora as lm

Program = tuple[Callable[..., Any], list[np.ndarray]]
CHANNELS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
SIDES = (7, 10, 14, 19, 28, 40, 56, 75, 112)
WIDTHS = (20, 48, 64, 100, 192, 300, 512, 768, 1000, 2048)
MAX_PRODUCTS, MAX_ELEMENTS = 1.5e8, 1.5e6  # A few milliseconds, so that many can be timed.


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def convolution(inputs: int, outputs: int, size: int, **settings: int) -> Callable[[Any], Any]:
    weight = normal(outputs, inputs // settings.get("groups", 1), size, size)
    return lambda x: lm.relu(lm.conv(x, weight, normal(outputs), padding=size // 2, **settings))


def image(rng: random.Random, products_per_pair: int) -> tuple[int, int, np.ndarray]:
    """Input and output channels, and an input that is not too much work with them."""
    while True:
        side, (inputs, outputs) = rng.choice(SIDES), rng.choices(CHANNELS, k=2)
        products = side**2 * inputs * outputs * products_per_pair
        fits = side**2 * max(inputs, outputs) <= MAX_ELEMENTS
        if fits and MAX_PRODUCTS / 20 <= products <= MAX_PRODUCTS:
            return inputs, outputs, normal(1, inputs, side, side)


def bottleneck(rng: random.Random) -> Program:
    inputs, middle, x = image(rng, 6)
    second = convolution(middle, middle // 2, 3, stride=rng.choice([1, 1, 2]))
    first, third = convolution(inputs, middle, 1), convolution(middle // 2, inputs, 1)
    return lambda x: third(second(first(x))), [x]


def separable(rng: random.Random) -> Program:
    inputs, middle, x = image(rng, 3)
    second = convolution(
        middle, middle, rng.choice([3, 3, 5]), stride=rng.choice([1, 2]), groups=middle
    )
    first, third = convolution(inputs, middle, 1), convolution(middle, inputs, 1)
    return lambda x: third(second(first(x))), [x]


def pooled(rng: random.Random) -> Program:
    inputs, outputs, x = image(rng, 9)
    layer, pool = convolution(inputs, outputs, 3), rng.choice([lm.max_pool, lm.avg_pool])
    size, stride = rng.choice([(2, 2), (3, 2), (3, 1)])
    return lambda x: pool(layer(x), size, stride=stride, padding=size % 2), [x]


def product(rng: random.Random) -> Program:
    while True:
        rows, (depth, columns) = rng.choice([1, 4, 30, *WIDTHS]), rng.choices(WIDTHS, k=2)
        if MAX_PRODUCTS / 300 <= rows * depth * columns <= MAX_PRODUCTS:
            break
    x, weight, activation = (
        normal(rows, depth),
        normal(columns, depth),
        rng.choice([lm.relu, lm.silu]),
    )
    functions = [
        (lambda x: activation(x @ lm.asarray(weight).mT), [x]),
        (lambda x, w: x @ w.mT, [x, weight]),
        (lambda x, w: x @ w, [x, weight.T.copy()]),
        (lambda x, w: x.mT @ w, [x.T.copy(), weight.T.copy()]),
    ]
    return rng.choice(functions)


def reduction(rng: random.Random) -> Program:
    inner, middle = rng.choice([7, 12, *WIDTHS]), rng.choice(WIDTHS)
    x = normal(max(int(MAX_ELEMENTS * rng.uniform(0.1, 1)) // (inner * middle), 1), middle, inner)
    function: Any = rng.choice([lm.softmax, lm.layer_norm, lm.sum, lm.max, lm.rms_norm])
    axis = rng.choice([1, 2])
    return lambda x: function(x, axis=axis), [x]


def rearrangement(rng: random.Random) -> Program:
    x = normal(rng.choice(CHANNELS[:4]), *rng.choices(SIDES[3:], k=2))
    order, function = rng.sample(range(3), 3), rng.choice([lm.relu, lm.tanh, lm.gelu])
    return lambda x: function(x.transpose(order)), [x]


def attention(rng: random.Random) -> Program:
    heads, length, width = rng.choice([2, 6]), rng.choice([50, 128, 300]), rng.choice([32, 64])
    return lambda q, k, v: lm.softmax(q @ k.mT) @ v, [normal(heads, length, width)] * 3


def first_layer(rng: random.Random) -> Program:
    size, stride, side = rng.choice([3, 5, 7]), rng.choice([1, 2]), rng.choice(SIDES[-3:])
    layer = convolution(3, rng.choice(CHANNELS[:5]), size, stride=stride)
    return layer, [normal(rng.choice([1, 2]), 3, side, side)]


def sequence(rng: random.Random) -> Program:
    (inputs, outputs), size = rng.choices(CHANNELS[:6], k=2), rng.choice([3, 5])
    weight, settings = normal(outputs, inputs, size), {rng.choice(["stride", "dilation"]): 2}
    x = normal(1, inputs, rng.choice(WIDTHS[-4:]) + 1)
    return lambda x: lm.gelu(lm.conv(x, weight, padding=2, **settings)), [x]


def resized(rng: random.Random) -> Program:
    x, mode = normal(1, rng.choice(CHANNELS[:3]), 40, 56), rng.choice(["nearest", "linear"])
    size = rng.choices(SIDES[-3:], k=2)
    return lambda x: lm.resize(x, size, mode=mode), [x]


KINDS = (bottleneck, separable, pooled, product, reduction, product, rearrangement, separable)
KINDS += (product, reduction, attention, first_layer, sequence, resized, pooled)


def random_program(seed: int) -> Program:
    return KINDS[seed % len(KINDS)](random.Random(seed))
