"""Every mistake ends in one line that names its cause, and a non-zero status."""

import json
import os
import subprocess
import sys
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from support.tiny_llama import edit_json, save_llama


@pytest.fixture(autouse=True)
def download(monkeypatch, tmp_path):
    """Stands in for the Hub, so that no wrong name is ever sent to it."""
    download = MagicMock(side_effect=ConnectionError("the network is unreachable"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return download


def test_cuda_without_a_gpu(tiny):
    command = [sys.executable, "-m", "lumora", "generate", tiny, "Hi", "--device", "cuda"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=hidden)
    (line,) = done.stderr.splitlines()
    assert done.returncode and "NVIDIA driver" in line


@pytest.fixture
def generate(lumora):
    def run(model, prompt="Hi", *options, **streams):
        return lumora("generate", model, prompt, "--device", "reference", *options, **streams)

    return run


def assert_refused(result, *phrases):
    assert (result.status > 0, result.out) == (True, "")
    assert result.err.startswith("lumora: ") and result.err.count("\n") == 1
    for phrase in phrases:
        assert phrase in result.err


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        (errors.RepositoryNotFoundError("404", response=MagicMock()), "check the spelling"),
        (errors.GatedRepoError("403", response=MagicMock()), "accept its terms"),
        (errors.LocalEntryNotFoundError("No connection.\nTry again."), "the network"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_name_that_the_hub_does_not_serve(generate, download, error, phrase):
    download.side_effect = error
    assert_refused(generate("someone/no-such-model"), "someone/no-such-model", phrase)


@pytest.mark.parametrize("path", ["./gone", "/no/such/[red]folder[/]", "a/b/c", "two words", ""])
def test_a_wrong_path_is_not_sent_to_the_hub(generate, download, path):
    assert_refused(generate(path), f"there is no folder {path!r}")
    download.assert_not_called()


def test_a_file_in_place_of_the_folder(generate, tiny):
    assert_refused(generate(tiny / "model.safetensors"), "give the folder")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file(generate, folder, file):
    (folder / file).unlink()
    assert_refused(generate(folder), file)


@pytest.mark.parametrize("kept", [0, 5, 100, -3])
@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_cut_file(generate, folder, file, kept):
    (folder / file).write_bytes((folder / file).read_bytes()[:kept])
    assert_refused(generate(folder), f"{file} is damaged or cut short", "fetch it again")


def test_an_index_that_does_not_fit_its_shards(generate, tmp_path):
    index = save_llama(tmp_path, shard_size="40KB") / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    for file, phrase in [
        ("gone.safetensors", "gone.safetensors is missing"),
        ("../model.safetensors", "a file in the model's folder"),
        (next(x for x in places.values() if x != places["lm_head.weight"]), "lacks lm_head.weight"),
    ]:
        edit_json(index, weight_map=places | {"lm_head.weight": file})
        assert_refused(generate(tmp_path), phrase)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"model_type": "mamba", "architectures": None}, "architecture mamba cannot be imported"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu" is not implemented'),
        ({"rope_parameters": {"rope_type": "other"}}, 'rope_type = "other" is not implemented'),
        ({"rope_scaling": {"type": "dynamic"}}, '"dynamic" is not implemented'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is missing"),
        ({"rope_interleaved": True}, "rope_interleaved = true is not implemented"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not implemented"),
        ({"sliding_window": 16}, "sliding_window = 16 is not implemented"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**9}, "must be at most 1,024"),
        ({"num_attention_heads": "4"}, 'num_attention_heads is "4", but must be a positive whole'),
        ({"num_key_value_heads": 3}, "a divisor of the 4 attention heads"),
        ({"eos_token_id": "</s>"}, "must be a token id"),
        ({"intermediate_size": 64}, "has the shape (48, 32), but config.json implies (64, 32)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"mlp_bias": True}, "lacks the tensor model.layers.0.mlp.gate_proj.bias"),
    ],
)
def test_a_config_that_cannot_be_honoured(generate, folder, change, phrase):
    edit_json(folder / "config.json", **change)
    assert_refused(generate(folder), phrase)


@pytest.mark.parametrize(
    ("head", "phrase"),
    [
        ({}, "lacks the tensor lm_head.weight"),
        ({"lm_head.weight": torch.ones(259, 32, dtype=torch.int8)}, "is stored as I8"),
        ({"lm_head.weight": torch.full((259, 32), torch.nan)}, "a logit of nan"),
    ],
)
def test_unusable_weights(generate, tiny, folder, head, phrase):
    tensors = load_file(tiny / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors | head, folder / "model.safetensors")
    assert_refused(generate(folder), phrase)


def test_a_tokenizer_from_another_model(generate, tmp_path):
    folder = save_llama(tmp_path, vocab_size=100, bos_token_id=1, eos_token_id=2)
    assert_refused(generate(folder), "outside the vocabulary")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["x" * 700], "but the context holds 600: shorten the prompt"),
        (["x" * 20, "--context", 16], "set a larger context (up to 600)"),
        (["Hi", "--context", 601], "ask for 600 or fewer"),
        ([""], "the prompt is empty"),
        (["-"], "the prompt is empty"),
        (["caf\udce9"], "not valid UTF-8"),
        (["Hi", "--temperature", -1], "temperature must be"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--temperature", "hot"], "--temperature"),
        (["Hi", "--top-k", -1], "top_k must be"),
        (["Hi", "--top-p", 90], "top_p must be"),
        (["Hi", "--seed", -1], "seed must be"),
        (["Hi", "--max-tokens", -1], "--max-tokens"),
        (["Hi", "--threads", 0], "--threads"),
        (["Hi", "--search", -2], "search must be"),
        (["Hi", "--stop", ""], "--stop"),
        (["Hi", "--raw", "--system", "S"], "--system needs the chat template"),
        (["Hi", "--max-token", 3], "--max-tokens"),
        (["Hi", "there"], "see `lumora generate --help`"),
    ],
)
def test_bad_arguments(generate, tiny, arguments, phrase):
    assert_refused(generate(tiny, *arguments), phrase)


def test_an_unknown_device(generate, tiny):
    assert_refused(generate(tiny, "Hi", "--device", "abacus"), "abacus")


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_stdin_in_another_encoding(generate, lumora, tiny, encoding):
    text = "café\n".encode(encoding)
    assert_refused(generate(tiny, "-", stdin=text), "not valid UTF-8")
    assert_refused(lumora("chat", tiny, "--device", "reference", stdin=text), "not valid UTF-8")


def test_endless_input(generate, lumora, tiny):
    text = b"y " * 2_000_001
    assert_refused(generate(tiny, "-", stdin=text), "over 4,000,000 characters")
    assert_refused(lumora("chat", tiny, "--device", "reference", stdin=text), "over 4,000,000")


@pytest.mark.parametrize("trouble", [OSError(28, "No space left on device"), KeyboardInterrupt])
@pytest.mark.parametrize("name", ["model.lumora", "model.onnx", "model.mlir"])
def test_a_full_disk_or_ctrl_c_leaves_the_old_file(
    lumora, tiny, tmp_path, monkeypatch, name, trouble
):
    (path := tmp_path / name).write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", MagicMock(side_effect=trouble))
    result = lumora("export", tiny, "-o", path, "--device", "reference")
    assert result.status == 130 or "No space left" in result.err
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == {name: b"old"}


def test_other_commands(lumora, folder):
    on_reference = (folder, "--device", "reference")
    assert_refused(lumora("generat"), "No such command", "generate")
    assert_refused(lumora("generate", folder), "PROMPT")
    assert_refused(lumora("bench", *on_reference, "--prompt", 601), "lower --prompt")
    assert_refused(lumora("chat", *on_reference, stdin=b"x" * 700), "shorten the prompt")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert_refused(lumora("chat", *on_reference), "has no chat template")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("serve --quantize int8", "'--quantize': 'int8' is not one of 'q8', 'q4'"),
        ("generate m Hi --kv-cache q8", "'--kv-cache': 'q8' is not one of"),
        ("transcribe m a.wav --format doc", "'--format': 'doc' is not one of"),
        ("serve --port http", "'--port': "),
        ("serve --port 99999", "65535"),
        ("generate m Hi --temperature hot", "'--temperature': "),
        ("deployments activate m latest", "'VERSION': "),
    ],
)
def test_a_bad_value_is_reported_without_pydantics_wording(lumora, line, reason):
    assert_refused(result := lumora(*line.split()), reason)
    assert not any(x in result.err for x in ("Value error", "Input should", "unable to parse"))
