"""What tokenizer_config.json and the files beside it change, against `AutoTokenizer`."""

import json

import pytest
import tokenizers
import transformers
from support.tiny_tokenizers import make_tokenizer, save

from lumora import LumoraError
from lumora.models import Tokenizer

TEXTS = ["a er", " a", "<s>a <|user|> a</s> a", "x <new> <more>a<think> <table> said", "É a 東京 e"]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
SIZE = make_tokenizer("byte level").get_vocab_size()


def check(folder):
    tokenizer, reference = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = reference.encode(text, add_special_tokens=not text.startswith("<s>"))
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == reference.decode(ids, skip_special_tokens=True), text
    assert (tokenizer.bos_id, tokenizer.eos_id) == (reference.bos_token_id, reference.eos_token_id)
    return tokenizer, reference


def listed_tokens(tokenizer):
    added = json.loads(tokenizer.to_str())["added_tokens"]
    return {str(token.pop("id")): token for token in added}


@pytest.mark.parametrize(
    "settings",
    [
        {"extra_special_tokens": ["<new>", "<think>", "said"]},
        {"extra_special_tokens": {"image_token": "<new>", "other": "<think>"}},
        {"additional_special_tokens": ["<more>", "<new>"], "extra_special_tokens": {}},
        {"pad_token": "<more>", "unk_token": "<new>", "boi_token": "<table>"},
        {"mask_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}},
        {"eos_token": "said"},
        {"split_special_tokens": True},
        {"add_prefix_space": True, "add_bos_token": False, "do_lower_case": True},  # No effect.
    ],
    ids=str,
)
def test_special_tokens(tmp_path, settings):
    class_name = "PreTrainedTokenizerFast"
    check(save(tmp_path, make_tokenizer("byte level"), tokenizer_class=class_name, **settings))


@pytest.mark.parametrize("class_name", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
def test_added_tokens_decoder(tmp_path, class_name):
    saved = make_tokenizer("byte level")
    listed = listed_tokens(saved)
    listed[str(saved.token_to_id("<|user|>"))] |= {"rstrip": True}
    listed[str(saved.token_to_id("<think>"))] |= {"special": True}
    listed[str(saved.token_to_id("<table>"))] |= {"content": "<more>"}
    listed[str(SIZE)] = {"content": "<new>", "lstrip": True, "special": False}
    settings = {"tokenizer_class": class_name, "added_tokens_decoder": listed, "unk_token": None}
    check(save(tmp_path, saved, **settings))


def test_the_older_files(tmp_path):
    save(tmp_path, make_tokenizer("byte level"), tokenizer_class="PreTrainedTokenizerFast")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<more>": SIZE + 1, "<new>": SIZE}))
    older = {"eos_token": "<new>", "additional_special_tokens": ["said"]}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    check(tmp_path)


@pytest.mark.parametrize(
    ("kind", "model_type", "settings"),
    [
        ("byte level", "gpt2", {"add_prefix_space": True, "unk_token": None}),
        ("byte level", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True}),
        ("prepend", "llama", {"tokenizer_class": "LlamaTokenizer"}),
        ("prepend", "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("metaspace", "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("prepend", "mistral", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("prepend", "llama", {"add_prefix_space": False}),
    ],
    ids=str,
)
def test_the_prefix_space(tmp_path, kind, model_type, settings):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    check(save(tmp_path, make_tokenizer(kind), **settings))


@pytest.mark.parametrize("name", ["T5", "Albert"])
def test_sentencepiece_classes_drop_spaces_that_their_file_keeps(tmp_path, name):
    special = {"T5": ["<pad>", "</s>", "<unk>"], "Albert": ["<pad>", "<unk>", "[CLS]", "[SEP]"]}
    vocabulary = [(x, -1.0) for x in (*special[name], "\u2581", "\u2581a", "b")]
    getattr(transformers, f"{name}Tokenizer")(vocab=vocabulary).save_pretrained(tmp_path)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    saved.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()  # As in flan-t5's.
    saved.save(str(tmp_path / "tokenizer.json"))
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a b ", "a  b", "a\nb"):
        assert Tokenizer(tmp_path).backend_tokenizer.encode(text).ids == reference.encode(text)


def test_the_prefix_space_of_qwen(tmp_path):
    vocabulary = make_tokenizer("byte level").get_vocab()
    transformers.Qwen2Tokenizer(vocabulary, []).save_pretrained(tmp_path)
    settings = {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    check(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": True, "strip_accents": False},
        {"do_lower_case": False, "strip_accents": True},
        {"do_lower_case": False, "tokenize_chinese_chars": False},
    ],
    ids=str,
)
def test_the_normalisation_of_bert(tmp_path, settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"aeéEÉ東京", "東京"]
    vocabulary = {word: i for i, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(tmp_path)
    settings = {"tokenizer_class": "BertTokenizer"} | settings
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert Tokenizer(tmp_path).encode(TEXTS[-1]) == reference.encode(TEXTS[-1])


@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_and_tokens(tmp_path, in_files):
    templates = {
        "default": "a{{ image_token }}",
        "tool_use": "{{ tools | length }}{{ mask_token }}",
    }
    named = [{"name": name, "template": text} for name, text in templates.items()]
    settings = {"extra_special_tokens": {"image_token": "<new>"}, "mask_token": "<more>"}
    save(tmp_path, make_tokenizer("byte level"), chat_template=named, **settings)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    if in_files:
        reference.save_pretrained(tmp_path)
        assert (tmp_path / "additional_chat_templates/tool_use.jinja").exists()
    tokenizer, messages = Tokenizer(tmp_path), [{"role": "user", "content": "a"}]
    for tools in (None, TOOLS):
        expected = reference.apply_chat_template(messages, tools=tools)["input_ids"]
        assert tokenizer.encode_rendered(tokenizer.render(messages, tools=tools)) == expected


def test_an_ordinary_token_that_a_gguf_file_pads_with_stays_text_once_exported(tmp_path):
    tokenizer = Tokenizer(save(tmp_path, make_tokenizer("byte level"), pad_token="a"))
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("said a")
    assert (tokenizer.encode("said a"), tokenizer.decode(expected.ids)) == (expected.ids, "said a")


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": {"first": {"content": "a"}}},
        {"added_tokens_decoder": {"1": {"content": "a", "lstrip": "no"}}},
        {"extra_special_tokens": [1]},
        {"extra_special_tokens": "a"},
        {"chat_template": [{"name": "rag", "template": "a"}]},
    ],
    ids=str,
)
def test_bad_settings_are_named(tmp_path, settings):
    with pytest.raises(LumoraError, match=r"tokenizer_config\.json: .* but must be"):
        Tokenizer(save(tmp_path, make_tokenizer("metaspace"), **settings))
