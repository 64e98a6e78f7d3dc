"""From the lines of a file to the tokens that are learned."""

import json

import pytest
from support.adapters import chat, write_lines
from support.tiny_llama import TEMPLATE, VOCABULARY, reference_tokenizer, save_tokenizer

from lumora import LumoraError
from lumora.models import finetune
from lumora.models.finetuning.dataset import MAX_RECORD_CHARACTERS, ChatExample, ChatTurn, Text
from lumora.models.finetuning.examples import ExampleEncoder
from lumora.models.finetuning.reading import read_dataset

LINES = '{"text": "naïve\u2028中"}\n\n  \n' + json.dumps(chat("a", "b"))
RECORDS = {
    1: Text("", "naïve\u2028中"),
    4: ChatExample([ChatTurn("user", "a", False), ChatTurn("assistant", "b", True)]),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_they_are_saved(tmp_path, encoding, newline):
    (tmp_path / "data").write_bytes(LINES.replace("\n", newline).encode(encoding))
    assert read_dataset(tmp_path / "data").records == RECORDS


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "Extra data at column 15"),
        (b'[{"text": "a"}]', "give an object"),
        (b'"a"', 'it is "a"'),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (rb'{"text": "\ud83d"}', "surrogate"),
        (b'{"text": "a", "text": "b"}', "comes twice"),
        (b'{"text": 3}', '"text" is 3'),
        (b'{"text": null}', "missing or null"),
        (b'{"dialogue": []}', '"dialogue"'),
        (b'{"prompt": "a"}', '"completion"'),
        (b'{"messages": "a"}', "a list of messages"),
        (b'{"messages": [{"by": "human"}]}', "message 1 is"),
        (b'{"messages": [{"role": "Assistant"}]}', 'role of message 1 is "Assistant"'),
        (b'{"messages": [{"role": "user"}]}', "content of message 1"),
        (b'{"messages": [{"role": "user", "weight": 2}]}', "weight of message 1"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', '"image"'),
        (b'{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "tool_calls"),
        (b'{"messages": [], "tools": [1]}', '"tools"'),
        pytest.param(b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}", "32 deep", id="deep"),
        pytest.param(b'{"a": ' + b"[" * 200_000, "32 deep", id="deeper"),
        pytest.param(b'{"a": ' + b"1" * 5000 + b"}", "too many digits", id="digits"),
        pytest.param(b"a" * (MAX_RECORD_CHARACTERS + 1), "longer than 1,000,000", id="long"),
    ],
)
def test_a_bad_line_is_named_before_the_model_is_looked_for(tmp_path, line, phrase):
    (tmp_path / "data").write_bytes(b'{"text": "a"}\n\n' + line + b"\n")
    with pytest.raises(LumoraError, match=f"data, line 3: .*{phrase}"):
        finetune(tmp_path / "no model", tmp_path / "data", tmp_path / "out")


def examples(folder, records, max_length=99):
    path = write_lines(folder / "data", records)
    return ExampleEncoder(folder, VOCABULARY, max_length).examples(path, read_dataset(path).records)


def marked(folder, example):
    """The text, with the tokens that are not learned as dots."""
    tokenizer = reference_tokenizer(folder)
    pairs = zip(example.ids.tolist(), example.is_learned, strict=True)
    return "".join(tokenizer.decode([i]) if is_learned else "." for i, is_learned in pairs)


def test_only_answers_and_their_end_tokens_are_learned(folder):
    turns = chat("b", "b", "c", "d")["messages"]
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]
    second = "." * 40 + " d<|end|>"
    cases = [
        (chat("b", "b", "c", "d", "unanswered"), "." * 19 + " b<|end|>" + "." * 18 + " d<|end|>"),
        (chat("b", parts), "." * 19 + " xy<|end|>"),
        (chat("b", "x</s>y"), "." * 19 + " x</s>y<|end|>"),
        ({"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]}, second),
        ({"prompt": turns[:3], "completion": turns[3:]}, second),
        ({"text": "ab", "messages": None}, ".ab</s>"),
        ({"text": "<s>ab</s>"}, ".ab</s>"),
        ({"prompt": "aé", "completion": " b"}, ".... b</s>"),
    ]
    found = examples(folder, [record for record, _ in cases]).kept
    assert [marked(folder, x) for x in found] == [expected for _, expected in cases]
    expected = reference_tokenizer(folder).apply_chat_template(turns)["input_ids"]
    assert found[0].ids.tolist() == expected


def test_what_follows_an_end_token_is_not_learned(folder):
    save_tokenizer(folder, TEMPLATE.replace("<|end|>", "<|end|>--"))
    (example,) = examples(folder, [chat("a", "b", "c", "d")]).kept
    assert marked(folder, example) == "." * 21 + " b<|end|>" + "." * 22 + " d<|end|>"


def test_long_examples_are_cut_and_idle_ones_left_out(folder):
    records = [chat("a", "bb"), chat("a", "bbb"), chat("a" * 9, "b"), chat("a"), {"text": " "}]
    kept, cut, skipped = examples(folder, records, max_length=23)
    assert ([len(x.ids) for x in kept], cut, skipped) == ([23, 23], [2], [3, 4, 5])
    with pytest.raises(LumoraError, match="anything to learn in its first 9 tokens"):
        examples(folder, records, max_length=9)


@pytest.mark.parametrize(
    ("template", "phrase"),
    [
        ("", "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages | length }}" + TEMPLATE, "in another way"),
    ],
)
def test_a_template_that_cannot_write_a_line(folder, template, phrase):
    save_tokenizer(folder, template)
    with pytest.raises(LumoraError, match=f"line 2: .*{phrase}"):
        examples(folder, [{"text": "a"}, chat("a", "b")])
