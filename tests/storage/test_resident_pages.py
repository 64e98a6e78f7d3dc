"""A file's pages do not stay in a process's memory after they were hashed, quantised or packed."""

import sys
from pathlib import Path

import numpy as np
import pytest

import lumora as lm
from lumora.models.quantization.cache import quantize_weights
from lumora.storage import SourceArray, map_file, release_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self/smaps")
VALUES = np.random.default_rng(0).standard_normal((2048, 1024), np.float32)


@pytest.fixture
def path(tmp_path):
    VALUES.tofile(tmp_path / "matrix")
    return tmp_path / "matrix"


def mapped(path):
    return map_file(path).view(np.float32).reshape(VALUES.shape)


def resident_share(path):
    mappings = Path("/proc/self/smaps").read_text().split(f"{path}\n")[1:]
    assert mappings
    return sum(1024 * int(x.split("Rss:")[1].split()[0]) for x in mappings) / VALUES.nbytes


def test_released_pages_can_be_read_again(path):
    matrix = mapped(path)
    np.testing.assert_array_equal(matrix, VALUES)
    assert resident_share(path) == 1
    release_pages(matrix[:1023:-1])
    assert resident_share(path) == 0.5
    np.testing.assert_array_equal(matrix, VALUES)


def test_an_array_in_memory_is_left_alone():
    release_pages(copy := VALUES.copy())
    np.testing.assert_array_equal(copy, VALUES)


@pytest.mark.parametrize(
    "read",
    [
        SourceArray,
        lambda matrix: quantize_weights({"matrix": matrix}, "q4"),
        lambda matrix: lm.compile(lambda x: x @ lm.asarray(matrix).T, search=0)(VALUES[:8]),
    ],
    ids=["hashed", "quantised", "packed"],
)
def test_an_original_does_not_stay_resident(path, read, tmp_path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))
    read(matrix := mapped(path))
    assert resident_share(path) < 0.1
    np.testing.assert_array_equal(matrix, VALUES)
