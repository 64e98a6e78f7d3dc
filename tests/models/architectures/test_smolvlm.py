"""Images in prompts, against Transformers and its Pillow processor."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.tiny_llama import edit_json, relative_error
from support.tiny_smolvlm import picture, question, reference_answer, save_smolvlm
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from lumora import LumoraError
from lumora.models import load
from lumora.models.source import Source
from lumora.models.vision.preprocessing import ImageTiling

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def model(saved):
    return load(saved, device="reference")


def answer(model, images, count=4):
    ids = model.tokenizer.encode_chat(question(images))
    return list(model.generate(ids, images=images, max_tokens=count, ignore_eos=True))


def check(model, name, images, count=4, tolerance=1e-5):
    logits, tokens = reference_answer(name, question(images), images, count)
    ids = model.tokenizer.encode_chat(question(images))
    assert model.positions(ids, images=images) == len(logits)
    assert relative_error(model.logits(ids, images=images), logits) < tolerance
    model.reset()
    assert answer(model, images, count) == tokens


@pytest.mark.parametrize("sizes", [[], [(30, 19), (5, 50)]], ids=str)
def test_text_and_images(saved, model, sizes):
    check(model, saved, [picture(*size) for size in sizes])


@pytest.mark.slow
def test_compiled_with_a_tile_that_spans_chunks(saved):
    images = [picture(30, 30, seed) for seed in range(5)]
    check(load(saved), saved, images)


def test_an_older_processor_file_with_other_settings(tmp_path):
    colours = {"image_mean": [0.4, 0.5, 0.3], "image_std": [0.2, 0.3, 0.25], "resample": 3}
    folder = save_smolvlm(tmp_path, do_image_splitting=False, **colours)
    settings = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    edit_json(folder / "processor_config.json", image_processor=None)
    check(load(folder, device="reference"), folder, [picture(30, 19)])


@pytest.mark.parametrize("settings", [{}, {"do_resize": False}, {"size": {"longest_edge": 16}}])
def test_tiles_are_the_processors_to_the_last_bit(tmp_path, settings):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 16}}
    theirs = Idefics3ImageProcessorPil(**sizes | settings, do_rescale=False, do_normalize=False)
    theirs.save_pretrained(tmp_path)
    tiling = ImageTiling(Source(tmp_path), 16, 4)
    for size in [(1, 1), (16, 16), (64, 48), (49, 98), (33, 17), (47, 63), (15, 1), (3, 100)]:
        image = picture(*size)
        expected = np.asarray(theirs(image)["pixel_values"][0]).transpose(0, 2, 3, 1)
        np.testing.assert_array_equal(tiling.tiles(image), expected)
        assert tiling.text(image).count("<image>") == 4 * len(expected)


def test_a_sliver_that_the_processor_cannot_scale_still_gets_tiles(model):
    assert len(answer(model, [picture(3000, 1)], 1)) == 1


def test_the_prefix_cache_tells_images_apart(saved, model, monkeypatch, tmp_path):
    tiles, (encode, arguments) = [], model._vision.program()
    monkeypatch.setattr(model._vision, "program", lambda: (encode, arguments))
    monkeypatch.setattr(model._vision, "_encode", lambda x: tiles.append(x) or encode(x))
    first, second, path = picture(30, 19), picture(30, 19, seed=1), tmp_path / "same name.png"
    expected = [reference_answer(saved, question([x]), [x], 4)[1] for x in (first, second)]
    assert expected[0] != expected[1]
    for image, tokens, encoded in [
        (first, expected[0], 7),
        (second, expected[1], 7),
        (second, expected[1], 0),
    ]:
        image.save(path)
        tiles.clear()
        assert answer(model, [path]) == tokens
        assert len(tiles) == encoded
    ids = model.tokenizer.encode_chat(question([first]))
    both = [model.generate(ids, images=x, max_tokens=2, ignore_eos=True) for x in (first, second)]
    assert np.transpose([*zip(*both, strict=True)]).tolist() == [x[:2] for x in expected]


def test_quantised(saved):
    images = [picture(9, 30)]
    model = load(saved, quantize="q8", device="reference")
    logits = model.logits(model.tokenizer.encode_chat(question(images)), images=images)
    assert (
        1e-4 < relative_error(logits, reference_answer(saved, question(images), images)[0]) < 0.05
    )


def test_mistakes(saved, model, tiny, tmp_path):
    image = picture(30, 30)
    with pytest.raises(LumoraError, match="takes only text"):
        load(tiny, device="reference").generate([1], images=[image])
    with pytest.raises(LumoraError, match=r"marks 0 place.*has 1 image"):
        model.generate([1], images=[image])
    with pytest.raises(LumoraError, match=r"marks 1 place.*has 0 image"):
        model.generate([model.image_token_id])
    with pytest.raises(LumoraError, match=r"context holds 600: .*give fewer images"):
        answer(model, [image] * 12)
    with pytest.raises(LumoraError, match="adapters are not implemented for idefics3"):
        load(saved, adapter=tmp_path)
    folder = shutil.copytree(saved, tmp_path / "model")
    edit_json(folder / "processor_config.json", image_seq_len=9)
    with pytest.raises(LumoraError, match="image_seq_len is 9, but must be 4"):
        answer(load(folder, device="reference"), [image])


@pytest.mark.slow
def test_smolvlm_agrees_with_transformers():
    image = Image.new("RGB", (900, 200), "white")
    ImageDraw.Draw(image).text((40, 20), "STOP HERE", fill="red", font_size=140)
    check(load(SMOLVLM, threads=2), SMOLVLM, [image], count=12, tolerance=1e-4)
