import numpy as np
import pytest
import torch
from support.cases import sample
from support.twins import assert_close
from torch.optim import lr_scheduler

import lumora as lm
from lumora import train

PARAMS = {"weight": sample((3, 2)), "bias": sample(3, seed=1), "scale": sample((), seed=2)}
GRADIENTS = {name: sample((6, *x.shape), seed=3) for name, x in PARAMS.items()}


def descend(optimizer, params=PARAMS):
    def step(carry, gradients):
        return optimizer.update(carry[0], gradients, carry[1]), None

    return lm.scan(step, (params, optimizer.init(params)), GRADIENTS)[0]


@pytest.mark.parametrize("max_norm", [None, 2.5])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.0, 0.9), "eps": 0.1, "weight_decay": 0.3}),
    ],
)
def test_steps_match_torch_optim(name, settings, max_norm):
    theirs = {key: torch.tensor(x) for key, x in PARAMS.items()}
    exempt = {"params": [theirs["bias"]], "weight_decay": 0}
    groups = [{"params": [theirs["weight"], theirs["scale"]]}, exempt]
    peer = getattr(torch.optim, name)(groups, 0.1, **settings)
    scheduler = lr_scheduler.CosineAnnealingLR(peer, 6, 0.01)
    for step in range(6):
        for key, x in theirs.items():
            x.grad = torch.tensor(GRADIENTS[key][step])
        if max_norm:
            torch.nn.utils.clip_grad_norm_(theirs.values(), max_norm)
        peer.step()
        scheduler.step()
    own = {"max_norm": max_norm, "decays": lambda name, _: name != "bias"}
    optimizer = getattr(train, name)(train.cosine_schedule(0.1, 6, final=0.01), **settings, **own)
    assert_close(descend(optimizer)[0], theirs, 1e-6)


def test_a_schedule_warms_up_falls_and_stays():
    rates = train.linear_schedule(1.0, 6, warmup=2, final=0.2)(np.arange(8))
    assert_close(rates, np.float32([0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]))


def test_rates_can_be_mapped_over():
    both = lm.vmap(lambda rate: descend(train.AdamW(rate))[0])(np.float32([0.1, 0.2]))
    assert_close(train.map_tree(lambda x: x[1], both), descend(train.AdamW(0.2))[0])


@pytest.mark.parametrize("dtype", [lm.float16, lm.bfloat16])
def test_half_precision_has_float32_moments(dtype):
    optimizer, params = train.AdamW(0.125, weight_decay=0), [np.ones(2, dtype)]
    # In float16, the square of this gradient is 0.
    params, state = optimizer.update(params, [np.full(2, 2.0**-14, dtype)], optimizer.init(params))
    assert (params[0].dtype, params[0].tolist()) == (dtype, [0.875, 0.875])
    assert state["mean"][0].dtype == state["mean_square"][0].dtype == lm.float32


def test_trees_are_matched_by_key_not_by_order():
    found = train.map_tree(max, {"a": 1, "b": (5, None)}, {"b": (3, None), "a": 2})
    assert found == {"a": 2, "b": (5, None)}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: train.SGD(-1), "learning_rate must be at least 0"),
        (lambda: train.SGD(1, nesterov=True), "needs a momentum"),
        (lambda: train.AdamW(1, betas=(0.9, 1)), "below 1"),
        (lambda: train.AdamW(1).init([np.arange(2)]), "must be floats"),
        (lambda: train.AdamW(1).update(PARAMS, PARAMS, {"step": 0}), "not from this optimiser"),
        (lambda: train.SGD(1).update(PARAMS, GRADIENTS, {"step": 0}), "'weight' has the shape"),
        (lambda: train.map_tree(max, {"a": [1]}, {"a": 1}), "trees differ at 'a'"),
        (lambda: train.cosine_schedule(1, 5, warmup=6), "warmup=6"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(lm.LumoraError, match=words):
        mistake()
