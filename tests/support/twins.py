"""The training benchmark's models, beside their twins in PyTorch."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from lumora import train

with mock.patch.object(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path]):
    import training_models as models
    import training_peers as peers

__all__ = ["assert_close", "from_torch", "models", "peers"]


def from_torch(named):
    """A nested tree of arrays from dotted names."""
    tree = {}
    for name, value in named:
        *path, last = name.split(".")
        level = tree
        for key in path:
            level = level.setdefault(key, {})
        level[last] = value.detach().numpy().copy()
    return tree


def assert_close(ours, theirs, tolerance=1e-5):
    """Two trees, whose leaves may come from either library."""
    ours, theirs = train.named_leaves(ours), train.named_leaves(theirs)
    assert set(ours) == set(theirs)
    for name, expected in theirs.items():
        expected = expected.detach().numpy() if torch.is_tensor(expected) else np.asarray(expected)
        actual = np.asarray(ours[name])
        np.testing.assert_allclose(
            actual, expected, tolerance, tolerance, err_msg=name, strict=True
        )
