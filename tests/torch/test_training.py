import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lumora.torch


@pytest.fixture(autouse=True)
def with_gradients(fresh_dynamo):
    with torch.enable_grad():
        yield


def compiled(function, *, dynamic=None, device="reference", **options):
    options |= {"device": device}
    return torch.compile(
        function, backend="lumora", fullgraph=True, dynamic=dynamic, options=options
    )


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def gradients(result, inputs, **settings):
    weights = torch.linspace(-1, 2, result.numel()).reshape(result.shape)
    return torch.autograd.grad(result, inputs, weights.to(result.dtype), **settings)


def assert_same_gradients(ours, theirs, *inputs):
    found = [(y := f(*inputs), gradients(y, inputs)) for f in (ours, theirs)]
    assert_close(*found, rtol=1e-4, atol=1e-4)


def saved_bytes(function, *inputs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.nbytes) or x, lambda x: x
    ):
        function(*inputs)
    return sum(sizes)


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def capped_and_causal(q, k, v):
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()
    return (30 * torch.tanh(q @ k.mT / 30)).masked_fill(~seen, -torch.inf).softmax(-1) @ v


def dropped(q, k, v):
    return F.dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def fused_and_dropped(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)


def kernel_for_gpus(q, k, v):
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.25)[0]


@pytest.mark.parametrize("attention", [plain, capped_and_causal, dropped, fused, fused_and_dropped])
def test_attention_saves_no_scores(attention):
    inputs = leaves(*[(1, 2, 512, 16)] * 3)
    assert saved_bytes(compiled(attention), *inputs) < 4.5 * inputs[0].nbytes


@pytest.mark.slow
@pytest.mark.parametrize("attention", [capped_and_causal, dropped, fused])
def test_attention_needs_no_scratch_for_scores(attention):
    ours, inputs = compiled(attention, device="cpu"), leaves(*[(1, 2, 1024, 16)] * 3)
    reports = lumora.torch.reports(lambda: gradients(ours(*inputs), inputs))
    assert len(reports) == 2
    assert sum(report.scratch_bytes for report in reports) < 2 * 1024 * 1024 * 4 / 2
    if attention is not dropped:
        assert_same_gradients(ours, attention, *inputs)


def test_a_dynamic_length_that_starts_small_saves_no_scores():
    ours = compiled(capped_and_causal, dynamic=True)
    for length in (5, 300):
        inputs = leaves(*[(3, 2, length, 16)] * 3)
        assert_same_gradients(ours, capped_and_causal, *inputs)
    assert saved_bytes(ours, *inputs) < 4.5 * inputs[0].nbytes


@pytest.mark.parametrize("attention", [dropped, fused_and_dropped, kernel_for_gpus])
def test_both_passes_drop_the_same_weights(attention):
    """With the identity for values, the result shows which weights were kept."""
    inputs = [*leaves(*[(1, 2, 16, 16)] * 2), torch.eye(16).repeat(1, 2, 1, 1).requires_grad_()]
    ours = compiled(attention)
    result, later = ours(*inputs), ours(*inputs)
    kept = result != 0
    assert 0.65 < kept.float().mean() < 0.85 and not torch.equal(kept, later != 0)
    expected = (inputs[0] @ inputs[1].mT / 4).softmax(-1) * kept / 0.75 @ inputs[2]
    assert_close(gradients(result, inputs), gradients(expected, inputs))


def test_a_product_is_saved_and_what_is_cheap_is_not():
    def function(x, weight):
        return (x @ weight).sin().cos().exp()

    x, weight = leaves((64, 64), (64, 64))
    assert saved_bytes(compiled(function), x, weight) <= 4 * x.nbytes
    assert saved_bytes(function, x, weight) == 5 * x.nbytes
    ours = compiled(lambda x, weight: checkpoint(function, x, weight, use_reentrant=False) * 2)
    assert saved_bytes(ours, x, weight) == 2 * x.nbytes


def test_steps_follow_eager():
    start = nn.Sequential(
        nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    )
    x, labels, states = torch.randn(4, 2, 6, 6), torch.tensor([0, 5, 11, 5]), []
    for wrap in (compiled, lambda function: function):
        model = copy.deepcopy(start)
        steps = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, foreach=True)
        forward, step = wrap(model), steps.step
        if wrap is compiled:
            step = torch.compile(step, backend="lumora", options={"device": "reference"})
        for _ in range(3):
            steps.zero_grad()
            F.cross_entropy(forward(x), labels).backward()
            assert len(lumora.torch.reports(step)) == (wrap is compiled)
        states.append(model.state_dict())
    assert_close(*states)


def test_what_eager_does_not_save_may_be_overwritten():
    def function(x, shift, count):
        y = x * (count + 1)
        count.add_(1)
        return y, (y + shift).exp() * 2

    found = []
    for f in (compiled(function), function):
        torch.manual_seed(0)
        (x, shift), count = leaves((4, 3), (3,)), torch.ones(3)
        y, z = f(x, shift, count)
        with torch.no_grad():
            x.zero_(), shift.zero_(), y.zero_()
        found.append((gradients(z, [x, shift]), count))
    assert_close(*found)


def test_overwriting_what_is_saved_is_refused():
    (x,) = leaves(3)
    y = compiled(torch.sin)(x)
    with torch.no_grad():
        x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_may_be_retained():
    ours, inputs = compiled(dropped), leaves(*[(2, 5, 4)] * 3)
    gradients(ours(*inputs), inputs)
    result = ours(*inputs)
    assert_close(gradients(result, inputs, retain_graph=True), gradients(result, inputs))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x.abs() < 1)
        return x.round()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


def test_a_custom_gradient_is_followed_under_autocast():
    def function(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(Rounded.apply(x), weight).relu()

    assert_same_gradients(compiled(function), function, *leaves((5, 8), (4, 8)))


def test_the_fallback_has_gradients():
    def function(x):
        y = torch.fft.rfft(x.sin()).abs()
        return y[y > 1].exp().sum() * x

    ours = compiled(function, fallback=True)
    for _ in range(2):
        assert_same_gradients(ours, function, *leaves(8))


def test_an_unsupported_gradient_is_named_when_it_is_wanted():
    lengths = torch.tensor([1, 2])
    result = compiled(lambda x: torch.segment_reduce(x, "sum", lengths=lengths))(*leaves(3))
    message = r'_segment_reduce_backward.*test_training.py:\d+.*"fallback": True'
    with pytest.raises(lumora.LumoraError, match=message):
        result.sum().backward()


def operations(x, weight):
    index, offsets = torch.tensor([2, 0, 2, 1]), torch.tensor([0, 1, 1])
    results = [
        F.conv2d(x, weight, stride=2, padding=1),
        F.avg_pool2d(x, 3, 2, 1),
        F.adaptive_max_pool2d(x, 3),
        F.pad(x, (1, 2, 0, 1), mode="replicate"),
        F.embedding_bag(index, x[0, 0], offsets, mode="max"),
        x.sort().values.cumsum(1).log_softmax(-1),
        x[0, :, index].erf(),
        torch.linalg.inv_ex(x[0, 0] + 9 * torch.eye(4))[0],
    ]
    return torch.cat([y.flatten() for y in results])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_kind_of_operation_has_gradients(dtype):
    inputs = [x.to(dtype) for x in leaves((1, 2, 4, 4), (3, 2, 3, 3))]
    assert_same_gradients(compiled(operations), operations, *inputs)
