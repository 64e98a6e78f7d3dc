"""A GGUF file's tokenizer, against ids that llama.cpp gave. The fixture says how."""

import json

import pytest
import transformers
from support.record_gguf_ids import FIXTURE, write_vocabulary
from support.tiny_gguf import save_gguf

from lumora import LumoraError
from lumora.models import load
from lumora.models.gguf.source import GgufSource

RECORDED = json.loads(FIXTURE.read_text())
BYTE_LEVEL = RECORDED["vocabularies"]["gpt2"]


def source_of(folder, settings):
    path = write_vocabulary(folder / "vocabulary.gguf", settings)
    return GgufSource(path, [path])


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda x: f"{x['kind']} {x['settings']}")
def test_ids_equal_those_of_llama_cpp(case, tmp_path):
    source = source_of(tmp_path, RECORDED["vocabularies"][case["kind"]] | case["settings"])
    for text, ids in zip(RECORDED["texts"], case["ids"], strict=True):
        assert source.tokenizer.encode(text) == ids, text
        if "<|" not in text and "\u2581" not in text:
            assert "".join(source.tokenizer.stream(ids)) == text
    assert source.eos_ids() == {2, 4}  # The file's own, and <|im_end|> by its text.


def test_the_recorded_texts_tell_the_pre_tokenizers_apart():
    assert len({str(case["ids"]) for case in RECORDED["cases"]}) == len(RECORDED["cases"])


def test_qwen35_splits_words_as_transformers_does(tmp_path):
    ours = source_of(tmp_path, BYTE_LEVEL | {"pre": "qwen35"}).tokenizer.backend_tokenizer
    theirs = transformers.Qwen3_5Tokenizer().backend_tokenizer
    for text in [*RECORDED["texts"], "cafe\u0301s!\u0301 \u0928\u092e\u0938\u094d\u0924\u0947 12"]:
        words = [x.pre_tokenizer.pre_tokenize_str(text) for x in (ours, theirs)]
        assert words[0] == words[1]


def test_control_tokens_are_hidden_and_user_defined_ones_are_shown(tmp_path):
    tokenizer = source_of(tmp_path, BYTE_LEVEL).tokenizer
    assert tokenizer.decode(tokenizer.encode("<|im_start|><think>a<|im_end|>")) == "<think>a"


def with_tokens(texts, **settings):
    """The byte-level vocabulary, with these as ordinary tokens at its end."""
    tokens, types = BYTE_LEVEL["tokens"] + texts, BYTE_LEVEL["token_type"] + [1] * len(texts)
    named = {key: tokens.index(text) for key, text in settings.items()}
    return BYTE_LEVEL | {"tokens": tokens, "token_type": types} | named


DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Ordinary tokens that end generation, others that do not, and the roles that the file states.
# The expected ends are those that llama-tokenize of build 9222 lists, beside </s> and <|im_end|>.
END_CASES = [
    (["<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"], ["<end>"], {}),
    (["<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", DEEPSEEK_END], [], {}),
    (["<EOT>", "_<EOT>", "[EOT]", "[EOS]"], [], {}),
    (["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], ["<|fim_prefix|>", "<|fim_middle|>"], {}),
    (["<a>", "<b>"], ["<|fim_pad|>"], {"fim_pad_token_id": "<a>", "eom_token_id": "<b>"}),
    (["<a>", "<b>"], [], {"fim_rep_token_id": "<a>", "fim_sep_token_id": "<b>"}),
    (["<|return|>", "<|call|>"], ["<|end|>"], {}),
    (["<|calls|>", "<|flush|>"], ["<|end|>"], {}),
    (["<|return|>", "<|end|>"], [], {}),
]


@pytest.mark.parametrize(("ends", "others", "roles"), END_CASES)
def test_end_tokens_are_those_of_llama_cpp(ends, others, roles, tmp_path):
    vocabulary = with_tokens(ends + others, **roles)
    found = {vocabulary["tokens"][i] for i in source_of(tmp_path, vocabulary).eos_ids()}
    assert found == {"</s>", "<|im_end|>", *ends}


@pytest.mark.parametrize("is_gemma_4", [False, True])
def test_the_html_tag_ends_generation_except_in_gemma_4(is_gemma_4, tmp_path):
    vocabulary = with_tokens(["<|tool_response>"] * is_gemma_4, eos_token_id="<|im_end|>")
    vocabulary["token_type"][2] = 1
    source = source_of(tmp_path, vocabulary)
    assert (2 in source.eos_ids()) != is_gemma_4
    assert source.tokenizer.decode(source.tokenizer.encode("a</s>")) == "a</s>"


def test_a_mark_that_is_known_by_its_text_is_kept_whole(tmp_path):
    vocabulary = with_tokens(["<PRE>"])
    ids = source_of(tmp_path, vocabulary).tokenizer.encode("<PRE>")
    assert ids == [len(vocabulary["tokens"]) - 1]


def test_ollamas_list_of_end_tokens(tmp_path):
    assert source_of(tmp_path, BYTE_LEVEL | {"eos_token_ids": [2, 9]}).eos_ids() == {2, 4, 9}


def test_a_chat_takes_the_files_template_and_one_bos(tmp_path):
    metadata = {f"tokenizer.ggml.{key}": x for key, x in BYTE_LEVEL.items()}
    metadata["tokenizer.ggml.pre"] = "llama-bpe"
    save_gguf(path := tmp_path / "model.gguf", metadata=metadata)
    with pytest.raises(LumoraError, match=r"model\.gguf has no chat template"):
        load(path, device="reference").tokenizer.encode_chat([])
    metadata["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    save_gguf(path, metadata=metadata)
    tokenizer = load(path, device="reference").tokenizer
    ids = tokenizer.encode_chat([{"role": "user", "content": "a"}])
    assert ids == [1, BYTE_LEVEL["tokens"].index("a"), 2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre": "kimi-k2"}, 'tokenizer.ggml.pre = "kimi-k2" is not implemented'),
        ({"token_type": [1, 1]}, "token_type is .* must be a list that covers"),
        ({"merges": ["no such"]}, "damaged"),
        ({"model": "none"}, "has no vocabulary"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_is_refused(changes, message, tmp_path):
    with pytest.raises(LumoraError, match=message):
        source_of(tmp_path, BYTE_LEVEL | changes).tokenizer.encode("a")
