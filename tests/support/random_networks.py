"""Small random convolutional networks of awkward sizes, for Lumora and for PyTorch in float64."""

import random

import numpy as np
import torch
from torch.nn import functional

import lumora as lm

CHANNELS = (3, 5, 12, 16, 20, 32)


class RandomNetwork:
    def __init__(self, seed, depth=4):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.rank = self.rng.choice([1, 2, 2, 2, 3])
        longest = {1: 70, 2: 21, 3: 9}[self.rank]
        space = [self.rng.randint(longest // 2, longest) for _ in range(self.rank)]
        self.input = self.normal(self.rng.randint(1, 2), self.rng.choice(CHANNELS), *space)
        self.layers, x = [], torch.tensor(self.input, dtype=torch.float64)
        kinds = [self.conv, self.conv, self.depthwise, self.pool, self.concat, self.residual]
        for kind in [self.conv, *self.rng.choices([*kinds, self.transposed], k=depth - 1)]:
            layer, x = kind(x)
            self.layers.append(layer)
        self.expected = x.numpy()

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def normal(self, *shape):
        return self.numbers.standard_normal(shape, dtype=np.float32)

    def conv(self, x, groups=1, outputs=None, keeps_size=False):
        outputs, size = outputs or self.rng.choice(CHANNELS), self.rng.choice([1, 3, 3, 5])
        stride, dilation = (
            1 if keeps_size else self.rng.choice([1, 1, 2]),
            self.rng.choice([1, 1, 2]),
        )
        settings = {"stride": stride, "dilation": dilation, "padding": size // 2 * dilation}
        weight = self.normal(outputs, x.shape[1] // groups, *[size] * self.rank)
        weight, bias = weight / np.float32(np.sqrt(weight[0].size)), self.normal(outputs)
        theirs = getattr(functional, f"conv{self.rank}d")
        doubles = (torch.tensor(w, dtype=torch.float64) for w in (weight, bias))
        y = functional.leaky_relu(theirs(x, *doubles, groups=groups, **settings), 0.5)

        def layer(x):
            y = lm.conv(x, weight, bias, groups=groups, **settings)
            return lm.where(y < 0, 0.5 * y, y)

        return layer, y

    def depthwise(self, x):
        groups = self.rng.choice([n for n in (x.shape[1], 4) if x.shape[1] % n == 0])
        return self.conv(x, groups=groups, outputs=x.shape[1])

    def transposed(self, x):
        weight = self.normal(x.shape[1], self.rng.choice(CHANNELS), *[4] * self.rank) / 8
        theirs = getattr(functional, f"conv_transpose{self.rank}d")
        y = theirs(x, torch.tensor(weight, dtype=torch.float64), stride=2, padding=1)
        return lambda x: lm.conv_transpose(x, weight, stride=2, padding=1), y

    def pool(self, x):
        kind, stride = self.rng.choice(["max", "avg"]), self.rng.randint(1, 3)
        if min(x.shape[2:]) < 3:
            return self.conv(x)
        y = getattr(functional, f"{kind}_pool{self.rank}d")(x, 3, stride, 1)
        return lambda x: getattr(lm, f"{kind}_pool")(x, 3, stride=stride, padding=1), y

    def concat(self, x):
        branch, y = self.conv(x, keeps_size=True)
        return lambda x: lm.concat([x, branch(x)], axis=1), torch.cat([x, y], dim=1)

    def residual(self, x):
        branch, y = self.conv(x, outputs=x.shape[1], keeps_size=True)
        return lambda x: x + branch(x), x + y

    def check(self, **options):
        compiled = lm.compile(lambda x: self(x), **options)
        error = np.linalg.norm(np.asarray(compiled(self.input)) - self.expected)
        assert error <= 2e-6 * np.linalg.norm(self.expected)
        return compiled.report(self.input)
