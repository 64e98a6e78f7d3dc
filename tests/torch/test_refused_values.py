"""Values for which eager PyTorch raises. A compiled function must raise too, and say why."""

from functools import partial

import pytest
import torch
from torch import inf, nan, tensor

import lumora as lm


def compiled(function, **settings):
    options = {"device": "reference"}
    return torch.compile(function, backend="lumora", fullgraph=True, options=options, **settings)


def check_refused(function, ours, x, cause):
    with pytest.raises(RuntimeError):
        function(x)
    with pytest.raises(RuntimeError, match=cause):
        ours(x)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_checks_each_row(replacement):
    def draw(weights):
        return torch.multinomial(weights, 2, replacement)

    ours, good = compiled(draw), [1e-200, 0.0]
    drawn = ours(tensor([good, good[::-1]], dtype=torch.float64))
    assert drawn.tolist() == ([[0, 0], [1, 1]] if replacement else [[0, 1], [1, 0]])
    for bad in ([1, nan], [1, inf], [2, -1], [0, 0]):
        cause = "contains `inf`, `nan` or element < 0" if any(bad) else "sum of probabilities"
        check_refused(draw, ours, tensor([good, bad], dtype=torch.float64), cause)


@pytest.mark.parametrize(
    ("function", "good", "bad", "cause"),
    [
        (torch.bernoulli, 1.0, [1.5, -0.5, nan], r"p to be in \[0, 1\]"),
        (lambda x: torch.normal(1.0, x), 0.0, [-1.0, nan], "std >= 0"),
        (lambda x: torch.div(7, x, rounding_mode="trunc"), 4, [0], "ZeroDivisionError"),
        (lambda x: torch.remainder(7, x), 2, [0], "ZeroDivisionError"),
    ],
)
def test_bad_elements_are_refused(function, good, bad, cause):
    ours = compiled(function)
    assert ours(tensor([good, good])).tolist() == [1, 1]
    for value in bad:
        check_refused(function, ours, tensor([good, value]), cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.multinomial(x, 3), "cannot draw 3 of 2"),
        (lambda x: torch.multinomial(x, 0), "fewer than one"),
        (lambda x: torch.multinomial(x.long(), 1), "floating-point"),
        (lambda x: torch.bernoulli(x, 1.5), "p to be in"),
        (lambda x: x.clone().uniform_(2, 1), "from <= to"),
        (lambda x: x.clone().uniform_(-3e38, 3e38), "fit float32"),
        (lambda x: torch.randint_like(x, 3, 1), "less than 'to'"),
        (lambda x: torch.randint_like(x, 257, dtype=torch.uint8), "does not fit uint8"),
        (lambda x: x[:1] + torch.randperm(257, dtype=torch.uint8), "does not fit uint8"),
    ],
)
def test_bad_settings_are_refused(function, cause):
    check_refused(function, compiled(function), torch.ones(2), cause)


def test_a_masked_assignment_needs_a_value_for_each_selected_element():
    def assign(mask, count):
        x = torch.ones(4)
        x[mask] = torch.arange(5.0, 5 + count)
        return x

    for count in (0, 2):
        function = partial(assign, count=count)
        ours = compiled(function)
        for selected in range(4):
            mask = torch.arange(4) < selected
            if selected == count:
                assert torch.equal(ours(mask), function(mask))
            else:
                check_refused(function, ours, mask, "as many elements as there are values")


def test_masked_scatter_refuses_an_empty_source():
    def scatter(mask):
        return torch.ones(2).masked_scatter(mask, torch.zeros(0))

    ours = compiled(scatter)
    assert ours(tensor([False, False])).tolist() == [1, 1]
    check_refused(scatter, ours, tensor([True, False]), "more elements than the source has")


def test_histc_refuses_data_whose_range_is_not_finite():
    def count(x):
        return torch.histc(x, 3)

    ours, good = compiled(count), tensor([1.0, 2.0, 4.0])
    assert torch.equal(ours(good), count(good))
    for bad in (nan, inf, -inf):
        check_refused(count, ours, tensor([1.0, 2.0, bad]), "not finite")


def test_embedding_bag_checks_its_offsets():
    def pool(offsets):
        table = torch.arange(1.0, 5.0)[:, None]
        return torch.nn.functional.embedding_bag(torch.arange(4), table, offsets, mode="sum")

    ours = compiled(pool)
    assert torch.equal(ours(tensor([0, 4])), pool(tensor([0, 4])))
    check_refused(pool, ours, tensor([1, 2]), r"offsets\[0\]")
    check_refused(pool, ours, tensor([0, 5]), r"offsets\[-1\]")


def test_an_exported_model_names_the_cause(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.remainder(7, x)

    lm.export(Model(), tmp_path / "model.lumora", tensor([[2], [4]]), batch="rows")
    loaded = lm.load(tmp_path / "model.lumora", device="reference")
    assert loaded(tensor([[2], [4]])).tolist() == [[1], [3]]
    with pytest.raises(IndexError, match="divided by zero"):
        loaded(tensor([[2], [0]]))


def test_programs_for_different_sizes_keep_their_own_checks():
    def function(x, divisor):
        return x // divisor, torch.randint_like(x, divisor + 1, dtype=torch.uint8)

    ours, x = compiled(function, dynamic=True), tensor([7, 9])
    for divisor in (3, -1, 3, 300, 2):
        if 0 < divisor < 256:
            assert torch.equal(ours(x, divisor)[0], x // divisor)
        else:
            with pytest.raises(RuntimeError, match="randint"):
                ours(x, divisor)
