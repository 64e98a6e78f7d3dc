import numpy as np
import pytest
from support.service import Server

import lumora as lm


@pytest.fixture(scope="session")
def weights():
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in ((4, 8), (8, 3))]


@pytest.fixture(scope="session")
def perceptron(tmp_path_factory, weights):
    """A file that takes `x`, of `[batch, 4]`."""
    path, batch = tmp_path_factory.mktemp("files") / "tiny.lumora", lm.Dim("batch", 32, buckets=())

    def forward(x):
        return lm.maximum(x @ weights[0], 0) @ weights[1]

    compiled = lm.compile(forward, dynamic={"x": {0: batch}})
    lm.export(compiled, path, np.zeros((2, 4), np.float32), batch="batch")
    return path


@pytest.fixture
def serve(tmp_path):
    """Starts a server with these flags. All of one test's servers have the same folder.

    Each upload compiles in an empty cache, so these servers interpret unless `device` is given.
    """
    started = []

    def start(*flags, device="reference"):
        started.append(Server(tmp_path / "data", "--device", device, *flags))
        return started[-1]

    yield start
    for server in started:
        server.stop()
