"""What `torch.compile` must give on every back end. `tests/torch` has the longer tables."""

import pytest
import torch
from torch.nn import functional as F  # noqa: N812
from torch.testing import assert_close


def compiled(function, device):
    torch.compiler.reset()
    return torch.compile(function, backend="lumora", fullgraph=True, options={"device": device})


@pytest.mark.usefixtures("with_and_without_search")
def test_scalars_are_rounded_to_half_types_as_in_eager(device):
    def function(x, y, scalar):
        return torch.relu(x + 1.3), y - scalar, x * 1.3, scalar * y, x % 1.3

    results = []
    for run in (function, compiled(function, device)):
        x = torch.tensor([-1.3, 1.3, 3.9, 0.7], dtype=torch.bfloat16, requires_grad=True)
        outputs = run(x, x.detach().half(), torch.tensor(1.297))
        results.append((outputs, torch.autograd.grad(outputs[0].sum(), x)))
    assert_close(*results, rtol=0, atol=0)
    outputs, (gradient,) = results[1]
    assert outputs[0][0] == 0 and gradient[0] == 0


@pytest.mark.usefixtures("with_and_without_search")
def test_uint8_images_are_resized_and_bad_weights_are_refused(device):
    def function(image, weights):
        resized = F.interpolate(image, (1, 8), mode="bicubic", antialias=True)
        return resized.flatten(), torch.multinomial(weights, 2, replacement=True)

    ours, image = compiled(function, device), torch.tensor([[[[0, 0, 255, 255]]]]).byte()
    resized, drawn = ours(image, torch.tensor([0.0, 3.0]))
    assert resized.tolist() == [0, 0, 0, 52, 203, 255, 255, 255] and drawn.tolist() == [1, 1]
    for weights, cause in (([1, torch.nan], "nan"), ([0.0, 0.0], "sum of probabilities")):
        with pytest.raises(RuntimeError, match=cause):
            ours(image, torch.tensor(weights))
