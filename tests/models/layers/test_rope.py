"""YaRN, and far positions, against Transformers."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.tiny_decoders import save_family
from support.tiny_llama import edit_json, random_ids, reference_logits
from transformers.models.qwen3_next import modeling_qwen3_next as theirs

import lumora as lm
from lumora.models import load
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.kv_cache import Uncached
from lumora.models.layers.rope import Rope, read_rope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def rotations(settings, end, context, device="reference"):
    """Ours and Transformers', of some heads at the three positions before `end`."""
    settings = {"head_dim": 64, "max_position_embeddings": 16384, "rope_parameters": settings}
    x = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)
    rope = Rope(read_rope(Settings(Path(), settings), 64, partial=0.25), context)
    ours = lm.compile(lambda x: rope(x, Uncached(end)), device=device)(x)
    rotary = theirs.Qwen3NextRotaryEmbedding(
        transformers.Qwen3NextConfig(**copy.deepcopy(settings))
    )
    heads = torch.tensor(x[None])
    cos, sin = rotary(heads, torch.arange(end - 3, end)[None])
    return np.asarray(ours), theirs.apply_rotary_pos_emb(heads, heads, cos, sin)[0][0].numpy()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"partial_rotary_factor": 0.5},
        {"attention_factor": 0.8},
        {"mscale": 1.5, "mscale_all_dim": 0.5},
        {"mscale": 1.5},
        {"beta_fast": 8, "beta_slow": 2},
        {"truncate": False},
        {"truncate": False, "beta_fast": 4, "beta_slow": 4},
        {"factor": None},
        {"original_max_position_embeddings": 4},
        {"rope_theta": 3.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("context", [128, 16384])
def test_yarn(changes, context):
    settings = YARN | {"partial_rotary_factor": 1.0} | changes
    np.testing.assert_allclose(*rotations(settings, 100, context), atol=5e-5, rtol=0)


def test_a_far_position_keeps_its_phase():
    # These frequencies are powers of two, so that both sides have exactly the same angles.
    settings = {"rope_type": "default", "rope_theta": 256.0}
    np.testing.assert_allclose(*rotations(settings, 10**6, 2**20, "cpu"), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "key"), [("qwen2", "type"), ("gemma3_text", "rope_type")])
def test_yarn_added_to_a_config_extends_its_context(tmp_path, kind, key):
    folder, ids = save_family(tmp_path, kind), random_ids(20)
    scaling = {key: "yarn", "factor": 4.0, "original_max_position_embeddings": 600}
    edit_json(folder / "config.json", rope_scaling=scaling | {"truncate": False})
    model = load(folder, device="reference")
    assert model.context == 2400
    np.testing.assert_allclose(model.logits(ids), reference_logits(folder, ids), atol=2e-5, rtol=0)
