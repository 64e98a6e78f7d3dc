"""Lumora's safetensors files agree with those of the `safetensors` library."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from lumora.formats import read_safetensors, write_safetensors

TENSORS = {
    "flags": np.array([True, False, True]),
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "empty": np.zeros((0, 4), np.float16),
    "scalar": np.array(7, np.int64),
}


def assert_same(found):
    assert found.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_a_file_from_the_library_is_read(tmp_path):
    save_file(TENSORS, tmp_path / "f", {"format": "pt"})
    file = read_safetensors(tmp_path / "f")
    assert file.metadata == {"format": "pt"}
    assert_same({name: x.array() for name, x in file.tensors.items()})


def test_the_library_reads_a_streamed_file(tmp_path):
    blanks = {name: np.zeros_like(x) for name, x in TENSORS.items()}
    streaming = {"values": iter(TENSORS.values()), "final_metadata": lambda: {"sum": "42"}}
    write_safetensors(tmp_path / "f", blanks, {"sum": "00"}, **streaming)
    assert_same(load_file(tmp_path / "f"))
    with safe_open(tmp_path / "f", "numpy") as file:
        assert file.metadata() == {"sum": "42"}


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_safetensors(tmp_path / "f", TENSORS, {})
    with pytest.raises(ValueError, match="does not fit"):
        write_safetensors(tmp_path / "f", {}, {}, final_metadata=lambda: {"a": "long text"})
    assert_same(load_file(tmp_path / "f"))
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    write_safetensors(tmp_path / "f", TENSORS, {})
    (tmp_path / "f").write_bytes((tmp_path / "f").read_bytes()[:-1])
    with pytest.raises(ValueError, match="header"):
        read_safetensors(tmp_path / "f")
