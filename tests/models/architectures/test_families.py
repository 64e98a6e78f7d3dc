"""Each family against Transformers, in the forms that its checkpoints take."""

import inspect
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.manual import examples
from support.tiny_decoders import TINY_CONFIGS, randomised, save_family
from support.tiny_llama import (
    edit_json,
    random_ids,
    reference_greedy,
    reference_logits,
    reference_model,
    relative_error,
    worst_row_error,
)

import lumora as lm
from lumora import LumoraError, train
from lumora.models import check_language_model, finetune, kind_of, load
from lumora.models.architectures import families
from lumora.models.architectures.mixtral import Mixtral
from lumora.models.finetuning import batches
from lumora.models.finetuning.examples import TokenizedExample
from lumora.models.finetuning.objective import Objective
from lumora.storage.mapping import mapped_file

# For any one position. Both sides compute in float32, which leaves about 1e-6 after two layers.
FLOAT32_ERROR = 4e-6
IDS = random_ids(20)  # Nearly three windows.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Checkpoints that no test changes."""
    return {kind: save_family(tmp_path_factory.mktemp(kind), kind) for kind in TINY_CONFIGS}


def error_of(folder, like=None, **options):
    logits = load(folder, **{"device": "reference"} | options).logits(IDS)
    return worst_row_error(logits, reference_logits(like or folder, IDS))


def stepwise_error(model, folder, ids, prompt):
    """Of the logits after a prompt, and after each later token as it goes through the cache."""
    rows = [model.next_logits(ids[:end]) for end in range(prompt, len(ids) + 1)]
    return worst_row_error(np.array(rows), reference_logits(folder, ids)[prompt - 1 :])


@pytest.mark.parametrize("kind", TINY_CONFIGS)
def test_prompts_and_decoding_past_the_window(saved, kind):
    model = load(saved[kind], device="reference")
    assert worst_row_error(model.logits(IDS), reference_logits(saved[kind], IDS)) < FLOAT32_ERROR
    assert stepwise_error(model, saved[kind], IDS[:10], prompt=5) < FLOAT32_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY_CONFIGS)
def test_compiled_across_chunks(saved, kind):
    assert stepwise_error(load(saved[kind]), saved[kind], random_ids(300), prompt=290) < 1e-5


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen2", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("qwen3", {"attention_bias": True, "head_dim": 16, "rope_parameters": LLAMA3}),
        ("mixtral", {"sliding_window": 5, "saving": {"save_original_format": False}}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5}),
        ("gemma3_text", {"final_logit_softcapping": 2.0, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 40, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_settings(tmp_path, kind, settings):
    assert error_of(save_family(tmp_path, kind, **settings)) < FLOAT32_ERROR


ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
SHORTER = {"original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {"rope_parameters": LLAMA3} | SHORTER),
        ("gemma3_text", {"rope_scaling": LLAMA3} | SHORTER),
        ("gemma3_text", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 8}}),
        ("mistral", ALTERNATING),
        ("mixtral", ALTERNATING),
        ("qwen3_moe", ALTERNATING | {"use_sliding_window": True}),
        ("gpt2", {"num_attention_heads": 2, "num_hidden_layers": 1}),
    ],
    ids=str,
)
def test_settings_that_transformers_overrules_or_ignores(saved, tmp_path, kind, changes):
    folder = shutil.copytree(saved[kind], tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    assert error_of(folder) < FLOAT32_ERROR


def test_the_weights_are_those_that_transformers_chooses(saved, tmp_path):
    folder = save_family(
        tmp_path, "qwen2", initializer_range=0.3, saving={"max_shard_size": "30KB"}
    )
    sharded = reference_logits(folder, IDS)
    shutil.copy(saved["qwen2"] / "model.safetensors", folder)
    assert relative_error(reference_logits(folder, IDS), sharded) > 0.1
    assert error_of(folder) < FLOAT32_ERROR
    edit_json(folder / "config.json", transformers_weights="model.safetensors.index.json")
    np.testing.assert_array_equal(reference_logits(folder, IDS), sharded)
    assert error_of(folder) < FLOAT32_ERROR
    edit_json(folder / "config.json", transformers_weights="../model.safetensors")
    with pytest.raises(LumoraError, match=r"transformers_weights .* in this folder"):
        load(folder)


@pytest.mark.parametrize("kind", TINY_CONFIGS)
def test_older_configs_and_shards_beside_a_stray_file(tmp_path, kind):
    folder = save_family(tmp_path, kind, saving={"max_shard_size": "30KB"})
    older = {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    older |= {"rope_parameters": None, "layer_types": None} | {
        "qwen2": {"sliding_window": 5},
        "gemma3_text": {"sliding_window_pattern": 2, "rope_local_base_freq": 30},
    }.get(kind, {})
    edit_json(folder / "config.json", **older if kind != "gpt2" else {})
    expected = reference_logits(folder, IDS)
    save_file({"lm_head.weight": torch.zeros(3)}, folder / "model-00099-of-00099.safetensors")
    assert worst_row_error(load(folder, device="reference").logits(IDS), expected) < FLOAT32_ERROR


def test_rope_divisors_are_llama_3_scaling(tmp_path):
    scaled = save_family(tmp_path / "scaled", "mistral", rope_parameters=LLAMA3)
    plain = save_family(tmp_path / "plain", "mistral")
    fast, slow = (reference_model(x).model.rotary_emb.inv_freq for x in (plain, scaled))
    edit_json(plain / "config.json", rope_frequency_divisors=(fast / slow).tolist())
    assert error_of(plain, like=scaled) < FLOAT32_ERROR


def test_gpt2_without_its_prefix_and_with_its_head(saved, tmp_path):
    folder = save_family(tmp_path, "gpt2")
    tensors = load_file(saved["gpt2"] / "model.safetensors")
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    save_file(
        tensors | {"lm_head.weight": tensors["wte.weight"].clone()}, folder / "model.safetensors"
    )
    assert error_of(folder, like=saved["gpt2"]) < FLOAT32_ERROR


@pytest.mark.parametrize("is_original", [True, False])
def test_gemma_with_a_vision_tower_runs_on_text(tmp_path, is_original):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 1}
    text = TINY_CONFIGS["gemma3_text"] | {"final_logit_softcapping": 2.0}  # This class ignores it.
    config = transformers.Gemma3Config(text_config=text, vision_config=vision)
    model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path, save_original_format=is_original)
    assert error_of(tmp_path) < FLOAT32_ERROR


@pytest.mark.parametrize("kind", TINY_CONFIGS)
def test_quantised(saved, kind, request):
    model = load(saved[kind], quantize="q8", device="reference")
    expected = reference_logits(saved[kind], IDS)
    # Activations are rounded as weights are, so their error is as large, and independent of it.
    assert np.median([*map(relative_error, model.logits(IDS), expected)]) < 2**0.5 * 0.035
    request.getfixturevalue("fine_rounding")  # The rest is about the weights alone.
    model = load(saved[kind], quantize="q8", device="reference")
    errors = np.sort([*map(relative_error, model.logits(IDS), expected)])
    # 8-bit weights cost these tiny models 1 to 5%. No row is exact, or nothing was quantised.
    assert errors[0] > 1e-3 and np.median(errors) < 0.035
    # A near tie in a router may choose another expert, for a few tokens.
    rerouted = 4 if kind in ("mixtral", "qwen3_moe") else 0
    assert errors[len(IDS) - rerouted - 1] < 0.06 and errors[-1] < 0.25
    assert model.cost(1, 1).bytes < 0.4 * load(saved[kind], device="reference").cost(1, 1).bytes


def split_in_two(folder):
    """Shards that each hold some of every layer's experts."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{int('experts.1' in name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({k: x for k, x in tensors.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(("quantize", "is_split"), [(None, False), (None, True), ("q4", False)])
def test_stacked_experts_are_mapped_from_files(saved, tmp_path, quantize, is_split):
    folder = shutil.copytree(saved["mixtral"], tmp_path / "model")
    if is_split:
        split_in_two(folder)
        assert error_of(folder, like=saved["mixtral"]) < FLOAT32_ERROR
    network = load(folder, quantize=quantize, device="reference")._network
    stacks = [stack for _, three in network.experts.values() for stack in three]
    folders = set()
    for array in (x for stack in stacks for x in stack.arrays.values()):
        folders.add(mapped_file(array).path.parent.name)
    assert folders == {"quantized" if quantize or is_split else "model"}


@pytest.mark.parametrize("quantize", [None, pytest.param("q4", marks=pytest.mark.slow)])
def test_kernels_read_the_chosen_experts_in_place(tmp_path, quantize):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 512, "hidden_size": 128}
    folder = save_family(tmp_path, "mixtral", **sizes)
    model = load(folder, quantize=quantize, context=2)
    interpreted = load(folder, quantize=quantize, context=2, device="reference")
    logits = model.next_logits([7])[None]
    assert relative_error(logits, interpreted.logits([7])) < 1e-4
    kernels = model.reports()["decode"].kernels
    source, first = inspect.getsourcelines(Mixtral.mlp)
    picks = {f"mixtral.py:{i}" for i, line in enumerate(source, first) if "[index]" in line}
    readers = [x for x in kernels if picks.intersection(x.lines) and "weight" in x.buffers]
    assert readers and all(kernel.flops for kernel in readers)  # None only copies matrices.
    chosen = 2 * 3 * 512 * 128 * (18 / 32 if quantize else 4)
    assert chosen <= sum(kernel.bytes * kernel.runs for kernel in readers) < 1.2 * chosen


def test_cost_counts_chosen_experts_and_windows(saved):
    theirs = dict(reference_model(saved["mixtral"]).named_parameters())
    experts = sum(x.nbytes for name, x in theirs.items() if "experts" in name)
    rest = sum(x.nbytes for name, x in theirs.items() if "embed" not in name) - experts
    position = 2 * 2 * (2 * 8) * 4
    cost = load(saved["mixtral"], device="reference").cost
    assert cost(1, 10).bytes == rest + experts * 2 // 12 + 10 * position
    cost = load(saved["mistral"], device="reference").cost
    assert cost(1, 6).bytes + position == cost(1, 7).bytes == cost(1, 99).bytes
    # The first four tokens skip the head, and all of the last layer but its keys and values.
    head, products = 2 * 259 * 32, 2 * (2 * 32 * 32 + 3 * 32 * 64)
    attention = sum(2 * 2 * 32 * min(n, 7) for n in range(5, 9))
    skipped = 4 * (head + products) + attention
    assert cost(5, 9).flops == sum(cost(1, n).flops for n in range(5, 10)) - skipped


@pytest.mark.parametrize("kind", ["qwen2", "gemma3_text"])
def test_adapters_and_their_gradients_agree_with_peft(saved, tmp_path, kind):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(reference_model(saved[kind]), settings)
    theirs.save_pretrained(tmp_path)
    factors = {name: x.numpy() for name, x in peft.get_peft_model_state_dict(theirs).items()}
    result = theirs.double()(torch.tensor([IDS]), labels=torch.tensor([IDS]))
    result.loss.backward()
    model = load(saved[kind], adapter=tmp_path, device="reference")
    assert worst_row_error(model.logits(IDS), result.logits[0].detach().numpy()) < FLOAT32_ERROR

    config, weights = model._network.config, model._network.weights
    objective = Objective(config, weights, list(config.projections()), 2, 8, 32)
    batch = batches.batch_of([TokenizedExample(np.array(IDS), np.ones(len(IDS), bool))], 1)
    gradients = train.grad(objective.loss)(factors, *map(lm.asarray, batch))
    trained = {name: x for name, x in theirs.named_parameters() if x.requires_grad}
    assert len(trained) == len(gradients) == 2 * 7 * 2  # Layers, projections and factors.
    for name, x in trained.items():
        ours = np.asarray(gradients[name.replace(".default", "")])
        assert relative_error(ours, x.grad.numpy()) < 1e-5


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "qwen3_moe"])
def test_adapters_are_refused_by_name_elsewhere(saved, tmp_path, kind):
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"text": "Some text."}))
    with pytest.raises(LumoraError, match=f"adapters are not implemented for {kind}"):
        finetune(saved[kind], data, tmp_path / "adapter")
    with pytest.raises(LumoraError, match=f"adapters are not implemented for {kind}"):
        load(saved[kind], adapter=tmp_path)


@pytest.mark.parametrize(
    ("kind", "change", "phrase"),
    [
        (
            "qwen2",
            {"model_type": "mamba"},
            'mamba.*cannot be imported.*torch.compile.*backend="lumora"',
        ),
        ("qwen2", {"architectures": ["Qwen2ForQuestionAnswering"]}, "not implemented as a lang"),
        ("qwen2", {"rope_scaling": {"type": "dynamic"}}, '"dynamic" is not implemented'),
        ("qwen2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "layer_types is"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("mistral", {"attention_bias": True}, "attention_bias = true is not"),
        ("qwen3", {"mlp_bias": True}, "mlp_bias = true is not"),
        ("qwen3", {"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config = "),
        ("qwen3", {"rope_parameters": {"full_attention": LLAMA3}}, "the same for all layers"),
        ("mixtral", {"num_experts_per_tok": 13}, "at most the 12 experts"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0 is not"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, 'hidden_activation = "relu"'),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "relu"}, 'activation_function = "relu"'),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, kind, change, phrase):
    settings = json.loads((saved[kind] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(LumoraError, match=phrase):
        load(tmp_path)


def test_a_config_alone_tells_the_kind_and_whether_the_model_runs(saved, tmp_path):
    shutil.copy(saved["qwen2"] / "config.json", tmp_path)
    assert kind_of(tmp_path).name == "language"
    check_language_model(tmp_path)
    with pytest.raises(LumoraError, match="takes only text"):
        check_language_model(tmp_path, images=True)
    for config, kind in [
        ({"model_type": "bert"}, "encoder"),
        ({"model_type": "resnet"}, "classifier"),
        ({"_class_name": "UNet2DModel"}, "diffusion"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert kind_of(tmp_path).name == kind
        with pytest.raises(LumoraError, match="which cannot generate text"):
            check_language_model(tmp_path)


def test_the_manual_adds_a_model_with_one_file_and_one_row(tmp_path, monkeypatch):
    code, added = examples("docs/adding-a-model.md"), {}
    exec(code[code.index("from lumora.models.architectures") :], added)
    row = families.Family(
        families.LANGUAGE, added["GraniteConfig"], added["Granite"], ["GraniteForCausalLM"]
    )
    monkeypatch.setitem(families.FAMILIES, "granite", row)
    multipliers = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0}
    multipliers |= {"residual_multiplier": 0.5, "logits_scaling": 4.0}
    monkeypatch.setitem(TINY_CONFIGS, "granite", TINY_CONFIGS["qwen2"] | multipliers)
    assert error_of(save_family(tmp_path, "granite")) < FLOAT32_ERROR


@pytest.mark.slow
def test_gpt2_agrees_with_transformers():
    name, text = "openai-community/gpt2", "The sky is blue because the air scatters"
    model = load(name, threads=2)
    ids = model.tokenizer.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"]
    ids += (tokens := list(model.generate(ids, max_tokens=24)))
    assert tokens == reference_greedy(name, ids[:-24], 24)
    assert stepwise_error(model, name, ids, prompt=20) < 1e-4
