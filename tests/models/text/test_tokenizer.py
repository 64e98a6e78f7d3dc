"""Chat templates against Transformers, and text as it streams."""

import json
import random

import pytest
import tokenizers
from support.tiny_llama import BOS, EOS, TEMPLATE, edit_json, reference_tokenizer, save_tokenizer
from support.tiny_tokenizers import make_tokenizer, save
from tokenizers import decoders

from lumora import LumoraError
from lumora.models import Tokenizer

MESSAGES = [
    {"role": "system", "content": "Be <b>brief</b> & {{ kind }}."},
    {"role": "user", "content": " Où est 東京? "},
    {"role": "assistant", "content": "Japan."},
    {"role": "user", "content": "Thanks"},
]
INVOLVED = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% generation %}{{ message | tojson }} {{ message.content.strip() }}{% endgeneration %}
{% endfor %}
{% if tools is not none %}tools{% endif %}
{{ seen.count }} {{ strftime_now('%Y') | length }} {{ messages[1] | tojson(indent=2) }}
{{ eos_token }}
"""


@pytest.fixture
def folder(tmp_path):
    return save_tokenizer(tmp_path)


@pytest.mark.parametrize("template", [TEMPLATE, INVOLVED], ids=["simple", "involved"])
@pytest.mark.parametrize("place", ["config", "named", "file"])
def test_chat_templates(folder, template, place):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}]
    in_config = {"config": template, "named": named, "file": "superseded"}[place]
    edit_json(folder / "tokenizer_config.json", chat_template=in_config)
    if place == "file":
        (folder / "chat_template.jinja").write_text(template)
    ids = Tokenizer(folder).encode_chat(MESSAGES)
    expected = reference_tokenizer(folder).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert ids == expected["input_ids"]
    assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_plain_text_has_one_bos(folder):
    tokenizer, expected = Tokenizer(folder), reference_tokenizer(folder).encode("héllo")
    assert tokenizer.encode("héllo") == tokenizer.encode("<s>héllo") == expected
    assert expected.count(BOS) == 1


def test_special_tokens_in_their_older_forms(folder):
    edit_json(folder / "tokenizer_config.json", bos_token={"content": "<s>"}, eos_token=None)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    tokenizer = Tokenizer(folder)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (BOS, EOS)


def test_truncation_and_padding_from_training_are_off(folder):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=20)
    saved.save(str(folder / "tokenizer.json"))
    assert len(Tokenizer(folder).encode("123456789")) == 10


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("a\n{% if %}", "line 2 of the chat template"),
        ("{{ messages[0].content + 1 }}", "failed on these messages"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        (None, "has no chat template"),
        (
            "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
            "steps",
        ),
        ("{{ 'x' * 10**10 }}", "over 5,000,000 steps"),
        ("{{ 9 ** 9999999 }}", "over 5,000,000 steps"),
        ("{% set x = 'x' * 10**6 %}{% for i in range(999) %}{{ x }}{% endfor %}", "writes over"),
    ],
)
def test_templates_that_fail(tmp_path, template, message):
    tokenizer = Tokenizer(save_tokenizer(tmp_path, template))
    with pytest.raises(LumoraError, match=message):
        tokenizer.encode_chat(MESSAGES)


def test_characters_stream_whole(folder):
    tokenizer, text = Tokenizer(folder), "aé東🙂 z"
    ids = tokenizer.encode(text)
    assert list(tokenizer.stream(ids)) == list(text)
    assert list(tokenizer.stream(ids[:-3])) == list("aé東")
    assert "".join(tokenizer.stream(tokenizer.encode("a\ufffdb"))) == "a\ufffdb"


def test_streamed_text_is_the_decoded_text_for_any_tokens(folder):
    tokenizer, reference = Tokenizer(folder), reference_tokenizer(folder)
    for seed in range(200):
        ids = random.Random(seed).choices(range(259), k=20)
        expected = reference.decode(ids, skip_special_tokens=True).rstrip("\ufffd")
        assert "".join(tokenizer.stream(ids)) == expected


def test_sentencepiece_spaces_and_bytes_survive_streaming(tmp_path):
    pieces = ["▁Good", "▁day", "<0xC3>", "<0xA9>", "<s>"]
    saved = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    saved.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    saved.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    saved.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert list(tokenizer.stream([0, 4, 1, 2, 3, 2, 3, 1])) == ["Good", " day", "é", "é", " day"]
    assert list(tokenizer.stream([1], after=[4, 0])) == [" day"]


@pytest.mark.parametrize("kind", ["metaspace", "byte level"])
def test_the_context_may_begin_and_end_inside_a_character(tmp_path, kind):
    tokenizer = Tokenizer(save(tmp_path, make_tokenizer(kind)))
    text = "Nice 🎉🎉🎉\n東é🎉 and 🎉🎉 a"
    ids = tokenizer.encode(text)
    for cut in range(1, len(ids)):
        before = max((tokenizer.decode(ids[:n]) for n in range(cut + 1)), key=whole_length)
        assert before + "".join(tokenizer.stream(ids[cut:], after=ids[:cut][-8:])) == text


def whole_length(text):
    return -1 if "\ufffd" in text else len(text)


@pytest.mark.parametrize(
    ("text", "stop", "expected", "unread"),
    [
        ("one END two", "END", "one ", 4),
        ("EN EEND!", ["END"], "EN E", 1),
        ("aaab.", ["aab"], "a", 1),
        ("x東京y", ["東京"], "x", 1),
        ("abcd", ["c", "bc"], "a", 1),
        ("END", ["END"], "", 0),
        ("almost EN", ["END"], "almost EN", 0),
    ],
)
def test_stop_strings(folder, text, stop, expected, unread):
    tokenizer = Tokenizer(folder)
    ids = iter(tokenizer.encode(text))
    assert "".join(tokenizer.stream(ids, stop=stop)) == expected
    assert len(list(ids)) == unread


def test_only_a_possible_stop_is_held_back(folder):
    tokenizer = Tokenizer(folder)
    assert list(tokenizer.stream(tokenizer.encode("aENb"), stop="END")) == ["a", "ENb"]
    with pytest.raises(LumoraError, match="stop string is empty"):
        tokenizer.stream([], stop="")
