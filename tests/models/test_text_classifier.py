import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder
from support.tiny_families import WORDS, assert_agrees, edit, save_relative

import lumora as lm
from lumora import LumoraError, models
from lumora.formats import Archive

QUERY = "a cat"
DOCUMENTS = ["the dogs ran", "a cat sat on the mat .", "the bridge and then " * 9, "a", "a dog"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_relative(tmp_path_factory.mktemp("tiny reranker"), "bert", ["LABEL_0"])


@pytest.fixture
def reranker(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "reranker")


def check_ranking(name, model, query=QUERY, documents=DOCUMENTS):
    expected = CrossEncoder(str(name), device="cpu").rank(query, documents, return_documents=True)
    found = model.rerank(query, documents, truncate=True)
    assert [(x.index, x.document) for x in found] == [(x["corpus_id"], x["text"]) for x in expected]
    assert_agrees(np.array([x.score for x in found]), [x["score"] for x in expected])
    assert model.rerank(query, iter(documents), top_n=2, truncate=True) == found[:2]


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {}),
        (
            "config.json",
            {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        ),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}),
        ("tokenizer_config.json", {"truncation_side": "left", "model_max_length": 9}),
        ("tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_reranking_matches_a_cross_encoder(reranker, file, changes):
    edit(reranker / file, **changes)
    check_ranking(reranker, models.load(reranker, device="reference"))


def test_a_saved_cross_encoder_and_its_exported_file(saved, tmp_path):
    peer = CrossEncoder(str(saved), device="cpu", max_length=10, activation_fn=torch.nn.Identity())
    peer.save(str(folder := tmp_path / "saved"), create_model_card=False)
    lm.export(models.load(folder, device="reference"), path := tmp_path / "model.lumora")
    check_ranking(folder, model := models.load(path, device="reference"))
    ids, token_types = (np.array([x], np.int32) for x in model.tokenize((QUERY, "a dog")))
    inputs = {"ids": ids, "lengths": np.array([7], np.int32), "token_types": token_types}
    outputs = Archive(path).function(device="reference").run(inputs)
    assert_agrees(np.asarray(outputs["relevance"])[0], peer.predict([(QUERY, "a dog")]))


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification", "regression"])
def test_labels_match_the_pipeline_of_transformers(tmp_path, problem_type):
    save_relative(tmp_path, "distilbert", ["ant", "bee", "cow"], problem_type=problem_type)
    model = models.load(tmp_path, device="reference")
    peer = transformers.pipeline("text-classification", str(tmp_path), device="cpu", top_k=2)
    found = model.classify(["the dogs ran", ("a cat", "a dog"), ["a", "dog"]], top=2)
    given = ["the dogs ran", {"text": "a cat", "text_pair": "a dog"}]
    for ours, theirs in zip(found[:2], peer(given), strict=True):
        assert [x.label for x in ours] == [x["label"] for x in theirs]
        assert_agrees(np.array([x.probability for x in ours]), [x["score"] for x in theirs])
    alone = model.classify("the dogs ran", top=2), model.classify(("a cat", "a dog"), top=2)
    assert_agrees(*(np.array([[p[1:] for p in x] for x in both]) for both in (alone, found[:2])))
    with pytest.raises(LumoraError, match="has 3 labels, and a reranker has one"):
        model.rerank(QUERY, DOCUMENTS)


def test_a_pair_is_cut_as_transformers_cuts_it(saved):
    model = models.load(saved, device="reference")
    peer = transformers.AutoTokenizer.from_pretrained(saved)
    words = WORDS.split()
    pairs = [(" ".join(words[:a]), " ".join(words[-b:])) for a in range(1, 7) for b in range(1, 7)]
    for peer.truncation_side in ("left", "right"):
        for limit in (9, 10):
            expected = peer(pairs, truncation=True, max_length=limit)
            found = [model.tokenize_cut(pair, limit, peer.truncation_side) for pair in pairs]
            assert [list(x.ids) for x in found] == expected.input_ids
            assert [list(x.token_types) for x in found] == expected.token_type_ids


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta"])
def test_a_text_that_spells_control_tokens_is_text(tmp_path, model_type):
    model = models.load(save_relative(tmp_path, model_type, "a"), device="reference")
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    control = {*peer.all_special_ids} - {peer.unk_token_id}
    spelled = f"a{peer.sep_token} {peer.cls_token} {peer.pad_token}"
    ids = model.tokenize_cut((spelled, spelled), 99, "right").ids
    assert [x for x in ids if x in control] == [x for x in peer("a", "a").input_ids if x in control]


def test_long_input_is_refused_unless_truncation_is_asked_for(saved):
    model = models.load(saved, device="reference")
    with pytest.raises(LumoraError, match=r"documents\[2\] \('the bridge .* 41 tokens.* is 24"):
        model.rerank(QUERY, DOCUMENTS)
    with pytest.raises(LumoraError, match=r"texts\[2\] .* 38 tokens.*truncate=True"):
        model.classify(DOCUMENTS)
    cutting = models.load_text_classifier(saved, device="reference", max_length=24)
    assert cutting.rerank(QUERY, DOCUMENTS) == model.rerank(QUERY, DOCUMENTS, truncate=True)


def test_mistakes_are_refused(reranker):
    model = models.load(reranker, device="reference")
    assert model.rerank(QUERY, []) == model.classify([]) == []
    for call, message in [
        (lambda: model.rerank([QUERY], ["a"]), "the query must be a string, not list"),
        (lambda: model.rerank(QUERY, [{"text": "a"}]), "a document must be a string, not dict"),
        (lambda: model.rerank(QUERY, ["a"], top_n=0), "top_n must be"),
        (lambda: model.classify(("a", "b", "c")), "a pair has two texts, not 3"),
        (lambda: model.classify("\udcff"), "not valid UTF-8"),
        (lambda: model.tokenize_cut(("a", "a"), 4, "right"), "no room beside 3"),
        (lambda: model.score_ids([[1, 2]], None, [[0]]), "token_types has the shape"),
        (lambda: model.embed("a"), "use `lumora classify"),
    ]:
        with pytest.raises(LumoraError, match=message):
            call()
    edit(reranker / "config.json", sbert_ce_default_activation_function="mine.Sigmoid")
    with pytest.raises(LumoraError, match=r'"mine\.Sigmoid" is not implemented'):
        models.load(reranker)


@pytest.mark.slow
def test_the_ms_marco_reranker_matches_sentence_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    documents = ["Berlin has 3.5 million people.", "Zürich liegt am See. 東京 🙂", "Berlin. " * 400]
    check_ranking(name, models.load(name), "How many people live in Berlin?", documents)
