"""Adapters that PEFT wrote, against PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import peft_logits, peft_model, write_chats
from support.tiny_gguf import logits_of, save_gguf
from support.tiny_llama import edit_json, random_ids, reference_logits, relative_error, save_llama

import lumora as lm
from lumora import LumoraError
from lumora.models import finetune, load

IDS = random_ids(9)


def logits(model, adapter, **options):
    return load(model, adapter=adapter, device="reference", **options).logits(IDS)


@pytest.fixture(scope="module")
def written(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    peft_model(tiny, r=4, lora_alpha=16, target_modules=["v_proj", "up_proj"]).save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def adapter(written, tmp_path):
    return shutil.copytree(written, tmp_path / "adapter")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "exclude_modules": ["up_proj"], "lora_dropout": 0.5},
        {"target_modules": r".*\.1\.mlp\.(up|down)_proj", "use_rslora": True, "r": 3},
        {"target_modules": ["k_proj", "model.layers.1.mlp.up_proj"], "layers_to_transform": 0},
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 2, "v_proj": 5},
            "alpha_pattern": {r"^model\.layers\.0.*": 3, "v_proj": 20},
        },
    ],
)
def test_logits_are_pefts(tiny, tmp_path, settings):
    peft_model(tiny, **settings).save_pretrained(tmp_path)
    expected = peft_logits(tiny, tmp_path, IDS)
    assert relative_error(logits(tiny, tmp_path), expected) < 1e-5
    assert relative_error(reference_logits(tiny, IDS), expected) > 0.01


def test_an_adapter_in_the_models_own_folder(tiny, folder, written, tmp_path):
    shutil.copytree(written, folder, dirs_exist_ok=True)
    expected = reference_logits(folder, IDS)
    assert relative_error(reference_logits(tiny, IDS), expected) > 0.5
    model = load(folder, device="reference")
    assert relative_error(model.logits(IDS), expected) < 1e-5
    lm.export(model, path := tmp_path / "model.lumora")
    assert relative_error(logits(path, None), expected) < 1e-5

    peft_model(tiny, r=2).save_pretrained(other := tmp_path / "other")
    with pytest.warns(UserWarning, match="was trained on"):
        assert relative_error(logits(folder, other), peft_logits(tiny, other, IDS)) < 1e-5


@pytest.mark.filterwarnings("error")
def test_fine_tuning_says_that_it_leaves_the_models_own_adapter_out(folder, written, tmp_path):
    shutil.copytree(written, folder, dirs_exist_ok=True)
    with pytest.raises(UserWarning, match=r"the adapter in .* is left out"):
        finetune(folder, write_chats(tmp_path / "chats.jsonl"), tmp_path / "new")


def test_an_adapter_beside_a_gguf_file_is_no_part_of_it(adapter):
    reference = save_gguf(path := adapter / "model.gguf", "llama3", ("F32",))
    ids = [x % 96 for x in IDS]
    assert (
        relative_error(load(path, device="reference").logits(ids), logits_of(reference, ids)) < 1e-4
    )


def test_an_adapter_without_a_language_model_is_refused(adapter):
    with pytest.raises(LumoraError, match="holds an adapter, but no model"):
        load(adapter)
    for model_type in ("bert", "resnet"):
        (adapter / "config.json").write_text(json.dumps({"model_type": model_type}))
        with pytest.raises(LumoraError, match="only language models take one"):
            load(adapter)


def test_a_bfloat16_adapter_on_quantised_weights(tiny, adapter):
    file = adapter / "adapter_model.safetensors"
    save_file({name: x.bfloat16() for name, x in load_file(file).items()}, file)
    expected = peft_logits(tiny, adapter, IDS)
    assert relative_error(logits(tiny, adapter, quantize="q8"), expected) < 0.05
    assert relative_error(reference_logits(tiny, IDS), expected) > 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("fan_in_fan_out", True),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("a_future_setting", 1),
        ("r", "four"),
        ("target_modules", "("),
        ("layers_to_transform", "0"),
    ],
)
def test_a_setting_is_refused_by_name(tiny, adapter, name, value):
    edit_json(adapter / "adapter_config.json", **{name: value})
    with pytest.raises(LumoraError, match=f"adapter_config.json: {name} "):
        logits(tiny, adapter)


@pytest.mark.parametrize(
    ("module", "phrase"),
    [
        ("lm_head", r"lm_head\.lora_A\.weight, which is not implemented"),
        ("model.layers.0.mlp.up_proj", "is not finite"),
    ],
)
def test_a_tensor_is_refused_by_name(tiny, adapter, module, phrase):
    file = adapter / "adapter_model.safetensors"
    bad = {f"base_model.model.{module}.lora_A.weight": torch.full((4, 32), np.nan)}
    save_file(load_file(file) | bad, file)
    with pytest.raises(LumoraError, match=phrase):
        logits(tiny, adapter)


def test_files_that_cannot_be_read(tiny, adapter):
    file = adapter / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(LumoraError, match="cut short"):
        logits(tiny, adapter)
    file.rename(adapter / "adapter_model.bin")
    with pytest.raises(LumoraError, match="pickled"):
        logits(tiny, adapter)
    with pytest.raises(LumoraError, match="there is no adapter in"):
        logits(tiny, tiny)


@pytest.mark.parametrize(
    "settings", [{"intermediate_size": 40}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}]
)
def test_an_adapter_for_another_model(tiny, written, tmp_path, settings):
    with pytest.raises(LumoraError, match=f"for another model.*use it with .*{tiny.name}"):
        logits(save_llama(tmp_path, **settings), written)


def test_a_model_of_the_same_shape_and_another_name_gets_a_warning(tiny, folder, written):
    with pytest.warns(UserWarning, match=f"was trained on .*{tiny.name}, not on"):
        load(folder, adapter=written, device="reference")
