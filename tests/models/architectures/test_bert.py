"""BERT's relatives, as encoders and as classifiers, against Transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from support import hub
from support.tiny_families import assert_agrees, edit, save_relative

import lumora as lm
from lumora import LumoraError, models

TYPES = ["bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta"]
TEXTS = ["a cat", "", " The dogs  ran under a bridge. ", "the cat sat on the mat and then " * 4]
PAIRS = [(TEXTS[0], TEXTS[2]), (TEXTS[3], TEXTS[0]), (TEXTS[3], TEXTS[3][4:]), ("a", "dog")]


def check_classifier(folder, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for inputs in (TEXTS, PAIRS):
        rows = [model.tokenize(x, truncate=True) for x in inputs]
        assert [list(x.ids) for x in rows] == tokenizer(inputs, truncation=True).input_ids
        with torch.no_grad():
            expected = peer(**tokenizer(inputs, truncation=True, padding=True, return_tensors="pt"))
        assert_agrees(model.score_tokens(rows).logits, expected.logits)


@pytest.mark.parametrize("model_type", TYPES[1:])
def test_an_encoder_matches_sentence_transformers(tmp_path, model_type):
    model = models.load(save_relative(tmp_path, model_type), device="reference")
    peer = SentenceTransformer(str(tmp_path), device="cpu")
    assert_agrees(model.embed(TEXTS, truncate=True), peer.encode(TEXTS))


@pytest.mark.parametrize("model_type", TYPES)
def test_a_classifier_matches_transformers(tmp_path, model_type):
    model = models.load(save_relative(tmp_path, model_type, "abc"), device="reference")
    check_classifier(tmp_path, model)


def test_mpnet_at_every_distance_and_with_padding_tokens_inside(tmp_path):
    save_relative(tmp_path, "mpnet", max_position_embeddings=152, num_hidden_layers=1)
    ids = np.random.default_rng(0).integers(8, size=(1, 150))
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(tmp_path)(torch.from_numpy(ids))[0]
    assert_agrees(models.load(tmp_path, device="reference").embed_ids(ids), expected.mean(1))


def test_roberta_takes_two_tokens_fewer_than_its_positions(tmp_path):
    edit(save_relative(tmp_path, "roberta") / "tokenizer_config.json", model_max_length=512)
    assert models.load(tmp_path, device="reference").max_length == 22
    with pytest.raises(LumoraError, match="22 or fewer"):
        models.load_encoder(tmp_path, max_length=23)


def test_a_model_with_thousands_of_positions_takes_a_large_batch_in_parts(tmp_path):
    save_relative(tmp_path, "xlm-roberta", "ab", max_position_embeddings=8194)
    ids = np.random.default_rng(0).integers(4, 9, size=(19, 5))
    peer = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    model = models.load(tmp_path, device="reference")
    assert_agrees(model.score_ids(ids).logits, peer(torch.from_numpy(ids)).logits)


def without_tokenizer_json(folder, **settings):
    """As checkpoints were saved before there was such a file."""
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    if "merges" in model:
        (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
        merges = ["#version: 0.2", *map(" ".join, model["merges"])]
        (folder / "merges.txt").write_text("\n".join(merges) + "\n")
    else:
        (folder / "vocab.txt").write_text("\n".join(model["vocab"]) + "\n", newline="\r\n")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 20} | settings))
    return folder


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {"do_lower_case": False}),
        ("distilbert", {}),
        ("mpnet", {}),
        ("roberta", {"add_prefix_space": True}),
    ],
)
def test_a_vocabulary_without_tokenizer_json(tmp_path, monkeypatch, model_type, settings):
    folder = without_tokenizer_json(save_relative(tmp_path / "m", model_type, "ab"), **settings)
    with hub.serving(folder, tmp_path / "cache", monkeypatch):
        lm.export(models.load(hub.NAME, device="reference"), tmp_path / "m.lumora")
    check_classifier(folder, models.load(tmp_path / "m.lumora", device="reference"))


def test_a_vocabulary_that_cannot_be_used_is_refused(tmp_path):
    without_tokenizer_json(save_relative(tmp_path, "bert"), tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(LumoraError, match="a BertJapaneseTokenizer is not implemented without"):
        models.load(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    for content, message in [(b"[UNK]\n", r"lacks the cls_token \[CLS\]"), (b"\xff\xfe[", "utf-8")]:
        (tmp_path / "vocab.txt").write_bytes(content)
        with pytest.raises(LumoraError, match=f"vocab.txt is damaged.*{message}"):
            models.load(tmp_path)


@pytest.mark.slow
def test_compiled_mpnet_matches_transformers(tmp_path):
    check_classifier(tmp_path, models.load(save_relative(tmp_path, "mpnet", "abc")))


@pytest.mark.slow
def test_distilbert_from_its_name_matches_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    check_classifier(name, models.load(name))
