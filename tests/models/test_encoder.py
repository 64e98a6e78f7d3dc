import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.tiny_families import assert_agrees, edit, list_modules, save_bert

import lumora as lm
from lumora import LumoraError, models
from lumora.formats import Archive

TEXTS = [
    "a cat",
    "",
    "The dogs ran under a bridge.",
    "the cat sat on the mat and then " * 4,
    "a dog .",
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("tiny bert"))


@pytest.fixture
def bert(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "bert")


def check(folder):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert_agrees(models.load(folder, device="reference").embed(TEXTS, truncate=True), expected)


def test_every_pooling_matches_sentence_transformers(bert):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    edit(bert / "1_Pooling/config.json", pooling_mode=modes)
    list_modules(bert, "Pooling")
    check(bert)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}),
        ("sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": None}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("config.json", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        (
            "config_sentence_transformers.json",
            {"prompts": {"q": "query: "}, "default_prompt_name": "q"},
        ),
        (
            "config_sentence_transformers.json",
            {"prompts": {"q": "a [MASK] cat "}, "default_prompt_name": "q"},
        ),
        ("tokenizer_config.json", {"do_lower_case": True}),
        ("config_sentence_transformers.json", {"truncate_dim": 4}),
    ],
)
def test_settings_are_honoured(bert, file, changes):
    edit(bert / file, **changes)
    check(bert)


def test_a_text_that_spells_control_tokens_is_text(saved):
    text, peer = "a [SEP] cat [MASK]", SentenceTransformer(str(saved), device="cpu").tokenizer
    model, expected = models.load(saved, device="reference"), peer(text, split_special_tokens=True)
    assert model.tokenize(text) == expected.input_ids
    assert expected.input_ids.count(peer.sep_token_id) == 1
    assert_agrees(model.embed([text]), model.embed_tokens([expected.input_ids]))


def test_a_long_text_is_refused_unless_truncation_is_asked_for(saved):
    model = models.load(saved, device="reference")
    peer = SentenceTransformer(str(saved), device="cpu").tokenizer
    longest, too_long = "a " * 10, "a " * 11
    assert model.tokenize(longest) == peer(longest).input_ids and not model.is_cut(longest)
    assert model.count_tokens(too_long) == len(peer(too_long).input_ids) == 13
    cut = peer(too_long, truncation=True, max_length=12).input_ids
    assert model.tokenize(too_long, truncate=True) == cut
    assert models.load_encoder(saved, device="reference", max_length=12).tokenize(too_long) == cut
    peer.truncation_side = "left"
    left = peer("the cat sat a a a", truncation=True, max_length=5).input_ids
    assert model.tokenize_cut("the cat sat a a a", 5, "left") == left
    for call in (model.embed, model.tokenize):
        with pytest.raises(LumoraError, match=r"the text .* has 13 tokens, but the limit is 12"):
            call(too_long)
    with pytest.raises(LumoraError, match=r"texts\[3\] \('the cat sat .* has 34 tokens.*truncate"):
        model.embed(TEXTS)


def test_a_model_saved_again_by_sentence_transformers(saved, tmp_path):
    SentenceTransformer(str(saved), device="cpu").save(str(tmp_path), create_model_card=False)
    check(tmp_path)


def test_a_plain_checkpoint_with_the_first_names(tmp_path):
    save_bert(tmp_path, "BertForMaskedLM")
    for file in ("modules.json", "sentence_bert_config.json"):
        (tmp_path / file).unlink()
    path = tmp_path / "model.safetensors"
    renamed = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x.copy()
        for k, x in load_file(path).items()
    }
    save_file(renamed, path)
    check(tmp_path)


def check_padded(model, peer, rows, length):
    random = np.random.default_rng(0)
    ids, lengths = random.integers(20, size=(rows, length)), random.integers(1, length + 1, rows)
    mask = torch.arange(length) < torch.from_numpy(lengths)[:, None]
    with torch.no_grad():
        expected = peer({"input_ids": torch.from_numpy(ids), "attention_mask": mask.long()})
    assert_agrees(model.embed_ids(ids, lengths), expected["sentence_embedding"])


@pytest.mark.slow
def test_one_program_serves_every_batch_and_length(saved, monkeypatch):
    model, peer = models.load(saved), SentenceTransformer(str(saved), device="cpu").eval()
    monkeypatch.setattr("lumora.runtime.compiled.build_program", None)
    for rows, length in [(1, 1), (3, 17), (64, 24)]:
        check_padded(model, peer, rows, length)


def test_vectors_come_in_the_order_of_their_texts(saved):
    model = models.load(saved, device="reference")
    peer = SentenceTransformer(str(saved), device="cpu")
    assert_agrees(model.embed(TEXTS * 70, truncate=True), peer.encode(TEXTS * 70))
    assert_agrees(model.embed(TEXTS[0]), peer.encode(TEXTS[0]))
    assert model.embed([]).shape == (0, 16)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"intermediate_size": 8}, r"intermediate.dense.weight has the shape"),
        ("config.json", {"model_type": "unheard"}, "unheard"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
    ],
)
def test_what_is_not_implemented_is_refused(bert, file, changes, message):
    edit(bert / file, **changes)
    with pytest.raises(LumoraError, match=message):
        models.load_encoder(bert, device="reference")


def test_a_head_for_another_task_is_refused(bert):
    edit(bert / "config.json", architectures=["BertForTokenClassification"])
    (bert / "modules.json").unlink()  # With this, its author would have asked for pooling.
    with pytest.raises(LumoraError, match="TokenClassification"):
        models.load_encoder(bert, device="reference")


def test_other_modules_are_refused(bert):
    list_modules(bert, "Pooling", "LSTM", "Normalize")
    with pytest.raises(LumoraError, match=r"models\.LSTM is not implemented"):
        models.load(bert, device="reference")


def test_dense_modules_and_their_exported_file(saved, tmp_path):
    peer, folder = SentenceTransformer(str(saved), device="cpu"), tmp_path / "dense"
    peer.append(modules.Dense(16, 12))
    peer.append(modules.Dense(12, 12, False, torch.nn.Identity(), use_residual=True))
    peer.append(modules.Dense(12, 7, True, torch.nn.GELU(), use_residual=True))
    peer.save(str(folder), create_model_card=False)
    lm.export(models.load(folder, device="reference"), path := tmp_path / "dense.lumora")
    model, expected = models.load(path, device="reference"), peer.encode(TEXTS)
    assert_agrees(model.embed(TEXTS, truncate=True), expected)
    assert_agrees(model.embed(TEXTS, truncate=True, dimensions=3), expected[:, :3])
    (folder / "3_Dense/model.safetensors").rename(folder / "3_Dense/pytorch_model.bin")
    with pytest.raises(LumoraError, match=r"no 3_Dense/model\.safetensors"):
        models.load(folder)
    for name, value in [("activation_function", "torch.nn.Mish"), ("in_features", 9)]:
        edit(folder / "3_Dense/config.json", **{name: value})
        with pytest.raises(LumoraError, match=name):
            models.load(folder)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_match_sentence_transformers(bert, tmp_path, include_prompt):
    prompts = {"query": "query: ", "marked": "a [MASK] cat ", "none": ""}
    edit(bert / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="query")
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    edit(bert / "1_Pooling/config.json", pooling_mode=modes, include_prompt=include_prompt)
    lm.export(models.load(bert, device="reference"), path := tmp_path / "prompted.lumora")
    model, peer = (
        models.load(path, device="reference"),
        SentenceTransformer(str(bert), device="cpu"),
    )
    for given in [{}, {"prompt_name": "marked"}, {"prompt_name": "none"}, {"prompt": "the dog : "}]:
        assert_agrees(model.embed(TEXTS, truncate=True, **given), peer.encode(TEXTS, **given))
    ids = np.array([model.tokenize("a cat")], np.int32)
    inputs = {"ids": ids, "lengths": np.array([ids.size], np.int32)}
    for vectors in (
        model.embed_tokens(ids),
        Archive(path).function(device="reference").run(inputs)["embeddings"],
    ):
        assert_agrees(np.asarray(vectors), peer.encode(["a cat"]))
    assert peer.tokenizer.mask_token_id not in model.tokenize("a", prompt=prompts["marked"])
    with pytest.raises(LumoraError, match="no prompt named 'passage': choose one of query, marked"):
        model.embed("a", prompt_name="passage")


def test_fewer_dimensions_are_normalised_again(saved):
    peer = SentenceTransformer(str(saved), device="cpu")
    expected = peer.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    model = models.load(saved, device="reference")
    assert_agrees(model.embed(TEXTS, truncate=True, dimensions=5), expected)


def test_bad_input_is_refused(saved):
    model = models.load(saved, device="reference")
    for call, message in [
        (lambda: model.embed([1]), "must be a string"),
        (lambda: model.embed("\udcff"), "not valid UTF-8"),
        (lambda: model.embed("a", dimensions=17), "vectors have 16"),
        (lambda: model.embed("a", dimensions=0), "dimensions must be"),
        (lambda: model.embed("a", prompt="a", prompt_name="a"), "drop one"),
        (lambda: model.embed_ids([[1], [1, 2]]), "pad them"),
        (lambda: model.embed_ids([[-1]]), "from 0 to 20"),
        (lambda: model.embed_ids([[1, 2]], [3]), "from 1 to 2"),
        (lambda: model.embed_ids([[1]] * 65), "split it"),
        (lambda: models.load_encoder(saved, max_length=25), "24 or fewer"),
        (lambda: models.load_encoder(saved, max_length=2), "3 or more"),
    ]:
        with pytest.raises(LumoraError, match=message):
            call()


def test_an_empty_text_is_refused_if_no_special_tokens_surround_it(bert):
    edit(bert / "tokenizer.json", post_processor=None)
    with pytest.raises(LumoraError, match="a text has no tokens"):
        models.load(bert, device="reference").embed(["a cat", ""])


def test_each_kind_names_the_command_that_works(saved, tiny):
    with pytest.raises(LumoraError, match=r"cannot generate text: use `lumora embed '.*' TEXT`"):
        models.load(saved, device="reference").generate([1])
    with pytest.raises(LumoraError, match="cannot embed text: use `lumora generate"):
        models.load(tiny, device="reference").embed("a cat")
    with pytest.raises(LumoraError, match="only language models take quantize or context"):
        models.load(saved, quantize="q8", context=8)


@pytest.mark.slow
def test_minilm_matches_sentence_transformers():
    model, peer = models.load(MINILM), SentenceTransformer(MINILM, device="cpu").eval()
    texts = [*TEXTS, "Zürich liegt am See. 東京 🙂", "Why is the sky blue? " * 100]
    assert_agrees(model.embed(texts, truncate=True), peer.encode(texts))
    for rows, length in [(64, 9), (2, 512)]:
        check_padded(model, peer, rows, length)


@pytest.mark.slow
def test_mpnet_matches_sentence_transformers():
    name = "sentence-transformers/all-mpnet-base-v2"
    texts = [*TEXTS, "Zürich liegt am See. 東京 🙂", "Why is the sky blue? " * 100]
    expected = SentenceTransformer(name, device="cpu").encode(texts)
    assert_agrees(models.load(name).embed(texts, truncate=True), expected)
