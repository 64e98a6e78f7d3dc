from importlib.metadata import entry_points

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812
from torch.testing import assert_close

import lumora.torch
from lumora.backends.cpu import launcher
from lumora.runtime import compiled as runtime


def compiled(function, *, dynamic=None, fullgraph=True, **options):
    return torch.compile(
        function, backend="lumora", fullgraph=fullgraph, dynamic=dynamic, options=options
    )


@pytest.fixture
def builds(monkeypatch):
    seen, build = [], runtime.build_program
    monkeypatch.setattr(runtime, "build_program", lambda *args: seen.append(1) or build(*args))
    return seen


def test_the_back_end_is_found_with_no_import():
    """Importing `lumora.torch` registers nothing, so every test here relies on this entry point."""
    (entry_point,) = entry_points(group="torch_dynamo_backends", name="lumora")
    assert entry_point.load() is lumora.torch.backend is torch._dynamo.lookup_backend("lumora")


def test_many_lengths_need_few_programs(builds):
    def function(x, y):
        joined = torch.cat([x[1:], y * x.shape[0] ** -0.5])
        return F.softmax(joined @ joined.T, dim=-1).reshape(-1) / len(x), x.shape[0] + 1

    ours = compiled(function, device="reference")
    for length in [*range(1, 20), *range(20, 201, 9)]:
        x, y = torch.randn(length, 4), torch.randn(3, 4)
        assert_close(ours(x, y), function(x, y))
    assert len(builds) <= 6


def test_a_size_that_cannot_stay_symbolic_is_specialised():
    def function(x):
        return F.interpolate(x, scale_factor=1.5), x.new_ones(2 ** x.shape[1])

    ours = compiled(function, dynamic=True, device="reference")
    for shape in [(2, 3, 5), (2, 4, 8), (2, 3, 5)]:
        x = torch.randn(shape)
        assert_close(ours(x), function(x))


def test_numbers_may_change_between_calls():
    def function(x, shift, scale):
        return torch.roll(x, 1) * scale + shift + torch.arange(shift, shift + 3)

    ours, x = compiled(function, device="reference"), torch.randn(3)
    for shift, scale in [(2, 0.5), (7, 0.25), (-4, 3.0), (0, 1.0), (1 << 40, 2.0)]:
        assert_close(ours(x, shift, scale), function(x, shift, scale))


def test_inputs_and_buffers_are_mutated():
    def step(norm, x, cache, place):
        cache[:, place] = x[:, :2].mul_(2)
        return norm(x)

    results = []
    for function in (step, compiled(step, device="reference")):
        torch.manual_seed(0)
        norm, x, cache = nn.BatchNorm1d(4), torch.randn(3, 4), torch.zeros(3, 5)
        outputs = [function(norm, x, cache, torch.tensor(place)) for place in ([0, 3], [4, 3])]
        results.append((outputs, x, cache, norm.state_dict()))
    assert_close(*results)


def test_changed_weights_are_seen_with_no_new_program(builds):
    model, x = nn.Linear(8, 4), torch.randn(3, 8)
    ours = compiled(model)
    ours(x)
    for change in (
        lambda: model.weight.mul_(2),
        lambda: model.weight.data.add_(1),  # PyTorch counts no new version for this.
        lambda: model.load_state_dict(nn.Linear(8, 4).state_dict(), assign=True),
    ):
        change()
        assert_close(ours(x), model(x))
    assert len(builds) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_are_not_copied(monkeypatch, dtype):
    launches, bind = [], launcher.CpuLauncher.bind

    def bind_and_note(*args, **options):
        def launch(*memory):
            launches.append({x if isinstance(x, int) else x.ctypes.data for x in memory})
            return bind(*args, **options)(*memory)

        return launch

    monkeypatch.setattr(launcher.CpuLauncher, "bind", bind_and_note)
    x = torch.randn(2, 3, 4, 5).to(dtype, memory_format=torch.channels_last)
    y = torch.randn(5, 4).to(dtype).T
    function = compiled(lambda x, y: x * y)
    results = [function(x, y) for _ in range(2)]  # The second call takes a shorter way.
    assert_close(results, [x * y] * 2, check_stride=True)
    assert launches == [{x.data_ptr(), y.data_ptr(), z.data_ptr()} for z in results]


def test_results_alias_as_they_do_in_eager():
    x = torch.ones(2, 3)
    ours = compiled(lambda x: (x * 1, x.T), device="reference")
    product, view = ours(x)
    product.zero_()
    ours(x)
    assert x.all() and not product.any() and view.data_ptr() == x.data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_inputs_and_of_one_result_are_real(dynamic):
    def function(x):
        doubled = x * 2
        return *x.chunk(2), doubled, doubled[1:, ::2]

    x = torch.randn(5, 6)
    results = compiled(function, dynamic=dynamic, device="reference")(x)
    assert_close(results, function(x), check_stride=True)
    results[2].zero_()
    assert not results[3].any()


def test_autocast_is_followed():
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))
    ours, x = compiled(model, device="reference"), torch.randn(5, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert ours(x).dtype == torch.bfloat16
        assert_close(ours(x), model(x))
    assert_close(ours(x), model(x))


def test_another_device_may_be_named(cuda):
    x = torch.randn(5, 7, device="cuda" if cuda == "cuda" else "cpu")
    ours = compiled(lambda x: x.cos().sum(1), **{} if x.is_cuda else {"device": cuda})
    assert_close(ours(x), x.cos().sum(1))
    assert lumora.torch.reports(ours, x)[0].device == lumora.devices()[cuda].description


@pytest.mark.parametrize("is_fused", [True, False])
def test_attention_is_found_again(is_fused):
    def attention(q, k, v):
        if is_fused:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return (30 * torch.tanh(q @ k.mT / 30)).softmax(-1) @ v

    ours, inputs = compiled(attention), torch.randn(3, 2, 2, 320, 8).unbind()
    assert_close(ours(*inputs), attention(*inputs), rtol=1e-4, atol=1e-4)
    (report,) = lumora.torch.reports(ours, *inputs)
    assert len(report.kernels) == 1 and report.scratch_bytes < 4 * 320 * 320 * 4 / 2


def test_a_fully_masked_row_gives_zeros():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    mask = torch.tensor([[0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1], [1, 1, 1, 1]]).bool()
    result = compiled(F.scaled_dot_product_attention)(q, k, v, mask)
    assert_close(result, F.scaled_dot_product_attention(q, k, v, mask))
    assert not result[:, :, 0].any()


def spectrum(x):
    return torch.fft.rfft(x.sin()).abs() + 1


def test_an_unsupported_operation_is_named_with_the_way_out():
    with pytest.raises(Exception, match=r'_fft_r2c.*test_backend.py:\d+.*"fallback": True'):
        compiled(spectrum)(torch.randn(8))


def test_a_refusal_in_a_built_in_module_names_the_line_that_called_it():
    model = compiled(torch.nn.Linear(2, 2, dtype=torch.complex64))
    with pytest.raises(Exception, match=r"addmm.default of torch.complex64 \(test_backend.py:\d+"):
        model(torch.ones(1, 2, dtype=torch.complex64))


def test_the_fallback_runs_only_that_operation_in_pytorch():
    ours, x = compiled(spectrum, fallback=True, device="reference"), torch.randn(8)
    assert_close(ours(x), spectrum(x))
    assert len(lumora.torch.reports(ours, x)) == 2


def test_the_fallback_takes_sizes_that_depend_on_data():
    def function(x):
        return x[x > 0].exp() * 2

    ours = compiled(function, fallback=True, device="reference")
    for x in ([1.0, -1, 2, 3], [-1.0] * 4, [1.0, -1, -2, -3]):
        assert_close(ours(torch.tensor(x)), function(torch.tensor(x)))


@pytest.mark.parametrize("index", [-1, 5])
def test_a_bad_index_is_refused(index):
    with pytest.raises(IndexError):
        compiled(nn.Embedding(5, 3))(torch.tensor([0, index]))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_failed_call_mutates_no_tensor(needs_gradient):
    count, log = torch.zeros(()), torch.zeros(4)
    weight = torch.ones(5, requires_grad=needs_gradient)

    def function(slots, ids):
        count.add_(1)
        log[slots] = 7.0
        return weight[ids] * count

    ours = compiled(function)
    for slots, ids in [([0, 4], [0, 1]), ([0, 1], [0, 5])]:
        with pytest.raises(IndexError):
            ours(torch.tensor(slots), torch.tensor(ids))
        assert (count.item(), log.tolist()) == (0, [0, 0, 0, 0])
    ours(torch.tensor([0, 1]), torch.tensor([0, 1]))
    assert (count.item(), log.tolist()) == (1, [7, 7, 0, 0])


def test_an_assertion_in_the_model_is_kept():
    def function(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x.log()

    ours = compiled(function, device="reference")
    assert ours(torch.ones(2)).tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="not positive"):
        ours(-torch.ones(2))


def test_random_operations_follow_pytorchs_seed():
    ours = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), device="reference")
    x, drawn = torch.ones(10_000), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        drawn.append(ours(x))
    (first, second), again, other = drawn
    assert torch.equal(first, again[0]) and not torch.equal(first, other[0])
    assert abs((first == 0).float().mean() - 0.25) < 0.02 and abs(first.mean() - 1) < 0.03
    assert abs(((first == 0) & (second == 0)).float().mean() - 0.25**2) < 0.01


def test_it_works_with_gradients_enabled():
    model, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.randn(2, 4)
    with torch.enable_grad():
        results = [f(x).sum() for f in (model, compiled(model, device="reference"))]
        assert_close(*(torch.autograd.grad(y, [*model.parameters()]) for y in results))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"serch": 1}}, "no option 'serch'"),
        ({"options": {"search": -1}}, "search must be"),
        ({"mode": "fastest"}, "no mode"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="lumora", **settings)(torch.ones(2))


def test_a_singular_matrix_is_refused_as_in_eager():
    ours, x = compiled(torch.linalg.inv, device="reference"), torch.randn(3, 3)
    assert_close(ours(x), torch.linalg.inv(x))
    with pytest.raises(RuntimeError, match="singular"):
        ours(torch.zeros(3, 3))
