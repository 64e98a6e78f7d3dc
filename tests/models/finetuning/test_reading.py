"""The files and the forms of record in which people keep fine-tuning data."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from support.adapters import chat, write_lines
from support.tiny_llama import BOS, EOS, TEMPLATE, VOCABULARY, reference_tokenizer, save_tokenizer

from lumora import LumoraError
from lumora.models import finetune
from lumora.models.finetuning.dataset import MAX_RECORD_CHARACTERS, ChatExample, ChatTurn, Text
from lumora.models.finetuning.examples import ExampleEncoder
from lumora.models.finetuning.reading import read_dataset
from lumora.models.finetuning.record_formats import parse_record

SYSTEM = ChatTurn("system", "s", False)
Q, A = ChatTurn("user", "q", False), ChatTurn("assistant", "a", True)
QA = chat("q", "a")
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
ALPACA = {"instruction": "q", "input": "", "output": "a"}
PAIRS = [('Say "é", twice;\tthen\n\nstop', " é é"), ("007", "NA")]
OBJECTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def read(folder, name, content, encoding="utf-8"):
    (folder / name).write_bytes(content.encode(encoding) if isinstance(content, str) else content)
    return read_dataset(folder / name)


def table(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (QA | {"system": "s"}, [SYSTEM, Q, A]),
        (QA | {"system": [{"type": "text", "text": "s"}]}, [SYSTEM, Q, A]),
        (QA | {"system": ""}, [Q, A]),
        ({"system": "s", "prompt": "q", "completion": "a"}, [SYSTEM, Q, A]),
        ({"system_prompt": "s", "conversations": SHAREGPT, "tools": "[]"}, [SYSTEM, Q, A]),
        (
            {"system": "s", "conversations": [{"from": "system", "value": "s"}, *SHAREGPT]},
            [SYSTEM, Q, A],
        ),
        ({"conversations": QA["messages"]}, [Q, A]),
        (
            {"conversations": [SHAREGPT[0], SHAREGPT[1] | {"weight": 0}, *SHAREGPT]},
            [Q, A._replace(is_learned=False), Q, A],
        ),
        (ALPACA | {"text": "", "messages": None}, [Q, A]),
        ({"input": "q", "output": "a"}, [Q, A]),
        ({"instruction": "q", "context": "c", "response": "a"}, [Q._replace(content="q\nc"), A]),
        (
            ALPACA | {"input": "i", "system": "s", "history": [["q", "a"]]},
            [SYSTEM, Q, A, Q._replace(content="q\ni"), A],
        ),
        (QA | {"conversations": SHAREGPT, "text": "user: q, assistant: a"}, [Q, A]),
        (QA | {"chosen": QA["messages"], "rejected": chat("q", "b")["messages"]}, [Q, A]),
    ],
)
def test_forms_of_conversation(record, messages):
    assert parse_record(record).record == ChatExample(messages)


def test_a_text_that_holds_the_other_keys_is_read_as_it_stands():
    record = ALPACA | {"system": "s", "text": "s ### q ### a"}
    assert parse_record(record).record == Text("", "s ### q ### a")


@pytest.mark.parametrize(
    ("record", "phrase"),
    [
        (QA | {"text": "other"}, 'different examples in "messages" and "text"'),
        (ALPACA | {"text": "q"}, 'different examples in "text" and "output"'),
        (chat("q", "b") | {"conversations": SHAREGPT}, "different examples"),
        ({"system": "s", "text": "a"}, '"system" needs a conversation'),
        ({"system": "s", "messages": [{"role": "system", "content": "t"}]}, "another system"),
        (QA | {"system": 1}, '"system" is 1'),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preference pair"),
        ({"prompt": "q", "completion": "a", "label": False}, "an answer to avoid"),
        (QA | {"weight": 0}, "for a whole record"),
        (QA | {"images": ["a.png"]}, '"images"'),
        ({"conversations": SHAREGPT, "tools": '[{"name": "f"}]'}, '"tools" is not implemented'),
        ({"conversations": [{"from": "function_call", "value": "f"}]}, "is not implemented"),
        ({"conversations": [SHAREGPT[1] | {"train": False}]}, 'use "weight": 0'),
        ({"messages": [{"role": "assistant", "reasoning_content": "r"}]}, '"reasoning_content"'),
        (ALPACA | {"history": ["q", "a"]}, "pairs"),
        ({"data": [QA]}, 'the list under "data"'),
        (SHAREGPT[0], 'under "messages"'),
    ],
)
def test_what_would_be_lost_is_refused(record, phrase):
    with pytest.raises(LumoraError, match=phrase):
        parse_record(record)


ROWS = [("Prompt", "completion"), *PAIRS]


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.json", json.dumps(OBJECTS), "utf-8"),
        ("a.jsonl", json.dumps(OBJECTS, indent=2), "utf-16"),
        ("a.json", "\n".join(json.dumps(x, indent=2) for x in OBJECTS), "utf-8"),
        ("a.txt", "\n".join(map(json.dumps, OBJECTS)), "utf-8"),
        ("a.csv", "\n".join(map(json.dumps, OBJECTS)), "utf-8"),
        ("a.CSV", table(ROWS), "utf-8-sig"),
        ("a.csv", "sep=;\n" + table(ROWS, ";") + ";\r\n", "utf-8"),
        ("a.csv", table(ROWS[:2]) + "\ufeff" + table(ROWS[::2]), "utf-8"),
        ("a.tsv", table(ROWS, "\t"), "utf-8"),
        ("a.txt", table(ROWS, "\t"), "utf-16"),
        ("a", table([(*row, "") for row in ROWS]), "utf-8"),
    ],
    ids=range(11),
)
def test_formats_of_file(tmp_path, name, content, encoding):
    dataset = read(tmp_path, name, content, encoding)
    assert list(dataset.records.values()) == [Text(*pair) for pair in PAIRS]
    assert not dataset.warnings


def test_cells_may_hold_json_and_long_texts(tmp_path):
    long, limit = "a" * 200_000, csv.field_size_limit()
    rows = [("messages", "text", "system"), (json.dumps(QA["messages"]), "", "s"), ("", long, "")]
    assert read(tmp_path, "a.csv", table(rows)).records == {
        2: ChatExample([SYSTEM, Q, A]),
        3: Text("", long),
    }
    assert csv.field_size_limit() == limit


def test_what_is_not_used_is_named(tmp_path):
    content = "My data,,,\n\nid,system,prompt,completion\n1,s,q,a\n2,,q,a\n"
    title, keys, mixed = read(tmp_path, "a.csv", content).warnings
    assert "1 line above the header left out (line 1)" in title
    assert keys.endswith('not trained on: "id"') and "chat template" in mixed and "line 4" in mixed
    named = json.dumps({"conversations": [SHAREGPT[0] | {"name": "Ann"}]})
    assert read(tmp_path, "a", named).warnings[0].endswith('not trained on: "name"')


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.parquet", b"PAR1\x15\x04", "a Parquet file: convert"),
        ("a.xlsx", b"PK\x03\x04\x14", "an Excel workbook: save"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an Excel workbook"),
        ("a.jsonl", gzip.compress(b"{}"), "gunzip"),
        ("a.bz2", bz2.compress(b"{}"), "bunzip2"),
        ("a.xz", lzma.compress(b"{}"), "unxz"),
        ("a.csv", "text\r\ncafé".encode("cp1252"), 'csv, line 2: .*UTF-8.*"CSV UTF-8"'),
        ("a.csv", "question,answer,kind\nq,a,text\nq,a,text", 'starts with "question,answer'),
        ("a.csv", "prompt,chosen,rejected\nq,a,b", "line 2: it is a preference pair"),
        ("a.csv", "prompt,completion,label\nq,a,FALSE", "line 2: .*to avoid"),
        ("a.csv", 'prompt,completion\n"q\nq",a\nq,a,b', "line 4: .*2 cells, and this row 3"),
        ("a.csv", "prompt,completion\nq,a\nmore of a", "line 3: .*this row 1"),
        ("a.csv", 'text\n"open\nnext', "line 2: its quotes do not pair up"),
        ("a.csv", "text,Text\na,b", 'two columns named "text"'),
        ("a.csv", "messages\n[{'role': 'user'}]", "line 2: .*json.dumps"),
        ("a.csv", "text\n" + "a" * (MAX_RECORD_CHARACTERS + 1), "line 2: it is longer"),
        ("a.csv", "text\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.json", '[{"text": "a"}, {"txt": "a"}]', "item 2: the keys"),
        ("a.json", '[{"text": "a"},\n{"text": "a"}', "item 3: .*at line 2, column 14"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "follows the array's end"),
        ("a.json", "[" * 200_000, "32 deep"),
        ("a.txt", '{"text": "a"\n', "line 1: it is not valid JSON"),
        ("a", "Once upon a time", r"end its name in \.txt"),
    ],
    ids=range(24),
)
def test_a_file_that_is_not_read_is_named_with_a_remedy(tmp_path, name, content, phrase):
    with pytest.raises(LumoraError, match=phrase):
        read(tmp_path, name, content)


def encoded(folder, dataset, max_length=99):
    return ExampleEncoder(folder, VOCABULARY, max_length).encode_dataset(dataset, print).kept


def test_each_token_of_a_text_file_is_learned_once(folder):
    text = "[1] Sound, text, and more.\n\ntext\nA second paragraph, naïve."
    examples = encoded(folder, read(folder, "a.txt", text.replace("\n", "\r\n")), max_length=16)
    assert all(x.ids[0] == BOS and len(x.ids) <= 16 for x in examples)
    learned = [token for x in examples for token in x.ids[x.is_learned].tolist()]
    assert [BOS, *learned] == [*reference_tokenizer(folder).encode(text), EOS]


def test_a_system_key_reaches_the_template_or_is_refused(folder):
    dataset = read_dataset(write_lines(folder / "data", [QA, QA | {"system": "s"}]))
    messages = [{"role": "system", "content": "s"}, *QA["messages"]]
    expected = reference_tokenizer(folder).apply_chat_template(messages)["input_ids"]
    assert encoded(folder, dataset)[1].ids.tolist() == expected
    skipping = TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    with pytest.raises(LumoraError, match=r"line 2: .*leaves out this system message"):
        encoded(save_tokenizer(folder, skipping), dataset)


def test_cut_examples_are_reported(folder):
    records = [{"text": "a" * 510}, {"text": "a" * 511}, chat("q" * 600, "a"), chat("q" * 600)]
    (folder / "a.json").write_text(json.dumps(records))
    settings = {"steps": 1, "held_out": 0, "max_length": 8, "device": "reference"}
    with pytest.warns(UserWarning, match="2 items (cut|left out)") as warnings:
        result = finetune(folder, folder / "a.json", folder / "out", **settings)
    assert (result.cut, result.skipped, len(warnings)) == (2, 2, 2)


def test_text_that_a_template_has_already_written_is_reported(folder):
    tokenizer = reference_tokenizer(folder)
    eos, notes = tokenizer.eos_token, []
    records = [{"text": f"a{eos}"}, {"text": f"a{eos}b"}]
    dataset = read(folder, "a.json", json.dumps(records))
    ExampleEncoder(folder, VOCABULARY, 99).encode_dataset(dataset, notes.append)
    (note,) = notes
    assert "control tokens" in note and "(item 2)" in note
