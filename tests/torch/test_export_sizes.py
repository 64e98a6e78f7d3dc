"""A module's export finds the sizes that depend on the named ones, and explains its failures."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import lumora as lm
from lumora.cli import main


class Binary(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


@pytest.fixture
def again(tmp_path):
    def run(source, *args, **kwargs):
        lm.export(source, tmp_path / "m.lumora", *args, **kwargs)
        return lm.load(tmp_path / "m.lumora", device="reference")

    return run


def encoding(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, length // 2 + 1 :] = 0
    ids, types = torch.randint(20, mask.shape), torch.randint(2, mask.shape)
    return transformers.BatchEncoding(
        {"input_ids": ids, "token_type_ids": types, "attention_mask": mask}
    )


@pytest.mark.parametrize(
    ("family", "example"),
    [
        ("distilbert", (8, 8)),
        ("bert", (1, 1)),
        pytest.param("gpt2", (1, 5), marks=pytest.mark.slow),
    ],
)
def test_a_tokenizers_output_needs_one_length_and_one_batch(again, family, example):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=20, **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    dims = {"input_ids:1": 12, "batch": lm.Dim("batch", 9, buckets=())}
    loaded = again(model, encoding(*example), dims=dims, batch="input_ids:0")
    assert {port.shape for port in loaded.inputs.values()} == {("batch", "input_ids_1")}
    for given in (encoding(3, 11), encoding(1, 1)):
        wanted = model(**given).last_hidden_state.detach()
        for found in (loaded(given), loaded(**given)):
            np.testing.assert_allclose(found["last_hidden_state"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "example", "call", "is_dynamic"),
    [
        (lambda x, y: x + y[1:], [(3,), (4,)], [(8,), (9,)], [1, 1]),
        (lambda x, y: x[2:] + y, [(5,), (3,)], [(8,), (6,)], [1, 1]),
        (lambda x, y: x.flatten() + y, [(3, 2), (6,)], [(8, 2), (16,)], [1, 0, 1]),
        (lambda x, y: x + y[:, None], [(3, 3), (3,)], [(8, 3), (8,)], [1, 0, 1]),
        (lambda x, y: x @ y, [(3, 3), (3, 3)], [(8, 3), (3, 3)], [1, 0, 0, 0]),
        (lambda x, y: x @ x + y, [(3, 3), ()], [(8, 8), ()], [1, 1]),
        (lambda x, y: x + y, [(1, 4), (1, 4)], [(8, 4), (1, 4)], [1, 0, 0, 0]),
        (lambda x, y: torch.cat([x, y.T], 1), [(1, 4), (1, 1)], [(8, 4), (1, 8)], [1, 0, 0, 1]),
    ],
    ids=["more", "fewer", "factor", "equal", "unrelated", "square", "broadcast", "one"],
)
def test_only_the_sizes_that_must_follow_do(again, function, example, call, is_dynamic):
    loaded = again(Binary(function), *map(torch.randn, example), dims={"x:0": 8})
    assert [isinstance(n, str) for x in loaded.inputs.values() for n in x.shape] == is_dynamic
    args = [*map(torch.randn, call)]
    np.testing.assert_allclose(loaded(*args), function(*args), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x + y.reshape(3, 4), "only where y:0 is 3: leave it out of dims"),
        (lambda x, y: x if y.sum() > 0 else -x, r"values .*\(test_export_sizes.py:\d+\): use"),
        (lambda x, y: x @ y, r"given x: float32\[3, 4\], y: .*sizes.py:\d+\): check that"),
    ],
)
def test_a_failure_of_the_tracer_is_short_and_keeps_its_cause(again, function, message):
    with pytest.raises(lm.LumoraError, match=message) as caught:
        again(Binary(function), torch.ones(3, 4), torch.ones(3, 4), dims={"y:0": 8})
    assert caught.value.__cause__ and len(str(caught.value)) < 400


def test_a_pt2_file_needs_one_bound_for_related_sizes(tmp_path):
    def function(x, y):
        return x + y[torch.arange(x.shape[0])][:, 1:]

    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    example = torch.ones(2, 3), torch.ones(2, 4)
    program = torch.export.export(Binary(function), example, dynamic_shapes=shapes)
    torch.export.save(program, source := tmp_path / "m.pt2")
    options = ["--batch", "x:0", "--dim", "x:1=6", "--device", "reference"]
    assert main(["export", str(source), "-o", str(tmp_path / "m.lumora"), *options]) == 0
    loaded = lm.load(tmp_path / "m.lumora", device="reference")
    x, y = torch.randn(5, 6), torch.randn(5, 7)
    np.testing.assert_allclose(loaded(x, y), function(x, y), atol=1e-5)


def test_an_object_that_a_file_cannot_hold_is_named(again):
    with pytest.raises(lm.LumoraError, match="the input 'y' is a set"):
        again(Binary(torch.add), torch.ones(2), {1})
    with pytest.raises(lm.LumoraError, match=r"the result\['extra'\] is a set"):
        again(Binary(lambda x, y: {"x": x, "extra": {y}}), torch.ones(2), 1)
