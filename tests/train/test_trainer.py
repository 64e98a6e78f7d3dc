import numpy as np
import pytest
import torch
from support.cases import sample
from support.twins import assert_close, models, peers

import lumora as lm
from lumora import nn, train

LAYER, X, Y = nn.Linear(3, 2), sample((6, 3)), sample((6, 2), seed=1)
START = LAYER.init(lm.random.key(0))


def regression(params, x, y, scale=1.0):
    return scale * nn.mse_loss(LAYER(params, x), y)


def trainer(loss=regression, **options):
    return train.Trainer(loss, START, train.SGD(0.1), device="reference", **options)


@pytest.mark.parametrize("steps", [10, pytest.param(50, marks=pytest.mark.slow)])
def test_steps_of_a_gpt_follow_pytorch(steps):
    case = models.gpt(vocabulary=11, context=8, width=8, heads=2, layers=1, batch=4)
    ours = models.trainer(case, device="reference")
    theirs = peers.stepper(models.twin(case, ours.params))
    losses = [float(ours.step(*case.batch)) for _ in range(steps)]
    expected = [float(theirs(torch.from_numpy(case.batch[0]))) for _ in range(steps)]
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)
    assert losses[-1] < losses[0] - 0.006 * steps
    assert ours.steps == steps


def test_steps_of_the_cnn_follow_pytorch():
    case = models.cnn(batch=4)
    ours = models.trainer(case, device="reference")
    twin = models.twin(case, ours.params)
    expected = peers.stepper(twin)(*map(torch.from_numpy, case.batch))
    assert_close((ours.step(*case.batch), ours.statistics), (expected, dict(twin.named_buffers())))


def test_accumulation_equals_the_whole_batch():
    whole, parts = trainer(), trainer(accumulate=3)
    assert_close((parts.step(X, Y, 2.0), parts.params), (whole.step(X, Y, 2.0), whole.params))
    with pytest.raises(lm.LumoraError, match="3 equal parts"):
        parts.step(X[:4], Y[:4])


def test_each_microbatch_of_each_step_has_its_own_key_and_passes_statistics_on():
    def loss(params, x, *, key, statistics):
        draws = lm.concat([statistics[1:], lm.random.uniform(key, (1,))])
        return LAYER(params, x).sum(), draws

    runs = [trainer(loss, statistics=lm.zeros(4), accumulate=2, seed=seed) for seed in (0, 1)]
    for run in runs * 2:
        run.step(X)
    assert len({0.0, *runs[0].statistics.tolist(), *runs[1].statistics.tolist()}) == 9


def test_the_batch_may_be_dynamic():
    rows = {0: lm.Dim("rows", 8, buckets=())}
    dynamic, fixed = trainer(dynamic={"x": rows, 1: rows}), trainer()
    for size in (6, 2):
        assert_close(dynamic.step(X[:size], Y[:size]), fixed.step(X[:size], Y[:size]))
    assert dynamic.report(X, Y).graph is dynamic.report(X[:2], Y[:2]).graph


def test_a_compiled_function_reads_the_current_parameters():
    run = trainer()
    evaluate = lm.compile(lambda: regression(run.params, X, Y), device="reference")
    for _ in range(2):
        assert_close(evaluate(), run.step(X, Y))


def test_scratch_memory_holds_no_copy_of_parameters_or_moments():
    model = nn.Sequential(*[nn.Linear(128, 128, bias=False)] * 8)
    params, x = model.init(lm.random.key(0)), sample((2, 128))
    run = train.Trainer(lambda p, x: model(p, x).sum(), params, train.AdamW(0.1), threads=1)
    assert run.report(x).scratch_bytes < 8 * 128 * 128 * 4 / 2
