import numpy as np
import pytest
import torch
from support.cases import sample
from support.twins import assert_close
from torch.nn import functional

import lumora as lm
from lumora import nn, train

LOGITS = sample((4, 3)) * np.float32([[1], [200], [1], [0]])
SOFT = np.asarray(lm.softmax(sample((4, 3), seed=1)))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "targets", "settings"),
    [
        ("cross_entropy", np.array([0, 2, -100, 1]), {}),
        ("cross_entropy", np.array([0, 2, 1, 1]), {"ignore_index": 1, "label_smoothing": 0.2}),
        ("cross_entropy", SOFT, {"label_smoothing": 0.1}),
        ("binary_cross_entropy_with_logits", SOFT, {}),
        ("binary_cross_entropy_with_logits", SOFT, {"pos_weight": torch.tensor([1.0, 2, 3])}),
        ("mse_loss", SOFT, {}),
    ],
)
def test_a_loss_and_its_gradient_match_pytorch(name, targets, settings, reduction):
    settings, logits = settings | {"reduction": reduction}, torch.tensor(LOGITS, requires_grad=True)
    loss, pullback = train.vjp(lambda x: getattr(nn, name)(x, targets, **settings), LOGITS)
    expected = getattr(functional, name)(logits, torch.tensor(targets), **settings)
    gradients = torch.autograd.grad(expected.sum(), logits)
    assert_close((loss, pullback(lm.ones_like(loss))), (expected, gradients))


def test_classes_may_lie_on_any_axis_and_be_ruled_out():
    logits, targets = sample((2, 3, 4)), np.ones((2, 4), np.int64)
    logits[:, 0] = -np.inf
    expected = functional.cross_entropy(torch.tensor(logits), torch.tensor(targets))
    assert_close(nn.cross_entropy(logits, targets, axis=1), expected)


def test_a_batch_that_is_all_ignored_teaches_nothing():
    loss, gradient = train.value_and_grad(nn.cross_entropy)(LOGITS, np.full(4, -100))
    assert float(loss) == 0
    assert not np.asarray(gradient).any()


@pytest.mark.parametrize("target", [3, -1])
def test_a_class_that_does_not_exist_is_an_error(target):
    with pytest.raises(IndexError):
        nn.cross_entropy(LOGITS, np.full(4, target))


@pytest.mark.parametrize(
    "loss", [nn.cross_entropy, nn.binary_cross_entropy_with_logits, nn.mse_loss]
)
def test_targets_do_not_broadcast(loss):
    with pytest.raises(lm.LumoraError, match="needs targets of the shape"):
        loss(LOGITS, np.zeros((4, 1), np.int64))
