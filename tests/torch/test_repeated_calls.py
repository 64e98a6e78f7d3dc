"""Calls after the first pass addresses, and may skip AOTAutograd. Eager PyTorch is the oracle."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lumora.torch import backend, segment


def compile_whole(function, **settings):
    return torch.compile(function, backend=backend, fullgraph=True, **settings)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_repeated_call_converts_no_tensor(dynamic, monkeypatch):
    def function(x, y):
        return x + y, (x > 0), x.bfloat16()

    compiled, y = compile_whole(function, dynamic=dynamic), torch.randn(5)
    images = [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last) for _ in range(4)]
    results = [compiled(x, y) for x in images[:2]]
    monkeypatch.delattr(segment, "_to_argument")
    results += [compiled(x, y) for x in images[2:]]
    for found, x in zip(results, images, strict=True):
        assert_close(found, function(x, y), check_stride=True)


def test_large_results_stay_apart():
    compiled = compile_whole(lambda x: (x + 1).bfloat16())
    inputs = [torch.randn(300, 400).T for _ in range(5)]
    rows = [compiled(x)[0] for x in inputs]
    assert_close(rows, [(x + 1).bfloat16()[0] for x in inputs], check_stride=True)


def test_a_repeated_call_takes_an_unaligned_tensor_and_reports_errors():
    compiled = compile_whole(lambda x, index, divisor: x[index] // divisor)
    x, index, divisor = torch.arange(4), torch.tensor([3]), torch.tensor([2])
    unaligned = torch.frombuffer(bytearray(33), dtype=torch.int64, offset=1).copy_(x)
    for table in (x, x, unaligned):
        assert compiled(table, index, divisor).tolist() == [1]
        with pytest.raises(IndexError):
            compiled(table, index + 1, divisor)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            compiled(table, index, divisor * 0)


@pytest.mark.parametrize("freezing", [False, True])
def test_a_parameter_whose_data_is_swapped_is_read_anew(freezing):
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 3))

        def forward(self, x):
            return (x * self.weight).float()

    model, x = Scale(), torch.randn(3, 3)
    compiled = compile_whole(model, options={"freezing": freezing})
    for data in (torch.randn(3, 3), torch.randn(3, 3).T, torch.randn(3, 3).half()):
        model.weight.data = data
        for _ in range(2):
            assert_close(compiled(x), model(x))


@torch.enable_grad()
def test_a_saved_tensor_may_come_back_in_another_layout():
    compiled = compile_whole(lambda x: (x * x).sum())
    for unpack in (lambda x: x, lambda x: x, lambda x: x.T.contiguous().T):
        x = torch.randn(3, 3, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            compiled(x).backward()
        assert_close(x.grad, 2 * x)


def test_each_repeated_call_draws_a_new_seed():
    compiled, x = compile_whole(torch.rand_like), torch.empty(8)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second)
