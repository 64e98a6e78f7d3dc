import json
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers
from support.tiny_architectures import compare_decoder, save_random, tiny_config
from support.tiny_llama import VOCABULARY, save_tokenizer
from transformers import AutoModelForCausalLM

import lumora as lm
from lumora import models
from lumora.errors import LumoraError
from lumora.formats import Archive

IDS = list(range(5, 120, 6))
# Between them: a cap, windows, sinks, experts and learned positions.
QUICK = ["gemma2", "gpt_oss", "opt"]
OTHERS = ["apertus", "arcee", "biogpt", "cohere", "cohere2", "ernie4_5", "exaone4", "falcon"]
OTHERS += ["gemma", "gemma4_text", "glm4", "glm4_moe", "gpt_bigcode", "gpt_neox", "gptj", "granite"]
OTHERS += ["granitemoe", "helium", "nemotron", "olmo", "olmo2", "olmo3", "olmoe", "persimmon"]
OTHERS += ["deepseek_v3", "gpt2"]
OTHERS += ["phi", "phi3", "qwen2_moe", "seed_oss", "smollm3", "stablelm", "starcoder2"]
OTHERS += ["internlm3"]  # Its config is its own, but its class is Llama's.


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)]
)
def test_logits_and_greedy_tokens_are_those_of_transformers(name):
    error, has_same_tokens, _ = compare_decoder(name, "reference" if name in QUICK else "cpu")
    assert error < 1e-4
    assert has_same_tokens


def saved(folder, name, **settings):
    config = tiny_config(name, vocab_size=VOCABULARY, **settings)
    reference = save_random(AutoModelForCausalLM, config, folder)
    save_tokenizer(folder)
    return reference


def expected_logits(reference, ids=IDS):
    with torch.no_grad():
        return reference(input_ids=torch.tensor([ids])).logits[0].float().numpy()


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("olmoe")
    return folder, saved(folder, "olmoe", num_hidden_layers=1)


def test_the_compiled_engine_batches_and_reuses_prefixes(olmoe):
    folder, reference = olmoe
    model, prompts = models.load(folder), [IDS[:9], IDS[:4], IDS[:15]]
    sequences = [model.sequence(x) for x in prompts]
    for token in (7, 8):
        while model.engine.has_work:
            model.engine.step()
        for prompt, sequence in zip(prompts, sequences, strict=True):
            np.testing.assert_allclose(
                sequence.logits, expected_logits(reference, prompt)[-1], atol=1e-4
            )
            prompt.append(token)
            sequence.append(token)
    assert sequences[2].reused == 9


def test_a_quantised_export_needs_no_pytorch(olmoe, tmp_path):
    folder, reference = olmoe
    model = models.load(folder, quantize="q8", device="reference")
    assert model.bytes_per_weight < 1.15
    logits, expected = model.logits(IDS), expected_logits(reference)
    assert 1e-4 < np.median(np.abs(logits - expected)) < 0.02
    lm.export(model, tmp_path / "model.lumora")
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None); import numpy, lumora\n"
        f"numpy.save('found', lumora.models.load('model.lumora', device='reference').logits({IDS}))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), logits)
    graph = Archive(tmp_path / "model.lumora").function(device="reference")
    np.testing.assert_allclose(graph(np.array(IDS, np.int32)), logits, atol=1e-5)


def test_a_second_load_takes_the_definition_from_the_cache(olmoe, monkeypatch):
    folder, reference = olmoe
    models.load(folder, device="reference")
    monkeypatch.delattr("lumora.models.importing.tracing.tracer.trace_definition")
    monkeypatch.delattr("lumora.models.importing.tracing.matching.match_weights")
    np.testing.assert_allclose(
        models.load(folder, device="reference").logits(IDS), expected_logits(reference), atol=1e-4
    )


def test_the_checkpoint_decides_what_is_tied_and_in_which_type(tmp_path):
    model = saved(tmp_path, "olmo2", tie_word_embeddings=False).bfloat16()
    model.model.norm.float().weight.data += 0.001  # No bfloat16 holds these.
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    found = models.load(tmp_path, device="reference")
    np.testing.assert_allclose(found.logits(IDS), expected_logits(reference), atol=1e-4)
    assert found.bytes_per_weight < 2.01
    weights = {k: x for k, x in model.state_dict().items() if "layers.1.mlp.up" not in k}
    model.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(LumoraError, match=r"lacks the tensor model.layers.1.mlp.up_proj.weight"):
        models.load(tmp_path, device="reference")


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_float32_weights_that_16_bits_hold_are_kept_in_those(tmp_path, dtype):
    reference = saved(tmp_path, "olmo2", tie_word_embeddings=False).to(dtype).float()
    reference.lm_head.weight.data[-1, -1] = 1 + 2**-20
    reference.save_pretrained(tmp_path)
    model, reference = (
        models.load(tmp_path, device="reference"),
        type(reference).from_pretrained(tmp_path),
    )
    np.testing.assert_allclose(model.logits(IDS), expected_logits(reference), atol=1e-4)
    narrow = sum(x.numel() for x in reference.model.parameters() if x.ndim == 2)
    assert model.bytes_per_weight == pytest.approx(4 - 2 * narrow / reference.num_parameters())


@pytest.mark.slow
def test_it_is_fine_tuned_and_peft_reads_the_adapter(tmp_path):
    reference = saved(tmp_path / "model", "olmo2", num_hidden_layers=1)
    (tmp_path / "data.jsonl").write_text('{"prompt": "2 + 2 =", "completion": " 4"}\n' * 4)
    models.finetune(
        tmp_path / "model",
        tmp_path / "data.jsonl",
        output=tmp_path / "run",
        steps=3,
        learning_rate=0.02,
        device="reference",
    )
    before, adapted = (
        expected_logits(reference),
        peft.PeftModel.from_pretrained(reference, tmp_path / "run"),
    )
    found = models.load(tmp_path / "model", adapter=tmp_path / "run", device="reference").logits(
        IDS
    )
    np.testing.assert_allclose(found, expected_logits(adapted), atol=1e-4)
    assert np.abs(found - before).max() > 0.1


def test_longrope_is_limited_to_the_positions_that_keep_their_angles(tmp_path):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.5] * 8,
        "long_factor": [4.0] * 8,
        "rope_theta": 100.0,
    }
    reference = saved(
        tmp_path,
        "phi3",
        num_hidden_layers=1,
        rope_parameters=rope,
        original_max_position_embeddings=len(IDS),
    )
    model = models.load(tmp_path, device="reference")
    assert model.context == len(IDS)
    np.testing.assert_allclose(model.logits(IDS), expected_logits(reference), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "phrase"),
    [
        ("bloom", {}, "attention cannot be replaced"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "mixes the tokens of a sequence"),
        ("olmo", {"is_causal": False}, "attend to later ones"),
        ("doge", {}, "mask"),
    ],
)
def test_what_a_step_could_not_compute_is_refused_before_any_weight_is_read(
    tmp_path, name, settings, phrase
):
    tiny_config(name, **settings).save_pretrained(tmp_path)
    with pytest.raises(LumoraError, match=f"{name} cannot be imported.*{phrase}"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda x: x / x.shape[1], "length of the sequence"),
        (lambda x: x.roll(1, 1), "mixes the tokens"),
        (lambda x: x - x.amax(1, keepdim=True), "mixes the tokens"),
        (lambda x: x.transpose(1, 2).flatten().view(x.shape), "mixes the tokens"),
        (lambda x: 2 * x if x.shape[1] > 50 else x, "branches on a size"),
        (lambda x: 2 * x if (x.shape[1] + 5) % 32 == 0 else x, "branches on a size"),
    ],
)
def test_a_layer_that_sees_other_tokens_is_refused(tmp_path, monkeypatch, change, phrase):
    mlp = transformers.models.olmo.modeling_olmo.OlmoMLP
    monkeypatch.setattr(mlp, "forward", lambda self, x, old=mlp.forward: old(self, change(x)))
    tiny_config("olmo", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(LumoraError, match=phrase):
        models.load(tmp_path)


def test_attention_that_differs_from_the_librarys_is_refused(tmp_path, monkeypatch):
    module = transformers.models.olmo.modeling_olmo
    plain = module.eager_attention_forward
    monkeypatch.setattr(
        module, "eager_attention_forward", lambda m, q, *a, **k: plain(m, q.clamp(max=2), *a, **k)
    )
    tiny_config("olmo", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(LumoraError, match="something other than the library's"):
        models.load(tmp_path)


@pytest.mark.parametrize("model_type", ["own", "olmo"])
def test_a_checkpoints_own_python_is_never_run(tmp_path, model_type):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": model_type, "architectures": ["OwnForCausalLM"]}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LumoraError, match="own Python is never run"):
        models.load(tmp_path)
    assert not (tmp_path / "ran").exists()
