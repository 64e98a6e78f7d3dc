import numpy as np
import pytest
import torch
import transformers
from support.tiny_families import assert_agrees, edit, picture, save_resnet

from lumora import LumoraError, models


def check(name, image, device, squash=lambda x: x.softmax(-1)):
    model = models.load(name, device=device)
    peer = transformers.ResNetForImageClassification.from_pretrained(name)
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(name)
    pixels = processor(image, return_tensors="pt").pixel_values
    with torch.no_grad():
        logits = peer(pixels).logits
    assert_agrees(model.pixels(image), pixels, 1e-6)
    assert_agrees(model.logits(pixels), logits)
    found, best = model.classify(image, top=3), squash(logits[0]).topk(3)
    assert [x.label for x in found] == [peer.config.id2label[i] for i in best.indices.tolist()]
    assert_agrees(np.array([x.probability for x in found]), best.values)
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layer_type": "basic"},
        {"downsample_in_bottleneck": True, "downsample_in_first_stage": True},
    ],
)
def test_a_resnet_matches_transformers(tmp_path, settings):
    check(save_resnet(tmp_path, **settings), picture(), "reference")


def test_a_compiled_resnet_with_labels_that_are_not_rivals(tmp_path):
    save_resnet(tmp_path, hidden_sizes=[16], depths=[1], problem_type="multi_label_classification")
    check(tmp_path, picture(), "cpu", torch.sigmoid)


@pytest.mark.parametrize(
    "changes",
    [
        {"size": 21, "crop_pct": 0.7, "resample": 2},
        {"size": {"shortest_edge": 384}},
        {"do_normalize": False, "rescale_factor": 0.5},
        {"do_rescale": False, "image_mean": 100, "image_std": 50},
    ],
)
def test_preprocessing_matches_transformers(tmp_path, changes):
    edit(save_resnet(tmp_path) / "preprocessor_config.json", **changes)
    model = models.load(tmp_path, device="reference")
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(tmp_path)
    for image in (picture(33, 100), picture(7, 5)):
        assert_agrees(model.pixels(image), processor(image).pixel_values, 1e-6)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": 20}),
        ("ViT", {"size": {"height": 16, "width": 24}, "image_mean": [0.1, 0.2, 0.3]}),
        ("DeiT", {"size": 24, "crop_size": {"height": 17, "width": 20}}),
        ("Beit", {"size": [12, 15], "do_center_crop": True, "crop_size": 18}),
        ("Bit", {"size": 21, "crop_size": 16}),
        ("CLIP", {"do_resize": False, "crop_size": 16}),
        ("MobileNetV1", {"crop_size": 16}),
        ("MobileNetV2", {"size": {"shortest_edge": 19}, "crop_size": 16}),
        ("Siglip", {"size": {"height": 16, "width": 16}}),
    ],
)
def test_other_image_processors_match_transformers(tmp_path, name, settings):
    (path := save_resnet(tmp_path) / "preprocessor_config.json").unlink()
    edit(path, feature_extractor_type=f"{name}FeatureExtractor", **settings)
    model = models.load(tmp_path, device="reference")
    processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(tmp_path)
    for image in (picture(33, 100), picture(7, 5)):
        assert_agrees(model.pixels(image), processor(image).pixel_values, 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"do_center_crop": False}, "varying sizes"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "size is .*longest_edge"),
        ({"do_pad": True}, "do_pad"),
    ],
)
def test_preprocessing_that_is_not_implemented_is_refused(tmp_path, changes, message):
    path = save_resnet(tmp_path) / "preprocessor_config.json"
    edit(path, image_processor_type="BitImageProcessor", **changes)
    with pytest.raises(LumoraError, match=message):
        models.load(tmp_path)


def test_mistakes_are_refused(tmp_path):
    model = models.load(save_resnet(tmp_path), device="reference")
    for call, message in [
        (lambda: model.classify(picture(), top=0), "top must be"),
        (lambda: model.classify(picture(500_000, 1)), "too long and thin"),
        (lambda: model.logits(np.zeros((1, 18, 18, 3))), r"\[batch, 3, 18, 18\]"),
        (lambda: model.tune(-1), "seconds must be"),
        (lambda: model.embed("a cat"), "use `lumora classify"),
    ]:
        with pytest.raises(LumoraError, match=message):
            call()
    edit(tmp_path / "preprocessor_config.json", image_processor_type="LevitImageProcessor")
    with pytest.raises(LumoraError, match="LevitImageProcessor"):
        models.load(tmp_path)
    edit(tmp_path / "config.json", hidden_act="silu")
    with pytest.raises(LumoraError, match="hidden_act"):
        models.load(tmp_path)


@pytest.mark.slow
def test_resnet_50_matches_transformers():
    check("microsoft/resnet-50", picture(12, 9).resize((640, 427)), "cpu")
