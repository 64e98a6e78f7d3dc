"""Programs from `torch.compile` are reported at the lines of the user's module."""

import inspect

import torch

import lumora.torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(4, 3))

    def forward(self, x):
        y = self.layers(x)
        return y.sin().sum()


def test_both_passes_name_the_users_line_and_layer():
    compiled = torch.compile(Model(), backend=lumora.torch.backend, options={"device": "reference"})
    with torch.enable_grad():
        forward, backward = lumora.torch.reports(lambda: compiled(torch.ones(5, 4)).backward())
    first = inspect.getsourcelines(Model.forward)[1]
    linear, last = f"test_lines.py:{first + 1} Linear[1]", f"test_lines.py:{first + 2}"
    assert {x.line for x in forward.graph.leaves("reduce")} == {linear, last}
    assert {x.line for x in backward.graph.leaves("reduce")} == {f"{linear} (gradient)"}
    assert {x.line for x in backward.graph.leaves("sin")} == {f"{last} (gradient)"}
