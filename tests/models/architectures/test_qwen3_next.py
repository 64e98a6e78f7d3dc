"""Qwen3-Next and Qwen3.5 against Transformers, in the forms that their checkpoints take."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.stand_in_gpu import pretend_own_memory
from support.tiny_decoders import HYBRID_CONFIGS, randomised, save_family
from support.tiny_llama import (
    assert_as_alone,
    random_ids,
    reference_greedy,
    reference_logits,
    reference_model,
    relative_error,
    run_together,
    worst_row_error,
)

import lumora as lm
from lumora import LumoraError
from lumora.formats import Archive
from lumora.models import load

IDS = random_ids(21)  # A chunk of the delta rule, and part of another.
DENSE = "qwen3_5_text"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {kind: save_family(tmp_path_factory.mktemp(kind), kind) for kind in HYBRID_CONFIGS}


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", HYBRID_CONFIGS)
def test_prompts_decoding_and_batches(saved, kind):
    model = load(saved[kind], device="reference")
    assert_close(model.logits(IDS), reference_logits(saved[kind], IDS))
    texts = [random_ids(count, seed=count) for count in (14, 4, 11)]
    _, rows, widths = run_together(model, texts, [11, 1, 9])
    assert max(widths) == 3
    assert_as_alone(saved[kind], texts, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "device"), [*((x, "cpu") for x in HYBRID_CONFIGS), (DENSE, "cuda-emulator")]
)
def test_compiled_across_chunks_and_in_a_batch(saved, kind, device):
    model, length = load(saved[kind], device=device, search=0), 300 if device == "cpu" else 30
    texts = [random_ids(length), random_ids(6, seed=1)]
    _, rows, widths = run_together(model, texts, [length - 4, 2])
    assert max(widths) == 2
    assert_as_alone(saved[kind], texts, rows)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (DENSE, {"layer_types": None, "full_attention_interval": 3, "tie_word_embeddings": True}),
        (DENSE, {"partial_rotary_factor": 0.75, "attention_bias": True, "dtype": torch.bfloat16}),
        (DENSE, {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0}}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("qwen3_next", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
    ],
    ids=str,
)
def test_settings(tmp_path, kind, settings):
    folder = save_family(tmp_path, kind, **settings)
    assert_close(load(folder, device="reference").logits(IDS), reference_logits(folder, IDS))


@pytest.mark.parametrize(("kind", "is_original"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_a_checkpoint_with_a_vision_tower_runs_on_text(tmp_path, kind, is_original):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = HYBRID_CONFIGS[f"{kind}_text"] | {"rope_parameters": rope, "attn_output_gate": True}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=is_original
    )
    theirs = randomised(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    theirs.save_pretrained(tmp_path, save_original_format=is_original)
    with torch.no_grad():
        expected = theirs(torch.tensor([IDS])).logits[0].numpy()
    assert_close(load(tmp_path, device="reference").logits(IDS), expected)


@pytest.mark.parametrize("quantize", ["q8", "q4"])
def test_quantised_matrices_give_what_their_rounded_weights_do(saved, fine_rounding, quantize):
    model = load(saved[DENSE], quantize=quantize, kv_cache="float32", device="reference")
    theirs, weights = reference_model(saved[DENSE]), model._network.weights
    rounded = {name for name, x in weights.items() if not isinstance(x, np.ndarray)}
    assert {x.split(".")[-2] for x in rounded if "in_proj" in x} == {"in_proj_qkv", "in_proj_z"}
    for name in rounded:
        parameter = theirs.get_parameter(name)
        parameter.data = torch.tensor(np.array(weights[name].rows(lm.arange(len(parameter)))))
    expected = theirs(torch.tensor([IDS])).logits[0].detach().numpy()
    assert relative_error(model.logits(IDS), expected) < 1e-3


@pytest.mark.parametrize(("kind", "quantize"), [(DENSE, None), ("qwen3_next", "q8")])
def test_an_exported_file_and_its_graph_give_the_same_logits(saved, tmp_path, kind, quantize):
    model = load(saved[kind], quantize=quantize, context=64, device="reference")
    lm.export(model, path := tmp_path / "model.lumora")
    again, expected = load(path, device="reference"), model.logits(IDS)
    assert again.context == 64
    np.testing.assert_array_equal(again.logits(IDS), expected)
    graph = Archive(path).function(device="reference")
    for length in (1, len(IDS)):
        logits = np.asarray(graph(np.array(IDS[:length], np.int32)))
        assert worst_row_error(logits, expected[:length]) < 1e-3


def test_a_device_with_its_own_memory_draws_a_token_in_each_step(saved, monkeypatch):
    pretend_own_memory(monkeypatch)
    model = load(saved[DENSE], device="reference")
    assert model.engine.samples_on_device and "generate" not in model.reports()
    tokens = list(model.generate(IDS, max_tokens=5, ignore_eos=True))
    assert tokens == reference_greedy(saved[DENSE], IDS, 5)


def test_cost_counts_keys_only_in_the_layers_that_have_them(saved):
    cost = load(saved[DENSE], device="reference").cost
    assert cost(1, 11).bytes - cost(1, 10).bytes == 2 * (2 * 16) * 4


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types is"),
        ({"linear_num_value_heads": 3}, "a multiple of the 2 key heads"),
        ({"attn_output_gate": False}, "attn_output_gate = false is not"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu" is not'),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, "partial_rotary_factor is 0.2"),
        ({"architectures": ["Qwen3_5TextModel"]}, "it has recurrent layers"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, change, phrase):
    settings = json.loads((saved[DENSE] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(LumoraError, match=phrase):
        load(tmp_path)
