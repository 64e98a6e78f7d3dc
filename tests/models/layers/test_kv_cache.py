"""The 8-bit KV cache, against Transformers with its keys and values rounded alike."""

import numpy as np
import pytest
import torch
import transformers
from support.tiny_decoders import save_family
from support.tiny_llama import random_ids, reference_model, relative_error, run_together

import lumora as lm
from lumora.models import load
from lumora.models.engine.sizes import cache_sizes
from lumora.models.layers.config import KVShape
from lumora.models.layers.kv_cache import KVPool


def rounded(x):
    scales = x.abs().amax(-1, keepdim=True) / 127
    return (x / scales).round() * scales


class RoundingCache(transformers.DynamicCache):
    def update(self, k, v, *arguments, **settings):
        return super().update(rounded(k), rounded(v), *arguments, **settings)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(
    ("kind", "device"),
    [
        ("gemma3_text", "reference"),
        pytest.param("qwen3_5_text", "reference", marks=pytest.mark.slow),
        pytest.param("gemma3_text", "cpu", marks=pytest.mark.slow),
    ],
)
def test_logits_are_those_of_rounded_keys_and_values(tmp_path, kind, device):
    folder, texts = save_family(tmp_path, kind), [random_ids(14, seed) for seed in range(2)]
    model, theirs = load(folder, device=device, kv_cache="int8"), reference_model(folder)
    graph = model.main_graph().compiled
    for ids, rows in zip(texts, run_together(model, texts, [9, 3])[1], strict=True):
        with torch.no_grad():
            cache = RoundingCache(config=theirs.config)
            expected = theirs(torch.tensor([ids]), past_key_values=cache).logits[0].numpy()
            exact = theirs(torch.tensor([ids])).logits[0].numpy()
        # A code may round the other way, so the measure is how far the rounding itself goes.
        limit = relative_error(exact, expected) / 5
        assert relative_error(np.array(rows), expected[-len(rows) :]) < limit
        assert relative_error(np.asarray(graph(np.array(ids, np.int32))), expected) < limit


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_any_finite_vector_fits_and_a_nan_stays_one(device):
    pool, x = KVPool([KVShape(1, 4, 4)], 6, lm.int8), np.array([1, -0.5, 0.25, 0], np.float32)
    vectors = np.array([x * 1e30, x * 0, x * 1e-42, [1, np.nan, 0, 2], [np.inf, 0, 0, 1]], "f")

    def through(slots, x):
        pool.write(0, slots, x, x)
        return pool.read(0, slots)[0]

    read = np.asarray(lm.compile(through, device=device)(np.arange(5), vectors[None]))[0, 0]
    np.testing.assert_allclose(read[0], vectors[0], atol=1e30 / 250)
    assert not read[1:3].any() and np.isnan(read[3:]).any(axis=1).all()


def test_its_size_is_counted_and_a_file_keeps_it(tiny, tmp_path):
    narrow, wide = (load(tiny, device="reference", kv_cache=x) for x in ("int8", "float32"))
    assert narrow.engine.cache_bytes / wide.engine.cache_bytes == (8 + 4) / (8 * 4)
    config = narrow._network.config
    assert cache_sizes(config, 600, 600, 256).nbytes(config, lm.int8) == narrow.engine.cache_bytes
    assert narrow.cost(1, 101).bytes - narrow.cost(1, 1).bytes == 100 * 2 * 2 * 2 * (8 + 4)
    narrow.save(file := tmp_path / "model.lumora")
    assert load(file, device="reference").engine.cache_bytes == narrow.engine.cache_bytes
