"""The modules that Dynamo cannot trace by itself, against eager PyTorch."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import lumora as lm
import lumora.torch


def compiled(model, device="reference", **settings):
    options = {"device": device}
    return torch.compile(model, backend="lumora", fullgraph=True, options=options, **settings)


def results_and_gradients(run, *args):
    parameters = run.parameters() if isinstance(run, nn.Module) else ()
    leaves = [x for x in (*args, *parameters) if getattr(x, "requires_grad", False)]
    with torch.enable_grad():
        results = tree_leaves(run(*args))
        weights = [torch.arange(1.0, y.numel() + 1).cos().reshape(y.shape) for y in results]
        return results, torch.autograd.grad(results, leaves, weights, materialize_grads=True)


def assert_like_eager(model, *args, run=None):
    run = compiled(model) if run is None else run
    found, expected = (results_and_gradients(x, *args) for x in (run, model))
    assert_close(found, expected, equal_nan=True)


def assert_same_error(model, args, kind, message):
    with pytest.raises(kind):
        model(*args)
    with pytest.raises(kind, match=message):
        compiled(model)(*args)


def log_probs(*shape):
    return torch.randn(shape, dtype=torch.float64).log_softmax(-1).requires_grad_()


# The rows: repeated labels, too few frames for a repeat, no labels, no frames, and neither.
LABELS = torch.tensor([[1, 1, 3], [3, 3, -7], [99, 99, 99], [1, 0, 0], [0, 0, 0]])
JOINED = torch.tensor([1, 1, 3, 3, 3, 1], dtype=torch.int32)
FRAMES, LENGTHS = (6, 2, 4, 0, 0), (3, 2, 0, 1, 0)


@pytest.mark.parametrize(
    ("targets", "kind", "settings"),
    [
        (LABELS, torch.tensor, {"reduction": "none"}),
        (LABELS, tuple, {"reduction": "sum", "zero_infinity": True, "blank": 2}),
        (JOINED, torch.tensor, {"zero_infinity": True}),
        (JOINED, tuple, {"reduction": "none", "zero_infinity": True}),
    ],
)
def test_ctc(targets, kind, settings):
    args = log_probs(6, 5, 4), targets, kind(FRAMES), kind(LENGTHS)
    assert_like_eager(nn.CTCLoss(**settings), *args)


@pytest.mark.parametrize("labels", [[], [2, 1], [1, 2, 1, 2, 1, 2]])
def test_ctc_without_a_batch(labels):
    targets, lengths = torch.tensor(labels, dtype=torch.int64), torch.tensor(len(labels))
    args = log_probs(5, 3), targets, torch.tensor(4), lengths
    assert_like_eager(nn.CTCLoss(reduction="none"), *args)


@pytest.mark.parametrize("kind", [torch.tensor, tuple])
def test_ctc_compiles_with_dynamic_sizes(kind):
    run = compiled(loss := nn.CTCLoss(), "cpu" if kind is torch.tensor else "reference")
    for time, lengths in [(7, (3, 2)), (9, (2, 4)), (12, (5, 2))]:
        targets = torch.randint(1, 5, (sum(lengths),))
        args = log_probs(time, 2, 5), targets, kind((time, time - 1)), kind(lengths)
        assert_like_eager(loss, *args, run=run)


@pytest.mark.parametrize(
    ("targets", "frames", "lengths", "message"),
    [
        (LABELS, (7, 2, 4, 0, 0), LENGTHS, "longer than log_probs"),
        (LABELS, FRAMES, (3, 2, 0, -1, 0), "negative"),
        (LABELS, FRAMES, (4, 2, 0, 1, 0), "longer than its row"),
        (JOINED, FRAMES, (3, 2, 0, 0, 0), "do not add up"),
    ],
)
def test_ctc_checks_its_lengths(targets, frames, lengths, message):
    args = log_probs(6, 5, 4), targets, torch.tensor(frames), torch.tensor(lengths)
    assert_same_error(nn.CTCLoss(), args, RuntimeError, message)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((3, 4), {}), ((3,), {"full": True, "reduction": "none"}), ((1, 4), {"reduction": "sum"})],
)
def test_gaussian_nll(shape, settings):
    """Some variances are below `eps`, and still have a gradient."""
    variance = torch.linspace(0, 1, torch.Size(shape).numel()).reshape(shape)
    args = [x.requires_grad_() for x in (torch.randn(3, 4), torch.randn(3, 4), variance)]
    assert_like_eager(nn.GaussianNLLLoss(eps=0.4, **settings), *args)


def test_a_negative_variance_raises_after_good_calls():
    run, x = compiled(loss := nn.GaussianNLLLoss(), "cpu"), torch.randn(3).requires_grad_()
    for _ in range(2):
        assert_like_eager(loss, x, torch.ones(3), torch.ones(3), run=run)
    with torch.enable_grad(), pytest.raises(ValueError, match=r"^var has negative entr"):
        run(x, torch.ones(3), torch.tensor([1.0, -1.0, 1.0]))


def test_a_number_as_the_variance():
    x = torch.randn(3).requires_grad_()
    assert_like_eager(nn.GaussianNLLLoss(), x, torch.ones(3), 0.5)
    assert_same_error(nn.GaussianNLLLoss(), (x, x, -0.5), ValueError, "negative")


adaptive = partial(nn.AdaptiveLogSoftmaxWithLoss, 8, 10, [3, 5], 2.0, head_bias=True)


@pytest.mark.parametrize("targets", [[0, 2, 3, 4, 5, 9], [1, 9], 4])
def test_adaptive_softmax(targets):
    targets = torch.tensor(targets)
    assert_like_eager(adaptive(), torch.randn(*targets.shape, 8).requires_grad_(), targets)


def test_adaptive_softmax_predicts():
    model, x = adaptive(), 4 * torch.randn(64, 8)
    assert_close(compiled(model.log_prob)(x), model.log_prob(x))
    assert_close(compiled(model.predict)(x), expected := model.predict(x))
    assert expected.min() < 3 and expected.max() >= 5


@pytest.mark.parametrize("target", [-1, 10])
def test_adaptive_softmax_checks_its_targets(target):
    args = torch.randn(2, 8), torch.tensor([0, target])
    assert_same_error(adaptive(), args, RuntimeError, r"should be in \[0, 9\]")


@pytest.mark.parametrize(("size", "channels"), [(2, 4), (3, 6), (4, 7), (5, 2)])
def test_cross_map_lrn(size, channels):
    x = torch.randn(2, channels, 2, 3).requires_grad_()
    assert_like_eager(nn.CrossMapLRN2d(size, alpha=0.7, beta=0.6, k=2), x)


def test_cross_map_lrn_of_one_channel():
    model, x = nn.CrossMapLRN2d(1, alpha=0.7), torch.randn(2, 3, 2, 2)
    assert_close(compiled(model)(x), model(x))


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_batch_norm_without_momentum(kind):
    ours = deepcopy(model := kind(3, momentum=None))
    run = compiled(ours)
    for is_training in (True, True, True, False):
        model.train(is_training), ours.train(is_training)
        assert_like_eager(model, (torch.randn(4, 3, 2) + 1).requires_grad_(), run=run)
        assert_close(ours.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_modules_need_no_setting(kind):
    assert_like_eager(kind(3, 4), torch.randn(2, 2, 3))


def test_a_padded_encoder_that_checks_no_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1, mask_check=False).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    found, expected = (run(x, src_key_padding_mask=padding) for run in (compiled(model), model))
    assert_close(found[~padding], expected[~padding])
    assert not model.mask_check


EXPORTS = {
    "ctc": lambda: (
        nn.CTCLoss(zero_infinity=True),
        (log_probs(6, 5, 4).detach(), JOINED, torch.tensor(FRAMES), torch.tensor(LENGTHS)),
    ),
    "gaussian": lambda: (nn.GaussianNLLLoss(), torch.rand(3, 2, 4).unbind()),
    "adaptive": lambda: (adaptive(), (torch.randn(3, 8), torch.tensor([1, 4, 9]))),
    "lrn": lambda: (nn.CrossMapLRN2d(3, alpha=0.7), (torch.randn(2, 5, 2, 2),)),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export(name, tmp_path):
    model, args = EXPORTS[name]()
    lm.export(model, tmp_path / "m.lumora", *args)
    found = lm.load(tmp_path / "m.lumora", device="reference")(*args)
    assert_close(tree_leaves(tree_map(torch.from_dlpack, found)), tree_leaves(model(*args)))


def test_other_back_ends_trace_what_they_did():
    model, args = EXPORTS["gaussian"]()
    compiled(model)(*args)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=r"(?i)data.dependent"):
        torch.compile(model, backend="eager", fullgraph=True)(*args)


def test_a_report_names_the_users_line():
    norm = nn.BatchNorm1d(3, momentum=None)
    (report,) = lumora.torch.reports(compiled(lambda x: norm(x), "cpu"), torch.randn(4, 3))
    assert "test_substitution.py:" in str(report) and "traceable.py" not in str(report)
