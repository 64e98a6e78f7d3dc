"""Programs whose plans have many tiles and every kind of wait, with NumPy's results."""

import numpy as np
from support import schedules
from support.kernels import normal, softmax

import lumora as lm
from lumora.backends.cpu import CpuBackend
from lumora.compiler.ir.plan import PlanLoop

WIDTH, ROWS = 24, 150
A, B = normal(2, WIDTH, WIDTH) / 5


def small_tiles(monkeypatch, **schedule):
    """Tiles of few rows make many bands, and many chances for a race, in a small program."""

    def pick(space):
        options = space(schedule).options
        slowest = [name for name in options if name.startswith("tile ")][-1:]
        return space(schedule | dict.fromkeys(slowest, 4))

    schedules.force(monkeypatch, pick)


def change_plans(monkeypatch, change, kind=CpuBackend):
    """Have `change(run)` stand for each run of the plans that are loaded from now on."""
    load = kind.load

    def changed(steps):
        return [
            s._replace(body=changed(s.body)) if type(s) is PlanLoop else change(s) for s in steps
        ]

    def load_changed(backend, plan, *rest, **named):
        return load(backend, plan._replace(steps=changed(plan.steps)), *rest, **named)

    monkeypatch.setattr(kind, "load", load_changed)


def layers(xp, x):
    """A row needs one other, and later layers take the memory of earlier ones."""
    for _ in range(6):
        x = x + xp.tanh(xp.pad(x, [(9, 0), (0, 0)])[:-9] @ A) @ B / 2
    return x


def neighbours(xp, x):
    """A row needs others: near ones, some past both ends, and those at the far end."""
    y = xp.pad(x @ A, [(5, 6), (0, 0)])
    z = (y[:-11] + y[11:]) @ B
    return (xp.flip(z, axis=0) @ A + z) @ B


def attention(xp, x):
    q, k = x @ A, x @ B
    return (lm.softmax if xp is lm else softmax)(q @ k.mT / 8) @ x @ A


def sometimes_empty(xp, x):
    """With one row, a run in the middle has no tiles, and a later one relies on its wait."""
    y = xp.flip(xp.tanh(xp.pad(x, [(40, 0), (0, 0)]) @ A + 1) @ B, axis=0)
    z = xp.tanh(y[41:] @ B) @ A
    return xp.tanh(y @ B + xp.sum(xp.tanh(z @ A), axis=0) / ROWS) @ A


def nested_scans(xp, x):
    def repeat(step, carry, length):
        if xp is lm:
            return lm.scan(lambda carry, _: (step(carry), None), carry, length=length)[0]
        for _ in range(length):
            carry = step(carry)
        return carry

    def outer(y):
        return repeat(lambda z: xp.tanh(z @ A + y) @ B, y @ B, 3) @ A + x

    return repeat(outer, x @ A, 2) @ B


PROGRAMS = [layers, neighbours, attention, sometimes_empty, nested_scans]


def compiled(program, threads, dynamic=True):
    marks = {"x": {0: lm.Dim("rows", ROWS, buckets=())}} if dynamic else None
    return lm.compile(lambda x: program(lm, x), threads=threads, dynamic=marks)


def check(function, program, rows, seed=0):
    """A new seed for each call keeps what the last left in the arena from being right."""
    x = np.random.default_rng(seed).standard_normal((rows, WIDTH), dtype=np.float32)
    np.testing.assert_allclose(function(x), program(np, x.astype(float)), atol=1e-4)
