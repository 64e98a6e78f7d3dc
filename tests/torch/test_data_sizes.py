"""Sizes that depend on data, and random numbers, through `torch.compile` and through export."""

import numpy as np
import pytest
import torch

import lumora as lm
from lumora.runtime import staged


def regulate_length(x):
    """As a speech model stretches each phoneme by its duration."""
    durations = (x[:, 0].clamp(min=0) * 3).long()
    return x.repeat_interleave(durations, dim=0).tanh()


def count_up(x):
    n = (x > 0).sum().item()
    torch._check(n >= 0)
    return torch.arange(n) * x[0, 0] + torch.ones(n)


def update_rows(x):
    chosen, y = x[:, 0] > 0, x.clone()
    y[chosen] = x[chosen].tanh() * 2
    y[chosen, 1] = 7.0
    return y


FUNCTIONS = {
    "nonzero": lambda x: (x > 0).nonzero(),
    "where": lambda x: torch.where(x > 0),
    "mask": lambda x: x[x > 0].exp().sum(),
    "rows": lambda x: (x[x[:, 0] > 0] @ x.T).softmax(-1),
    "columns": lambda x: x[:, x[0] > 0] + 1,
    "masked_select": lambda x: torch.masked_select(x, x[:1] > 0),
    "two_masks": lambda x: x[x > 0] * (-x)[-x < 0],
    "joined": lambda x: torch.cat([x[x > 0], x[x < 0], x[0]]),
    "first_few": lambda x: x[x > 0][:3],
    "last_few": lambda x: x[x > 0][-3:] * 2,
    "inner_steps": lambda x: x[x > 1][-4:-1:2] * 2,
    "softmax": lambda x: x[x > 0].softmax(0),
    "count_down": lambda x: torch.arange((x > 0).sum().item(), 0, -2),
    "padded": lambda x: torch.nn.functional.pad(x, ((x[0] > 0).sum().item(), 0)),
    "sorted": lambda x: x[x > 0].sort().values,
    "unique": lambda x: torch.unique(x.round(), return_inverse=True, return_counts=True),
    "unique_rows": lambda x: torch.unique(x > 0, dim=0, return_counts=True),
    "runs": lambda x: torch.unique_consecutive(x > 0, return_inverse=True, return_counts=True),
    "bincount": lambda x: torch.bincount((x.flatten().abs() * 2).long(), minlength=2),
    "head": lambda x: x[: (x[:, 0] > 0).sum().item()],
    "tail": lambda x: x[-(x[:, 0] > 0).sum().item() :],
    "regulate_length": regulate_length,
    "count_up": count_up,
    "update_rows": update_rows,
}


def inputs():
    """Random ones, and then those that select nothing and everything."""
    random = [torch.randn(6, 4, generator=torch.Generator().manual_seed(i)) for i in range(2)]
    return [*random, -random[0].abs(), random[0].abs()]


def compiled(function, device="reference", **settings):
    options = {"device": device}
    return torch.compile(function, backend="lumora", fullgraph=True, options=options, **settings)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def as_torch(results):
    return lm.train.map_tree(lambda x: torch.from_numpy(np.array(x)), results)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_functions_match_pytorch(name):
    function = compiled(FUNCTIONS[name])
    for x in inputs():
        torch.testing.assert_close(function(x), FUNCTIONS[name](x))


@pytest.mark.parametrize("name", ["rows", "unique", "regulate_length", "count_up", "head"])
def test_exported_functions_match_pytorch(name, tmp_path):
    lm.export(Module(FUNCTIONS[name]), tmp_path / "f.lumora", inputs()[0], dims={"x:0": 64})
    loaded = lm.load(tmp_path / "f.lumora", device="reference")
    for x in [*inputs(), torch.randn(40, 4)]:
        torch.testing.assert_close(as_torch(loaded(x.numpy())), FUNCTIONS[name](x))


def test_a_saved_program_keeps_its_data_sizes(tmp_path):
    from lumora.torch import to_exportable

    program = torch.export.export(Module(FUNCTIONS["rows"]), (inputs()[0],))
    torch.export.save(program, tmp_path / "f.pt2")
    lm.formats.save(tmp_path / "f.lumora", {"main": to_exportable(tmp_path / "f.pt2")})
    loaded = lm.load(tmp_path / "f.lumora", device="reference")
    for x in inputs():
        torch.testing.assert_close(as_torch(loaded(x.numpy())), FUNCTIONS["rows"](x))


DIFFERENTIATED = "mask rows masked_select regulate_length last_few inner_steps softmax padded"


@pytest.mark.parametrize("name", DIFFERENTIATED.split())
@torch.enable_grad()
def test_gradients_match_pytorch(name):
    function = compiled(FUNCTIONS[name])
    for x in inputs():
        x.requires_grad_()
        found, expected = (f(x).square().sum() for f in (function, FUNCTIONS[name]))
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (found, expected)))


def test_a_new_count_compiles_nothing_within_a_bucket(monkeypatch):
    built, build = [], staged.build_program
    monkeypatch.setattr(staged, "build_program", lambda *x: built.append(x) or build(*x))
    function = compiled(lambda x: x[x > 0] * 2, "cpu")
    for count in (20, 200, 17, 256):
        x = count - torch.arange(300.0)
        torch.testing.assert_close(function(x), x[:count] * 2)
    assert len(built) == 2  # One program for each stage.


def test_an_exported_program_draws_from_the_callers_seed(tmp_path):
    module = Module(lambda x: x + torch.randn_like(x) * 2 + torch.rand(x.shape))
    lm.export(module, tmp_path / "f.lumora", torch.zeros(20_000))
    loaded, x = lm.load(tmp_path / "f.lumora", device="reference"), np.zeros(20_000, np.float32)
    seeded = np.asarray(loaded(x, seed=5))
    np.testing.assert_array_equal(loaded.run({"x": x, "seed": 5})["output"], seeded)
    assert not np.array_equal(loaded(x, seed=6), seeded)
    assert not np.array_equal(loaded(x), loaded(x))
    assert seeded.mean() == pytest.approx(0.5, abs=0.06)  # Four standard errors.
    assert seeded.var() == pytest.approx(4 + 1 / 12, rel=0.04)
