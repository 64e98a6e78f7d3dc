"""The narrower cache and activations, scoring and tuning."""

import numpy as np
import pytest
import torch
import transformers
from support.tiny_llama import (
    random_ids,
    reference_logits,
    reference_model,
    relative_error,
    save_llama,
)

import lumora as lm
from lumora.models import load

IDS = random_ids(12)


class HalfCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)


def test_a_float16_cache(tiny):
    model = load(tiny, kv_cache="float16", device="reference")
    with torch.no_grad():
        expected = reference_model(tiny)(torch.tensor([IDS]), cache=HalfCache()).logits
    assert relative_error(model.logits(IDS), expected[0].numpy()) < 1e-4
    assert relative_error(model.logits(IDS), reference_logits(tiny, IDS)) > 1e-4
    keys_and_values = 2 * 2 * 16  # Of two layers, at one position.
    assert model.cost(1, 11).bytes - model.cost(1, 10).bytes == 2 * keys_and_values


def test_bfloat16_activations(tmp_path):
    folder = save_llama(tmp_path, dtype=torch.bfloat16)
    reference = reference_model(folder)
    for module in reference.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x: x[0].bfloat16().float())
    with torch.no_grad():
        expected = reference(torch.tensor([IDS])).logits[0].numpy()
    logits = load(folder, activations="bfloat16", device="reference").logits(IDS)
    assert relative_error(logits, expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": ["q8"]}, "quantize must be one of None, 'q8', 'q4'"),
        ({"kv_cache": "int4"}, "kv_cache must be one of"),
        ({"activations": "float16"}, "activations must be one of"),
        ({"activations": "bfloat16"}, "need bfloat16 weights"),
        ({"activations": "bfloat16", "quantize": "q8"}, "for unquantised weights"),
    ],
)
def test_bad_options(tiny, options, message):
    with pytest.raises(lm.LumoraError, match=message):
        load(tiny, device="reference", **options)


@pytest.mark.parametrize("count", [1, 2, 257, 300])
def test_surprise_across_chunks(tiny, count):
    ids = random_ids(count)
    logits = torch.from_numpy(reference_logits(tiny, ids))
    expected = -logits.log_softmax(-1).numpy()[np.arange(count - 1), ids[1:]]
    np.testing.assert_allclose(load(tiny, device="reference").surprise(ids), expected, atol=1e-4)


def test_scoring_in_the_middle_of_a_generation_does_not_change_it(tiny):
    model = load(tiny, device="reference")
    expected = list(model.generate(IDS, max_tokens=4, ignore_eos=True))
    tokens = model.generate(IDS, max_tokens=4, ignore_eos=True)
    first = next(tokens)
    model.surprise(random_ids(30, seed=1))
    assert [first, *tokens] == expected


@pytest.mark.parametrize("context", [1, 2, 3])
def test_the_smallest_contexts(tiny, context):
    model, ids = load(tiny, context=context, device="reference"), IDS[:context]
    expected = reference_logits(tiny, ids)
    assert relative_error(model.logits(ids), expected) < 1e-5
    assert list(model.generate(ids, ignore_eos=True)) == [expected[-1].argmax()]


def test_tuning_shares_its_time_between_the_programs(tiny, monkeypatch):
    model, calls = load(tiny, device="reference"), []
    compiled = type(lm.compile(lambda: 0))
    monkeypatch.setattr(
        compiled, "tune", lambda _, time, ids, length: calls.append((time, len(ids)))
    )
    model.tune(3)
    assert calls == [(1.5, 256), (1.5, 1)]
    with pytest.raises(lm.LumoraError, match="seconds must be"):
        model.tune(-1)
