"""Encoders and classifiers that the library lacks."""

import numpy as np
import pytest
import torch
import transformers
from support import tiny_families
from support.tiny_architectures import VOCABULARY, save_random, tiny_config
from support.tiny_llama import save_tokenizer

import lumora as lm
from lumora import models

LENGTHS = np.array([19, 4, 11])
IDS = np.random.default_rng(0).integers(3, VOCABULARY, (3, 19))
MASK = np.arange(19) < LENGTHS[:, None]
slow = pytest.mark.slow


def outputs(reference, **inputs):
    with torch.no_grad():
        ids = torch.tensor(np.where(MASK, IDS, reference.config.pad_token_id or 0))
        return reference(input_ids=ids, attention_mask=torch.tensor(MASK).long(), **inputs)


@pytest.mark.parametrize(
    "name",
    ["modernbert", *(pytest.param(x, marks=slow) for x in ("albert", "olmo2", "data2vec-text"))],
)
def test_an_encoder_pools_the_states_of_transformers(tmp_path, name):
    settings = {"local_attention": 8} if name == "modernbert" else {}
    reference = save_random(
        transformers.AutoModel, tiny_config(name, is_decoder=False, **settings), tmp_path / "m"
    )
    save_tokenizer(tmp_path / "m")
    states = outputs(reference).last_hidden_state.numpy()
    expected = (states * MASK[..., None]).sum(1) / LENGTHS[:, None]
    lm.export(models.load(tmp_path / "m", device="reference"), tmp_path / "m.lumora")
    found = models.load(tmp_path / "m.lumora", device="reference").embed_ids(IDS, LENGTHS)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["electra", *(pytest.param(x, marks=slow) for x in ("deberta-v2", "qwen3"))]
)
def test_a_text_classifier_gives_the_logits_of_transformers(tmp_path, name):
    config = tiny_config(name, is_decoder=False, num_labels=3)
    config.pad_token_id = 2  # A decoder finds its last token by this.
    reference = save_random(transformers.AutoModelForSequenceClassification, config, tmp_path)
    save_tokenizer(tmp_path)
    types = np.arange(19) > 2 + 0 * IDS
    given = {"token_type_ids": torch.tensor(types).long()} if name == "electra" else {}
    found = models.load(tmp_path, device="reference").score_ids(IDS, LENGTHS, types.astype(int))
    np.testing.assert_allclose(found.logits, outputs(reference, **given).logits, atol=1e-4)


def test_an_image_classifier_gives_the_logits_of_transformers(tmp_path):
    config = tiny_config("vit", num_hidden_layers=1, image_size=24, patch_size=8, num_labels=5)
    reference = save_random(transformers.AutoModelForImageClassification, config, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 24}'
    )
    model = models.load(tmp_path, device="reference")
    pixels = model.pixels(tiny_families.picture())
    with torch.no_grad():
        np.testing.assert_allclose(
            model.logits(pixels), reference(torch.tensor(pixels)).logits, atol=1e-4
        )
