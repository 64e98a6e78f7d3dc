import numpy as np
import pytest
import torch
from support.tiny_families import assert_agrees

import lumora as lm
from lumora import graph, nn


def pair(name, inputs, hidden):
    torch.manual_seed(0)
    module = getattr(torch.nn, name)(inputs, hidden, 2, batch_first=True)
    params = {key: x.numpy() for key, x in module.state_dict().items()}
    return lambda x: getattr(nn, name)(inputs, hidden, 2)(params, x)[0], module


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_each_layer_is_one_scan_with_its_input_product_outside(name):
    function, module = pair(name, 3, 5)
    x = np.random.default_rng(0).standard_normal((2, 7, 3), np.float32)
    compiled = lm.compile(function, device="reference")
    assert_agrees(np.asarray(compiled(x)), module(torch.from_numpy(x))[0])
    outside = list(graph.walk(compiled.report(x).graph.outputs))
    assert sum(node.op == "scan" for node in outside) == 2
    # One product for each layer, over all 7 steps of both rows.
    products = [node for node in outside if node.op == "reduce"]
    assert [np.prod(node.shape) for node in products] == [7 * 2 * len(module.bias_ih_l0)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "batch"), [("LSTM", 1), ("LSTM", 32), ("GRU", 3)])
def test_two_compiled_layers_match_pytorch_over_200_steps(name, batch):
    function, module = pair(name, 256, 256)
    x = np.random.default_rng(0).standard_normal((batch, 200, 256), np.float32)
    assert_agrees(np.asarray(lm.compile(function)(x)), module(torch.from_numpy(x))[0])
