"""The file of quantised weights in the cache."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save
from support.files import alter, same_size_and_time
from support.tiny_llama import save_llama

import lumora as lm
from lumora.models import load
from lumora.models.quantization import cache as quantizing
from lumora.storage import cache_usage, clear_cache


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """Lists the quantised files in a cache that starts empty."""
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))
    return lambda: list((tmp_path / "cache" / "quantized").glob("*"))


def logits(folder, quantize="q4"):
    return load(folder, quantize=quantize, device="reference").logits([1, 2, 3])


def scale_head(folder, factor):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"] * np.float32(factor)
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))


def test_a_warm_start_rounds_nothing(tiny, monkeypatch):
    cold = logits(tiny)
    monkeypatch.delattr(quantizing, "round_blocks")
    np.testing.assert_array_equal(logits(tiny), cold)


def test_pieces_give_the_same_file(tiny, stored, monkeypatch):
    logits(tiny)
    whole = stored()[0].read_bytes()
    clear_cache()
    monkeypatch.setattr(quantizing, "_WEIGHTS_AT_ONCE", 7 * 32)
    logits(tiny)
    assert stored()[0].read_bytes() == whole


@pytest.mark.parametrize("kept", [0, 1000])
def test_a_file_cut_short_is_made_again(tiny, stored, kept):
    expected = logits(tiny)
    [path] = stored()
    path.write_bytes(path.read_bytes()[:kept])
    np.testing.assert_array_equal(logits(tiny), expected)


def test_a_file_with_altered_bytes_is_made_again(tiny, stored):
    expected = logits(tiny)
    [path] = stored()
    whole = path.read_bytes()
    alter(path)
    np.testing.assert_array_equal(logits(tiny), expected)
    assert path.read_bytes() == whole


def test_weights_rewritten_with_the_same_size_and_time_are_quantised_again(folder):
    before, path = logits(folder), folder / "model.safetensors"
    with same_size_and_time(path):
        scale_head(folder, 2)
    np.testing.assert_array_equal(logits(folder), 2 * before)


def test_changed_weights_are_quantised_again(folder):
    before = logits(folder)
    scale_head(folder, 2)
    np.testing.assert_array_equal(logits(folder), 2 * before)


def test_each_width_is_counted_and_cleared(tiny, stored):
    for width in ("q8", "q4"):
        logits(tiny, width)
    assert len(stored()) == 2
    assert cache_usage()["quantized"] == sum(path.stat().st_size for path in stored())
    clear_cache()
    assert stored() == []


@pytest.mark.parametrize(("width", "block_bytes"), [("q8", 34), ("q4", 18)])
def test_bytes_of_a_tied_model(tmp_path, stored, width, block_bytes):
    folder = save_llama(tmp_path / "tied", tie_word_embeddings=True)
    model = load(folder, quantize=width, device="reference")
    # Rows of 32 inputs: the embedding's, and a layer's q, k, v, o, gate and up.
    head, body = 259, 2 * (32 + 16 + 16 + 32 + 48 + 48)
    untouched = 2 * 32 * 48 + 5 * 32  # The down projections, with 48 inputs, and the norms.
    quantised = 34 * head + block_bytes * body
    assert [path.stat().st_size for path in stored()] == [quantised]
    total = quantised + 4 * untouched
    assert model.bytes_per_weight == total / (32 * (head + body) + untouched)
    assert model.cost(1, 10).bytes == total + 10 * 2 * 2 * 16 * 2  # A float16 cache.
    attention = model.cost(1, 10).flops - model.cost(1, 9).flops
    by_type = {"int8": 2 * 32 * (head + body), "float32": 2 * 2 * 32 * 48 + 10 * attention}
    assert model.cost(1, 10).flops_by_type == by_type
    assert model.cost(5, 10).flops == load(folder, device="reference").cost(5, 10).flops


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e12])
def test_weights_that_no_scale_fits_are_refused(folder, stored, factor):
    scale_head(folder, factor)
    with pytest.raises(lm.LumoraError, match=r"lm_head\.weight .* too large to quantise"):
        logits(folder)
    assert stored() == []


def test_a_cache_that_cannot_be_written(tiny, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(lm.LumoraError, match="set LUMORA_CACHE"):
        logits(tiny)
