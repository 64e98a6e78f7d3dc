"""Random programs of the kinds that the laws rewrite, on inputs of ordinary and extreme sizes."""

from functools import partial
from random import Random

import numpy as np
from support import law_programs as laws

import lumora as lm
from lumora.errors import BoundsError

TOLERANCE = 1e-4  # Wherever NumPy's float32 is a hundred times nearer than that.


class AlgebraProgram:
    """Calling it with Lumora or NumPy draws the same steps from its seed."""

    def __init__(self, seed):
        self.seed, self.arrays = seed, None
        self.scales = Random(f"scales {seed}")
        self.spread = self.scales.choice([0, 0, 0, 12, 30])  # Of the inputs' decimal exponents.
        self.inputs = []
        with np.errstate(all="ignore"):
            plain = self(np)
        self.expected = laws.in_float64(self, self.inputs)
        is_finite = np.isfinite(self.expected).all() and np.isfinite(plain).all()
        self.is_accurate = is_finite and laws.distance(plain, self.expected) < TOLERANCE / 100

    def __call__(self, xp, *arrays):
        self.xp, self.rng, self.arrays = xp, Random(self.seed), iter(arrays) if arrays else None
        return self.rng.choice([self.chain, self.masked, self.masked, self.image])()

    def operand(self, *shape, may_be_weight=True, is_scaled=True):
        seed = self.rng.randrange(1000)
        if may_be_weight and self.rng.random() < 0.4:
            return self.xp.asarray(laws.normal(*shape, seed=seed))
        if self.arrays:
            return next(self.arrays)
        scale = 10 ** self.scales.uniform(-self.spread, self.spread) if is_scaled else 1
        self.inputs.append(laws.normal(*shape, seed=seed) * np.float32(scale))
        return self.inputs[-1]

    def size(self):
        return self.rng.choice([1, 2, 3, 7, 16, 20, 33])

    def chain(self):
        xp, rng = self.xp, self.rng
        rows = rng.choice([self.size(), self.size(), 260])
        x = self.operand(rng.choice([1, 2, 6]), rows, self.size(), may_be_weight=False)
        for _ in range(rng.randint(2, 6)):
            pick, (batch, rows, columns) = rng.random(), x.shape
            if pick < 0.3:
                x = x @ self.operand(columns, self.size())
            elif pick < 0.45:
                x = self.operand(batch, self.size(), rows) @ x
            elif pick < 0.55:
                x = x + self.operand(columns)
            elif pick < 0.65:
                x = x * self.operand(rows, 1) / -3
            elif pick < 0.75:
                x = rng.choice([xp.sum, xp.mean])(x, axis=rng.randrange(3), keepdims=True)
            elif pick < 0.85:
                x = rng.choice([x.mT, x[:, ::-1], x[..., ::2], xp.reshape(x, (1, -1, columns))])
            else:
                x = x @ x.mT if pick < 0.93 else xp.concat([x, x[:, :1]], axis=1)
        return x

    def masked(self):
        xp, rng, length = self.xp, self.rng, self.rng.choice([64, 65, 97, 128, 300])
        heads, width = rng.choice([1, 2]), rng.choice([1, 4])
        q, k = (self.operand(heads, length, width, may_be_weight=False) for _ in range(2))
        d = laws.offsets(xp, q, rng.choice([None, q.dtype])) * rng.choice([1, 1, -1])
        keep = d >= rng.choice([0, 0, 0, 1, 2, -1])
        keep = keep & (d < rng.choice([1, 2, 20])) if rng.random() < 0.25 else keep
        scores = rng.choice([q @ k.mT, q @ k.mT / 3, xp.ones((length, length), q.dtype)])
        pick, reach = rng.random(), xp.astype(xp.abs(d), q.dtype)
        if pick < 0.2:
            scores = scores * rng.choice([0.5, 0.9, 0.999]) ** (reach + rng.choice([0, 0, 1]))
        elif pick < 0.35:
            rate = xp.abs(self.operand(heads, 1, 1, is_scaled=False))
            scores = scores * xp.exp(-rate * reach * rng.choice([0.01, 1]))
        elif pick < 0.55:
            a = laws.running_log_gate(xp, self.operand(heads, length, 1, is_scaled=False))
            scores = scores * xp.exp(xp.where(keep, rng.choice([a - a.mT, a.mT - a]), -xp.inf))
        elif pick < 0.62:
            scores = scores / (1 + reach)
        scores = scores * xp.astype(d, q.dtype) if rng.random() < 0.15 else scores
        scores = rng.choice([xp.where(keep, scores, 0), scores * keep, xp.where(~keep, 0, scores)])
        scores = scores.mT if rng.random() < 0.2 else scores
        values = self.operand(heads, length, rng.choice([1, 3]))
        return xp.sum(scores, rng.choice([-1, (-2, -1)])) if rng.random() < 0.2 else scores @ values

    def image(self):
        xp, rng = self.xp, self.rng
        shape = rng.choice([1, 2]), rng.choice([1, 3]), rng.randint(7, 12), rng.randint(7, 12)
        x = self.operand(*shape, may_be_weight=False)
        for _ in range(rng.randint(1, 2)):
            if rng.random() < 0.4:
                stretch = rng.choice([laws.stuffed, laws.repeated, laws.looked_up])
                x = stretch(xp, x, rng.choice([2, 3]))
            x = xp.abs(x) * 2 if rng.random() < 0.3 else x
            taps = [min(rng.choice([1, 2, 3, 3, 4, 5]), n) for n in x.shape[2:]]
            w = self.operand(rng.choice([1, 4]), x.shape[1], *taps)
            if rng.random() < 0.15 and 2 * max(taps) <= min(x.shape[2:]):
                w = laws.stuffed(xp, w, 2)
            x = laws.conv(xp, x, w, rng.choice([0, 1, 2]), rng.choice([1, 1, 1, 2]))
            if rng.random() < 0.3 and min(x.shape[2:]) >= 3:
                x = laws.mean_pool(xp, x, rng.choice([2, 3]), rng.choice([1, 2]))
        return x

    def compare(self, found):
        if self.is_accurate:
            error = laws.distance(found, self.expected)
            assert error < TOLERANCE, f"seed {self.seed}: the error is {error:.1e}"

    def check_rewrites(self):
        """Gives the name of each law that fired, and says if a check failed."""
        graph, applied, *_ = laws.rewritten(self, self.inputs, self.seed)
        yield from (x.law for x in applied)
        try:
            self.compare(*laws.interpreted(graph, self.inputs))
        except BoundsError:
            yield "failed checks" if self.spread else "failed checks on ordinary inputs"

    def check(self, device):
        with laws.preferring_laws(self.seed):
            self.compare(lm.compile(partial(self, lm), device=device)(*self.inputs))
