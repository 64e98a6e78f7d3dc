"""By default a prompt's activations are rounded for tensor cores, on a device that has them."""

import numpy as np
import pytest
import torch
import transformers
from support.offline import compile_for
from support.stand_in_gpu import pretend_tensor_cores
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
FLOAT32_ERROR = 1e-5  # Rounding the activations costs over 1e-4, even in float16.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    return save_llama(tmp_path_factory.mktemp("bfloat16"), dtype=torch.bfloat16, **sizes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_prompts_are_rounded_to_the_type_of_the_weights(tmp_path, monkeypatch, dtype):
    reference = reference_model(save_llama(tmp_path, dtype=dtype))
    for module in reference.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x: x[0].to(dtype).float())

    def rounded_attention(module, q, k, v, mask, scaling, **_):
        q, k, v = (x.to(dtype).float() for x in (q, k, v))
        k, v = (x.repeat_interleave(module.num_key_value_groups, dim=1) for x in (k, v))
        is_later = torch.ones(len(IDS), len(IDS), dtype=torch.bool).triu(1)
        weights = (q @ k.mT * scaling).masked_fill(is_later, -torch.inf).softmax(-1)
        return (weights.to(dtype).float() @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("rounded", rounded_attention)
    reference.set_attn_implementation("rounded")
    with torch.no_grad():
        expected = reference(torch.tensor([IDS])).logits[0].numpy()
    pretend_tensor_cores(monkeypatch)
    model = load(tmp_path, device="reference")
    # A value may round the other way, which moves its row and the later ones.
    assert relative_error(model.logits(IDS)[:2], expected[:2]) < FLOAT32_ERROR
    exact = reference_logits(tmp_path, IDS)
    assert relative_error(model.next_logits(IDS), exact[-1]) > 10 * FLOAT32_ERROR
    model.reset()
    for end in range(1, len(IDS) + 1):  # Each is one step of decode.
        assert relative_error(model.next_logits(IDS[:end]), exact[end - 1]) < FLOAT32_ERROR


def test_nothing_is_rounded_without_tensor_cores_or_if_float32_is_asked_for(saved, monkeypatch):
    expected = reference_logits(saved, IDS)[-1]
    models = [load(saved, device="reference")]
    pretend_tensor_cores(monkeypatch)
    for model in (*models, load(saved, device="reference", activations="float32")):
        assert relative_error(model.next_logits(IDS), expected) < FLOAT32_ERROR


@pytest.mark.parametrize("activations", [None, "float32"])
def test_a_file_keeps_the_choice_or_leaves_it_to_the_device(
    saved, tmp_path, monkeypatch, activations
):
    lm.export(load(saved, device="reference", activations=activations), tmp_path / "m.lumora")
    pretend_tensor_cores(monkeypatch)
    logits = load(tmp_path / "m.lumora", device="reference").logits(IDS)
    is_exact = relative_error(logits, reference_logits(saved, IDS)) < FLOAT32_ERROR
    assert is_exact == (activations == "float32")


def test_activations_that_overflow_float16_become_float32(tmp_path, monkeypatch):
    model = reference_model(save_llama(tmp_path))
    mlp = model.model.layers[0].mlp
    for matrix in (mlp.gate_proj, mlp.up_proj):
        matrix.weight.data *= 1000
    model.half().save_pretrained(tmp_path)
    pretend_tensor_cores(monkeypatch)
    with np.errstate(over="ignore", invalid="ignore"):
        logits = load(tmp_path, device="reference").next_logits(IDS)
    assert relative_error(logits, reference_logits(tmp_path, IDS)[-1]) < FLOAT32_ERROR


@pytest.mark.parametrize(("activations", "expected"), [(None, True), ("float32", False)])
def test_only_prefill_uses_an_h100s_tensor_cores(saved, monkeypatch, activations, expected):
    built = compile_for(monkeypatch, 90)
    load(saved, device="cuda", activations=activations, search=0)
    assert ["_mma" in x.source for x in built] == [expected, False]


def test_capabilities():
    assert lm.capabilities("cpu") == lm.capabilities("reference") == (False, frozenset())
    assert lm.capabilities("cuda-emulator") == (True, {lm.bfloat16, lm.float16})
