import json

import numpy as np
import pytest
from PIL import Image
from support.tiny_families import edit, picture, save_bert, save_relative, save_resnet

from lumora import models

QUICK = ("--device", "reference")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_bert(tmp_path_factory.mktemp("tiny bert"))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return save_resnet(tmp_path_factory.mktemp("tiny resnet"))


def test_embed_takes_arguments_files_and_standard_input(lumora, bert, tmp_path):
    texts = ["a cat", "", "the dog " * 9]
    expected = models.load(bert, device="reference").embed(texts, truncate=True)
    result = lumora("embed", bert, *texts, "--truncate", *QUICK)
    np.testing.assert_array_equal(json.loads(result.out), expected)
    assert "cut 1 of 3 texts to 12 tokens" in result.err
    piped = lumora("embed", bert, "--max-length", 12, *QUICK, stdin="\n".join(texts).encode())
    assert piped == result
    assert not lumora("embed", bert, texts[2], "--max-length", 20, *QUICK).err
    lines, output = tmp_path / "my lines.txt", tmp_path / "vectors.npy"
    for encoding, newline in [("utf-8-sig", "\r\n"), ("utf-8", "\r")]:
        lines.write_text("\n".join(texts) + "\n", encoding, newline=newline)
        arguments = "--file", lines, "-o", output, "--truncate"
        assert lumora("embed", bert, *arguments, *QUICK)[:2] == (0, "")
        np.testing.assert_array_equal(np.load(output), expected)


def test_embed_refuses_a_long_text_and_writes_nothing(lumora, bert, tmp_path):
    texts, output = ["a cat", "the dog " * 9, "a " * 30], tmp_path / "vectors.npy"
    status, _, err = lumora("embed", bert, "-o", output, *QUICK, stdin="\n".join(texts).encode())
    assert status and not output.exists()
    assert "line 2 ('the dog the" in err and "--truncate" in err
    assert "has 20 tokens, but the limit is 12 (2 texts are over it)" in err
    status, out, err = lumora("embed", bert, *texts, "--max-length", 20, "--no-truncate", *QUICK)
    assert status and not out and "text 3" in err and "has 32 tokens, but the limit is 20" in err


def test_embed_takes_a_prompt_and_dimensions(lumora, tmp_path):
    edit(save_bert(tmp_path) / "config_sentence_transformers.json", prompts={"q": "query : "})
    expected = models.load(tmp_path, device="reference").embed(["query : a cat"], dimensions=4)
    for prompt in (["--prompt-name", "q"], ["--prompt", "query : "]):
        result = lumora("embed", tmp_path, "a cat", *prompt, "--dimensions", 4, *QUICK)
        np.testing.assert_array_equal(json.loads(result.out), expected)
    assert "has 13 tokens" in lumora("embed", tmp_path, "a " * 9, "--prompt-name", "q", *QUICK).err


def test_classify_takes_texts(lumora, tmp_path):
    model = models.load(save_relative(tmp_path, "distilbert", ["no", "yes"]), device="reference")
    shown = lumora("classify", tmp_path, "a cat", *QUICK).out.splitlines()
    assert [x.split() for x in shown] == [[f"{p:.1%}", x] for x, p, _ in model.classify("a cat")]
    texts = ["a cat", "the dog " * 20]
    lines = "\n".join(texts).encode()
    status, out, err = lumora("classify", tmp_path, *QUICK, stdin=lines)
    assert status and not out and "line 2" in err and "has 42 tokens" in err
    records = lumora("classify", tmp_path, "--truncate", "--json", *QUICK, stdin=lines).out
    assert list(map(json.loads, records.splitlines())) == [
        {"text": text, "predictions": [x._asdict() for x in best]}
        for text, best in zip(texts, model.classify(texts, truncate=True), strict=True)
    ]


def test_rerank(lumora, tmp_path):
    model = models.load(save_relative(tmp_path, "bert", "a"), device="reference")
    documents = ["the dogs ran", "a cat\nsat", "a " * 30]
    best = model.rerank("a cat", documents, truncate=True)
    status, out, err = lumora("rerank", tmp_path, "a cat", *documents, *QUICK)
    assert status and not out and "the query with text 3" in err and "has 35 tokens" in err
    arguments = "rerank", tmp_path, "a cat", *documents, "--truncate", *QUICK
    assert [x.split() for x in lumora(*arguments).out.splitlines()] == [
        [f"{x.score:.4f}", str(x.index), *x.document.split()] for x in best
    ]
    found = json.loads(lumora(*arguments, "--top", 2, "--json").out)
    assert found == {"results": [x._asdict() for x in best[:2]]}


def test_classify_sees_a_photo_upright(lumora, resnet, tmp_path):
    upright, turned, exif = tmp_path / "upright.png", tmp_path / "turned.png", Image.Exif()
    exif[0x0112] = 6
    picture().save(upright)
    picture().rotate(90, expand=True).save(turned, exif=exif)
    best = models.load(resnet, device="reference").classify(picture(), top=2)
    shown = lumora("classify", resnet, turned, "--top", 2, *QUICK).out.splitlines()
    assert [line.split(None, 1) for line in shown] == [[f"{p:.1%}", label] for label, p, _ in best]
    records = lumora("classify", resnet, upright, turned, "--top", 2, "--json", *QUICK).out
    assert list(map(json.loads, records.splitlines())) == [
        {"image": str(path), "predictions": [x._asdict() for x in best]}
        for path in (upright, turned)
    ]


def test_mistakes_end_in_one_line(lumora, bert, resnet, tiny, tmp_path):
    picture().save(photo := tmp_path / "photo.jpg")
    for arguments, message in [
        (["generate", bert, "Hello"], "is a text encoder, which cannot generate text"),
        (["chat", resnet], "use `lumora classify"),
        (["embed", tiny, "Hello"], "use `lumora generate"),
        (["classify", bert, photo], "use `lumora embed"),
        (["classify", resnet, bert / "config.json"], "is not an image"),
        (["classify", resnet, photo, "--truncate"], "is not a text classifier"),
        (["rerank", bert, "a", "b"], "use `lumora embed"),
        (["embed", bert], "standard input is empty"),
        (["embed", bert, "--file", photo], "not valid UTF-8"),
        (["embed", bert, "--file", tmp_path / "absent"], "cannot read"),
        (["embed", bert, "Hello", "--file", photo], "only one way"),
        (["embed", bert, "Hello", "-o", "out.csv"], "ends in .npy"),
    ]:
        status, out, err = lumora(*arguments)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert message in err
