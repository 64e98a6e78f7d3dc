"""The gradient of each differentiable operation, against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional as F  # noqa: N812

import lumora as lm
from lumora import train

INDEX = np.array([[2, 0, 2], [1, 2, -1]])
ROWS = np.array([2, 0, 2, 2])


def same(name, *shapes, low=-2.0, high=2.0, theirs=None, **settings):
    """A function that has one name and one set of arguments in both libraries."""
    module = lm.linalg if name.startswith("linalg.") else lm
    ours = getattr(module, name.rpartition(".")[2])
    other = theirs or getattr(torch.linalg if module is lm.linalg else torch, ours.__name__)
    return case(
        name,
        lambda *xs: ours(*xs, **settings),
        lambda *xs: other(*xs, **settings),
        *shapes or [(3, 4)],
        low=low,
        high=high,
    )


def case(name, ours, theirs, *shapes, low=-2.0, high=2.0):
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(low, high, shape) for shape in shapes]
    return pytest.param(ours, theirs or ours, arrays, id=name)


def definite(x):
    return x @ x.mT + x.mT @ x


def recur(carry, x, w, tanh):
    carry = tanh(carry @ w + x)
    return carry, carry * x


def scanned(h, xs, w, reverse):
    last, ys = lm.scan(lambda h, x: recur(h, x, w, lm.tanh), h, xs, reverse=reverse)
    return ys + last


def unrolled(h, xs, w, reverse):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        h, y = recur(h, x, w, torch.tanh)
        ys.append(y)
    return torch.stack(ys[::-1] if reverse else ys) + h


def set_in_turn(x, values):
    x = x.clone()
    for row, value in zip(ROWS, values, strict=True):
        x[row] = value
    return x


def reduced(how):
    index = torch.tensor(ROWS)[:, None].expand(4, 4)
    return lambda x, values: x.scatter_reduce(0, index, values, how)


EVERYWHERE = """abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor negative positive relu
round sigmoid sign sin sinh square tan tanh trunc"""
POSITIVE = "digamma lgamma log log10 log1p log2 reciprocal rsqrt sqrt"
BINARY = (
    "add atan2 copysign divide fmod hypot logaddexp maximum minimum multiply remainder subtract"
)
ACTIVATIONS = {"silu": F.silu, "softplus": F.softplus, "gelu": F.gelu, "elu": F.elu, "mish": F.mish}
ACTIVATIONS |= {"selu": F.selu, "leaky_relu": F.leaky_relu, "log_sigmoid": F.logsigmoid}
ACTIVATIONS |= {"hard_swish": F.hardswish}
IMAGE = (2, 4, 7, 6)
CASES = [
    *(same(name) for name in EVERYWHERE.split()),
    *(same(name, low=0.1, high=9) for name in POSITIVE.split()),
    *(same(name, low=-0.95, high=0.95) for name in ("acos", "asin", "atanh", "erfinv")),
    *(same(name, (3, 1), (2, 1, 4)) for name in BINARY.split()),
    *(same(name, theirs=f, low=-5, high=5) for name, f in ACTIVATIONS.items()),
    same("acosh", low=1.1, high=9),
    same("pow", (3, 4), (4,), low=0.2),
    case("pow of a negative", lambda x: x**3 + x**-2 + x**21, None, (5,)),
    case(
        "gelu by tanh",
        lambda x: lm.gelu(x, approximate=True),
        lambda x: F.gelu(x, approximate="tanh"),
        (9,),
    ),
    case("clip", lm.clip, torch.clip, (9,), (9,), (9,)),
    case(
        "where",
        lambda a, b: lm.where(a > b, a * b, b),
        lambda a, b: torch.where(a > b, a * b, b),
        (3, 4),
        (4,),
    ),
    *(
        same(name, axis=1)
        for name in ("sum", "prod", "mean", "logsumexp", "softmax", "log_softmax")
    ),
    *(same(name, axis=0, correction=1) for name in ("var", "std")),
    same("max", theirs=torch.amax, axis=1),
    same("min", theirs=torch.amin, axis=(0, 1)),
    same("cumulative_sum", (2, 37), theirs=torch.cumsum, axis=1),
    same("cumulative_prod", theirs=torch.cumprod, axis=1),
    case("cumulative_max", lambda x: lm.cumulative_max(x), lambda x: x.cummax(0)[0], (40,)),
    case("sort", lm.sort, lambda x: x.sort()[0], (2, 9)),
    case("top_k", lambda x: lm.top_k(x, 3)[0], lambda x: x.topk(3)[0], (2, 9)),
    same("diff"),
    same("matmul", (2, 1, 3, 4), (3, 4, 4)),
    case("a square product", lambda x: x @ x @ x[0], None, (4, 4)),
    case(
        "einsum",
        lambda a, b: lm.einsum("iij,jk->ki", a, b),
        lambda a, b: torch.einsum("iij,jk->ki", a, b),
        (3, 3, 4),
        (4, 2),
    ),
    case("slices", lambda x: x[1:, ::2].T * x[1, 1::3], None, (3, 5)),
    case(
        "slices backwards", lambda x: x[::-2, 3:0:-1], lambda x: x.flip(0)[::2, 1:4].flip(1), (6, 5)
    ),
    case("an empty slice", lambda x: x[2:2].sum() + x, None, (3,)),
    case("reshape", lambda x: x.mT.reshape(2, 6), None, (3, 4)),
    case(
        "concat",
        lambda a, b: lm.concat([a, b, a], axis=1),
        lambda a, b: torch.cat([a, b, a], 1),
        (3, 1),
        (3, 2),
    ),
    case("roll", lambda x: lm.roll(x, 2, axis=1), lambda x: x.roll(2, 1), (3, 4)),
    case("tile", lambda x: lm.tile(x, (2, 3)), lambda x: x.tile(2, 3), (3, 4)),
    same("tril"),
    case(
        "pad",
        lambda x: lm.pad(x, [(0, 0), (2, 1)], mode="reflect"),
        lambda x: F.pad(x, (2, 1), "reflect"),
        (3, 4),
    ),
    case(
        "windows",
        lambda x: lm.sliding_window(x, 3, 0, step=2),
        lambda x: x.unfold(0, 3, 2),
        (10, 2),
    ),
    case("repeated indices", lambda x: x[INDEX] * x[INDEX, INDEX, None], None, (3, 4)),
    case("at.set", lambda x, v: x.at[ROWS].set(v), set_in_turn, (3, 4), (4, 4)),
    case("at.add", lambda x, v: x.at[ROWS].add(v), reduced("sum"), (3, 4), (4, 4)),
    case("at.max", lambda x, v: x.at[ROWS].max(v), reduced("amax"), (3, 4), (4, 4)),
    case("at.multiply", lambda x, v: x.at[ROWS].multiply(v), reduced("prod"), (3, 4), (4, 4)),
    same(
        "conv",
        IMAGE,
        (6, 2, 3, 2),
        (6,),
        theirs=F.conv2d,
        stride=(2, 1),
        padding=1,
        dilation=(1, 2),
        groups=2,
    ),
    same("conv", IMAGE, (3, 4, 2, 2), theirs=F.conv2d, stride=(2, 3)),
    same("conv_transpose", IMAGE, (4, 3, 3, 3), theirs=F.conv_transpose2d, stride=2, padding=1),
    case(
        "max_pool",
        lambda x: lm.max_pool(x, 3, stride=2, padding=1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        IMAGE,
    ),
    case("avg_pool", lambda x: lm.avg_pool(x, 2), lambda x: F.avg_pool2d(x, 2), IMAGE),
    case(
        "resize",
        lambda x: lm.resize(x, (9, 4), mode="linear"),
        lambda x: F.interpolate(x, (9, 4), mode="bilinear"),
        IMAGE,
    ),
    case(
        "grid_sample",
        lm.grid_sample,
        lambda *xs: F.grid_sample(*xs, align_corners=False),
        IMAGE,
        (2, 3, 3, 2),
        low=-1,
        high=1,
    ),
    case("layer_norm", lm.layer_norm, lambda x, *p: F.layer_norm(x, [4], *p), (3, 4), (4,), (4,)),
    case("group_norm", lambda x: lm.group_norm(x, 2), lambda x: F.group_norm(x, 2), IMAGE),
    same("linalg.vector_norm", axis=1),
    same("linalg.solve", (3, 3), (3, 2)),
    same("linalg.inv", (2, 3, 3)),
    same("linalg.det", (2, 3, 3)),
    case(
        "cholesky",
        lambda x: lm.linalg.cholesky(definite(x)),
        lambda x: torch.linalg.cholesky(definite(x)),
        (3, 3),
    ),
    case(
        "eigvalsh",
        lambda x: lm.linalg.eigvalsh(definite(x)),
        lambda x: torch.linalg.eigvalsh(definite(x)),
        (3, 3),
    ),
    same("linalg.svdvals", (4, 3)),
    *(
        case(
            f"scan {r}",
            lambda *xs, r=r: scanned(*xs, r),
            lambda *xs, r=r: unrolled(*xs, r),
            (2, 3),
            (5, 2, 3),
            (3, 3),
        )
        for r in (False, True)
    ),
]


def expected(function, arrays):
    """The result, a gradient for it, and the gradients that PyTorch makes of that."""
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    result = function(*tensors)
    seed = torch.linspace(-1, 2, result.numel(), dtype=result.dtype).reshape(result.shape)
    gradients = torch.autograd.grad(result, tensors, seed, materialize_grads=True)
    return result.detach().numpy(), seed.numpy(), [g.numpy() for g in gradients]


@pytest.mark.parametrize(("ours", "theirs", "arrays"), CASES)
def test_it_agrees_with_pytorch(ours, theirs, arrays):
    value, seed, gradients = expected(theirs, arrays)
    result, pullback = train.vjp(ours, *arrays)
    assert_allclose(result, value, rtol=1e-9, atol=1e-11)
    for found, wanted in zip(pullback(seed), gradients, strict=True):
        assert_allclose(found, wanted, rtol=1e-8, atol=1e-10)


MOVING = ("slices", "repeated indices", "at.set", "conv", "max_pool", "layer_norm", "scan True")


def test_compiled_gradients_agree_too(device):
    cases = [c.values for c in CASES if c.id in MOVING]
    arrays = [[x.astype(np.float32) for x in arrays] for _, _, arrays in cases]
    wanted = [expected(theirs, xs)[1:] for (_, theirs, _), xs in zip(cases, arrays, strict=True)]

    def program(arrays, seeds):
        triples = zip(cases, arrays, seeds, strict=True)
        return [train.vjp(ours, *xs)[1](seed) for (ours, _, _), xs, seed in triples]

    results = lm.compile(program, device=device)(arrays, [seed for seed, _ in wanted])
    for found, (_, gradients) in zip(results, wanted, strict=True):
        for ours, theirs in zip(found, gradients, strict=True):
            assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


KINKS = [
    ("abs", lm.abs, torch.abs, [0.0, -0.0]),
    ("relu", lm.relu, torch.relu, [0.0]),
    ("clip", lambda x: lm.clip(x, 0, 1), lambda x: x.clip(0, 1), [0.0, 1.0]),
    ("maximum", lambda x: lm.maximum(x[0], x[1]), lambda x: x[0].maximum(x[1]), [1.0, 1.0]),
    ("max", lm.max, torch.amax, [3.0, 1.0, 3.0]),
    ("prod, one zero", lm.prod, torch.prod, [3.0, 0.0, 2.0]),
    ("prod, two zeros", lm.prod, torch.prod, [0.0, 0.0, 2.0]),
    ("norm", lm.linalg.vector_norm, torch.linalg.vector_norm, [0.0, 0.0]),
    ("std", lm.std, lambda x: x.std(correction=0), [2.0, 2.0]),
    ("pow", lambda x: x[0] ** x[1:], None, [0.0, 0.0, 1.0, 2.5]),
    ("a masked softmax", lm.softmax, lambda x: x.softmax(0), [-np.inf, 1e4, 1e4 - 1]),
]


@pytest.mark.parametrize(("name", "ours", "theirs", "x"), KINKS, ids=[kink[0] for kink in KINKS])
def test_at_kinks_it_chooses_as_pytorch_does(name, ours, theirs, x):
    _, seed, (gradient,) = expected(theirs or ours, [np.array(x)])
    assert_allclose(train.vjp(ours, np.array(x))[1](seed)[0], gradient, atol=1e-12)


def test_saturated_functions_keep_accurate_gradients(device):
    x = np.array([-3e38, -200, -80, -20, -1e-9, 0, 15, 40, 89, 200, 3e38], np.float32)
    functions = lm.tanh, lm.sigmoid, lm.softplus, lm.silu, lm.gelu, lm.log_sigmoid, lm.asinh
    compiled = lm.compile(lambda x: [lm.vmap(train.grad(f))(x) for f in functions], device=device)
    x64 = torch.tensor(x).double()
    rising, falling = x64.sigmoid(), (-x64).sigmoid()
    density = (-x64 * x64 / 2).exp() / (2 * torch.pi) ** 0.5
    slopes = [
        x64.cosh() ** -2,
        rising * falling,
        rising,
        rising + x64 * rising * falling,
        (-x64 / 2**0.5).erfc() / 2 + x64 * density,
        falling,
        (1 + x64 * x64).rsqrt(),
    ]
    for found, slope in zip(compiled(x), slopes, strict=True):
        assert_allclose(found, slope, rtol=2e-5, atol=1e-37)
