"""`--quantize` and its kin, and `bench --perplexity`."""

import json
import math

import pytest
import torch
from support.tiny_llama import BOS, edit_json, reference_model, reference_tokenizer

from lumora.cli import bench
from lumora.models import load

TEXT = "The café opens at nine.\nIt shuts when the bread runs out.\n"


@pytest.fixture
def score(lumora, tmp_path):
    def run(model, data, *options):
        (tmp_path / "text").write_bytes(data)
        path = tmp_path / "text"
        return lumora("bench", model, "--device", "reference", "--perplexity", path, *options)

    return run


def reference_perplexity(folder, windows):
    model, windows = reference_model(folder), [torch.tensor([ids]) for ids in windows]
    with torch.no_grad():
        nats = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in windows)
    return math.exp(nats / sum(ids.numel() - 1 for ids in windows))


@pytest.mark.parametrize("piece", [3, 20, 1000])
def test_perplexity_in_windows(score, tiny, monkeypatch, piece):
    monkeypatch.setattr(bench, "_CHUNK_CHARACTERS", piece)
    ids = reference_tokenizer(tiny).encode(TEXT, add_special_tokens=False)
    windows = [[BOS, *ids[start : start + 24]] for start in range(0, len(ids), 24)]
    result = json.loads(score(tiny, TEXT.encode(), "--window", 25, "--json").out)
    assert result["tokens"] == len(ids)
    assert result["perplexity"] == pytest.approx(reference_perplexity(tiny, windows), rel=1e-5)


def test_perplexity_with_no_bos(score, folder):
    ids = reference_tokenizer(folder).encode(TEXT, add_special_tokens=False)
    edit_json(folder / "tokenizer.json", post_processor=None)
    windows = [ids[start : start + 25] for start in range(0, len(ids) - 1, 24)]
    result = json.loads(score(folder, TEXT.encode(), "--context", 25, "--json").out)
    assert result["tokens"] == len(ids) - 1
    assert result["perplexity"] == pytest.approx(reference_perplexity(folder, windows), rel=1e-5)
    assert "none to predict" in score(folder, b"a").err


def test_a_file_saved_on_windows_scores_the_same(score, tiny):
    plain = score(tiny, TEXT.encode()).out
    assert plain.startswith("perplexity ")
    assert score(tiny, TEXT.replace("\n", "\r\n").encode("utf-8-sig")).out == plain


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "is empty"),
        (TEXT.encode("latin-1"), "UTF-8"),
        (TEXT.encode("utf-16"), "UTF-8"),
        ("plain".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_bad_text_is_refused_before_the_model_loads(score, tmp_path, data, message):
    status, out, err = score(tmp_path / "no model", data)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_a_missing_text(lumora, tiny, tmp_path):
    assert "there is no file" in lumora("bench", tiny, "--perplexity", tmp_path / "absent").err


def test_generate_passes_the_options_on(lumora, tiny):
    model = load(tiny, quantize="q4", kv_cache="float16", device="reference")
    expected = list(model.generate(model.tokenizer.encode("Hi"), max_tokens=8))
    command = ("generate", tiny, "Hi", "--raw", "--json", "--device=reference", "--max-tokens=8")
    narrow = lumora(*command, "--quantize=q4", "--kv-cache=float16")
    assert (
        json.loads(narrow.out)["tokens"] == expected != json.loads(lumora(*command).out)["tokens"]
    )


@pytest.mark.parametrize("command", ["chat", "bench"])
def test_bad_options(lumora, tiny, command):
    assert lumora(command, tiny, "--quantize=q5").status == 2
    assert lumora(command, tiny, "--kv-cache=int4").status == 2
    assert "unquantised" in lumora(command, tiny, "--quantize=q8", "--activations=bfloat16").err
