"""What the ranks of the distributed tests do. To try more random programs, from `tests`:

mpiexec -n 4 python -m support.mesh_programs random_programs '[0, 2000, "reference"]'
"""

import json
import os
import signal
import sys
import time
import warnings
from pathlib import Path
from random import Random

import numpy as np
from support import random_graphs

import lumora as lm
from lumora import distributed, nn, train
from lumora.distributed import Mesh, collectives, executor, split, stage
from lumora.distributed.world import world

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import gpt

GPT_SPLITS = {"*.out_proj.weight": 1, "blocks.*.1.1.weight": 0}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class MarkedProgram(random_graphs.RandomProgram):
    def __call__(self, inputs):
        self.marks = Random(f"marks {self.seed}")
        return super().__call__([self.marked(x) for x in inputs])

    def grow(self):
        super().grow()
        if self.marks.random() < 0.2:
            self.pool[-1].tensor = self.marked(self.pool[-1].tensor)

    def marked(self, x):
        for name in ("data", "tensor") if x.ndim else ():
            axes = tuple(self.marks.sample(range(x.ndim), x.ndim))
            x = split(x, optional=True, **{name: axes}) if self.marks.random() < 0.7 else x
        return stage(x, 1) if self.has_stages and self.marks.random() < 0.2 else x


def random_programs(first, stop, device):
    """The seeds that failed, and the bytes that were sent along each axis."""
    warnings.simplefilter("ignore")
    random_graphs.SIZES[:] = [1, 2, 2, 3, 4, 4, 6, 8, 12, 16, 24, 36, 70]
    size, failed = world().all.size, []
    shapes = [(2, 2, 1), (1, 2, 2), (1, 4, 1), (1, 1, 4)] if size == 4 else [(1, size, 1)]
    meshes = [Mesh(*shape, device=device) for shape in shapes]
    for seed in range(first, stop):
        mesh, program = meshes[seed % len(meshes)], MarkedProgram(seed)
        program.has_stages = mesh.shape["pipeline"] > 1 and seed % 3
        try:
            program.check(mesh)
        except AssertionError:
            failed.append(seed)
        except Exception as error:
            raise RuntimeError(f"seed {seed}") from error
    return failed, [mesh.usage().sent for mesh in meshes]


def perceptrons(cases):
    return [perceptron(*case) for case in cases]


def perceptron(device, is_direct):
    """Two marks split it. Its result, its gradients, and what was held and sent for the result."""
    collectives.is_cuda_aware = lambda _: is_direct
    mesh, first, second = Mesh(1, 2, device=device), normal(16, 64), normal(64, 16)

    def model(x, first=first, second=second):
        return lm.tanh(x @ split(first, tensor=1)) @ split(second, tensor=0)

    compiled = lm.compile(lambda x: model(x), device=mesh, dynamic={"x": {0: lm.Dim("n", 9)}})
    result, usage = np.asarray(compiled(normal(5, 16))), mesh.usage()
    loss = train.grad(lambda weights: lm.sum(model(normal(5, 16), *weights) ** 2))
    gradients = lm.compile(loss, device=mesh)((first, second))
    kernels = len(compiled.report(normal(5, 16)).kernels)
    return result.tolist(), [x.tolist() for x in gradients], usage, kernels


def small_gpt(vocabulary=24, context=16, width=32, layers=2):
    model = gpt.gpt(vocabulary, context, width, 4, layers)
    optimizer = train.AdamW(3e-3, weight_decay=0.1, max_norm=1.0)
    return gpt.loss_of(model), model.init(lm.random.key(0)), optimizer


def batch(step):
    starts = np.random.default_rng(step).integers(0, 24, (8, 2))
    return (starts[:, :1] + np.arange(17) * (1 + starts[:, 1:] % 2)) % 24


def training(shape, steps, device, accumulate, layers, resume=None, save=None):
    """The losses, the usage, and the order of this rank's forward and backward passes."""
    mesh, order, run = Mesh(*shape, device=device), [], executor.RankExecutor.run

    def noted(call, schedule, values, steps=slice(None)):
        order.append("F" if steps.stop else "B" if steps.start is not None else "")
        run(call, schedule, values, steps)

    executor.RankExecutor.run = noted
    trainer = distributed.Trainer(
        *small_gpt(layers=layers), mesh=mesh, splits=GPT_SPLITS, accumulate=accumulate
    )
    if resume:
        trainer.restore(resume)
    losses = [float(trainer.step(batch(trainer.steps))) for _ in range(steps)]
    usage = mesh.usage()
    if save:
        trainer.save(save)
    return losses, usage._asdict(), "".join(order)[: 2 * accumulate]


def with_statistics(shapes, file):
    """Batch statistics, dropout, a recurrent layer and a table that is sharded by rows.

    Each mesh resumes from the one before it, and takes two steps. None means a single process.
    """
    model = nn.Sequential(
        table=nn.Embedding(12, 8),
        norm=nn.BatchNorm(6),
        dropout=nn.Dropout(0.25),
        inner=nn.Linear(8, 8),
        outer=nn.Linear(8, 12),
    )

    def loss(params, ids, *, key, statistics):
        logits, statistics = model.train(params, ids[:, 1:], key=key, statistics=statistics)
        step = lambda h, x: (lm.tanh(h @ params["memory"] + x),) * 2  # noqa: E731
        mixed = lm.scan(step, lm.zeros_like(logits[:, 0]), lm.moveaxis(logits, 1, 0))[1]
        return nn.cross_entropy(lm.moveaxis(mixed, 0, 1), ids[:, :-1]), statistics

    params = model.init(lm.random.key(0)) | {"memory": normal(12, 12) / 4}
    given, options = (loss, params, train.SGD(0.1, momentum=0.9)), {"accumulate": 2}
    options["statistics"] = model.init_statistics()
    splits, losses = {"table.weight": 0, "memory": 1, "inner.weight": 0}, []
    for shape in shapes:
        if shape is None:
            trainer = train.Trainer(*given, device="reference", **options)
        else:
            mesh = Mesh(*shape, device="reference")
            trainer = distributed.Trainer(*given, mesh=mesh, splits=splits, **options)
        if losses:
            trainer.restore(file)
        losses += [float(trainer.step(batch(trainer.steps)[:, :7] % 12)) for _ in range(2)]
        trainer.save(file)
    assert trainer.steps == len(losses)
    ends = train.named_leaves([trainer.params, trainer.statistics]).values()
    return losses + np.concatenate([np.asarray(x) for x in ends], axis=None).tolist()


def speculation(folder, shape, ids, count):
    """Each rank has a clock of its own, so ranks that did not agree would run other programs."""
    import random
    from itertools import accumulate
    from types import SimpleNamespace

    from lumora import models
    from lumora.models.engine import model_drafter, scheduler, speculator

    mesh = Mesh(*shape, device="reference")
    ticks = accumulate(iter(random.Random(mesh.rank).random, None))
    scheduler.time = speculator.time = SimpleNamespace(perf_counter=lambda: next(ticks))
    # A draft model that is as slow as its target would rightly not be used.
    model_drafter.time = SimpleNamespace(perf_counter=lambda: next(ticks) / 10)
    model = models.load(folder, device=mesh)
    tokens = list(model.generate(ids, max_tokens=count, ignore_eos=True, draft=folder))
    return tokens, model.engine._steps.can_check(1)


def language_models(folders, shape, device, ids, count, options):
    from lumora import models  # Every rank pays for what is imported at the top.

    mesh, found = Mesh(*shape, device=device), []
    for folder in folders:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            model = models.load(folder, device=mesh, **options)
        held = mesh.usage().weight_bytes
        greedy = list(model.generate(ids, max_tokens=count, ignore_eos=True))
        sampled = list(model.generate(ids, max_tokens=4, temperature=5, ignore_eos=True))
        logits = model.next_logits(ids + greedy)[:1000].tolist()
        warned = sorted({str(x.message) for x in warned})
        found.append(dict(greedy=greedy, sampled=sampled, logits=logits, held=held, warned=warned))
    return found


def early_exit():
    """Each iteration sums over the ranks, and reads entries that only one of them may find bad."""
    from support.onnx_text import interpreted

    graph = """(float[4] x, int64[4] at) => (y, steps)
        <bool yes = {1}, float top = {100}, int64 none = {0}, float[9] ones = {1,1,1,1,1,1,1,1,1}> {
        y, steps = Loop("", yes, x, none) <body = b (i, c, a, n) => (more, next, i) {
            shifted = Add(at, i) entries = Gather(ones, shifted)
            doubled = Add(a, a) next = Mul(doubled, entries)
            total = ReduceSum<keepdims = 0>(next) more = Less(total, top)
        }>
    }"""
    model, mesh = interpreted(graph), Mesh(device="reference")
    run = lm.compile(lambda *given: list(model(*split(given, data=0))), device=mesh)
    found = []
    for at in ([0, 0, 0, 8], [0, 0, 0, 5]):
        try:
            found.append([x.tolist() for x in run(np.float32([1, 2, 3, 4]), np.int64(at))])
        except IndexError:
            found.append("IndexError")
    return found


def mistakes(folder):
    """Each is raised on every rank, and the ranks are still in step after them all."""
    mesh, table = Mesh(device="reference"), normal(5, 3)
    look_up = lm.compile(lambda i: lm.asarray(table)[split(i, data=0)], device=mesh)
    setting = (lambda w, x: lm.mean(x.astype(lm.float32) @ w)), normal(17, 2), train.SGD(0.1)
    trainer = distributed.Trainer(*setting, mesh=mesh)
    trainer.step(batch(0))
    found = []
    for mistake in (
        lambda: Mesh(tensor=3),
        lambda: look_up(np.arange(9) % 5),
        lambda: look_up(np.array([0, 5])),
        lambda: trainer.step(batch(0)[:3]),
        lambda: trainer.save(folder),
        lambda: trainer.restore(f"{folder}/absent"),
        lambda: distributed.Trainer(*setting, mesh=mesh, splits={"*.wieght": 0}),
    ):
        try:
            mistake()
        except lm.LumoraError as error:
            found.append(str(error))
    return found, np.array_equal(look_up(np.array([4, -2])), table[[4, -2]]), trainer.steps


def failed_calls(shapes, device):
    return [changed_by_failed_calls(Mesh(*shape, device=device)) for shape in shapes]


def changed_by_failed_calls(mesh):
    """Each bad index lies in one rank's part. Gives the cases whose states were changed."""
    import pytest

    table, changed = normal(6, 4), []
    staged = (lambda x: stage(x, 1)) if mesh.shape["pipeline"] > 1 else (lambda x: x)

    def attempt(name, function, states):
        compiled, good = lm.compile(function, device=mesh), np.array([0, 1, 2, 3])
        compiled(good, good)
        before = [np.asarray(x.value) for x in states]
        for slots, ids in [([5, 4, 3, 6], good), (good[::-1], [0, 1, 2, 6])]:
            with pytest.raises(IndexError):
                compiled(np.array(slots), np.array(ids))
            after = [np.asarray(x.value) for x in states]  # Every rank must read them all.
            if not all(map(np.array_equal, before, after)):
                changed.append(name)

    for is_late in (False, True):
        cache, total = lm.State(table), lm.State(table[0])

        def write(slots, ids, cache=cache, total=total, is_late=is_late):
            cache.value = split(cache.value, tensor=1).at[slots].add(1 + total.value)
            sums = staged(lm.sum(cache.value**2, axis=1))  # Ranks exchange after the write.
            ids = split(ids + (sums[:4] < 0) if is_late else ids, data=0)
            total.value = total.value + lm.sum(sums) * 1e-3 + lm.sum(lm.asarray(table)[ids], axis=0)

        attempt(f"late: {is_late}", write, [cache, total])

    def loss(params, ids):
        return lm.mean(staged(lm.tanh(params["table"][ids])) @ params["head"])

    setting = loss, {"table": table, "head": normal(4, 2)}, train.SGD(0.5, momentum=0.9)
    for accumulate in (1, 2):
        trainer = distributed.Trainer(
            *setting, mesh=mesh, accumulate=accumulate, splits={"table": 0}
        )
        alone = train.Trainer(*setting, device="reference")
        with pytest.raises(IndexError):
            trainer.step(np.array([0, 1, 2, 6]))
        losses = [[float(x.step(np.arange(4))) for _ in range(3)] for x in (trainer, alone)]
        if trainer.steps != 3 or not np.allclose(*losses, rtol=0, atol=1e-5):
            changed.append(f"accumulate: {accumulate}")
    return changed


def failing(how):
    mesh = Mesh(device="reference")
    total = lm.compile(lambda x: lm.sum(split(x, data=0)), device=mesh)
    total(np.ones(6))
    if mesh.rank == 1:
        print(f"at {time.time()}", file=sys.stderr, flush=True)
        if how == "exit":
            sys.exit(0)
        os.kill(os.getpid(), getattr(signal, how))
    while True:
        total(np.ones(6))


if __name__ == "__main__":
    results = world().all_gather(globals()[sys.argv[1]](*json.loads(sys.argv[2])))
    if world().all.rank == 0:
        print(json.dumps(results))
