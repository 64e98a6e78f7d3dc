import re
from pathlib import Path

import numpy as np
import pytest

import lumora as lm

MANUAL = (Path(__file__).parents[2] / "docs/build.md").read_text("utf-8")


@pytest.fixture(scope="session")
def manual():
    """The manual's examples, by language."""
    return lambda language: re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


@pytest.fixture(scope="session")
def small_file(tmp_path_factory):
    """The manual's layer, with one bucket."""
    weight = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
    rows = lm.Dim("rows", max=64, buckets=())
    layer = lm.compile(lambda x: lm.tanh(x @ weight), dynamic=[{0: rows}])
    path = tmp_path_factory.mktemp("small") / "layer.lumora"
    lm.export(layer, path, np.zeros((2, 4), np.float32))
    return path


@pytest.fixture(scope="session")
def small_folder(small_file):
    lm.built.build(small_file, small_file.with_name("layer"))
    return small_file.with_name("layer")
