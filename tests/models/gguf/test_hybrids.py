"""Hybrids, written with the changes that llama.cpp's converter makes, against Transformers."""

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from support.tiny_decoders import HYBRID_CONFIGS, randomised
from support.tiny_gguf import logits_of, write
from support.tiny_llama import random_ids, relative_error

import lumora as lm
from lumora import LumoraError
from lumora.models import load

IDS = random_ids(20)
KINDS = {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text", "qwen3next": "qwen3_next"}
KEYS, VALUES = 2 * 8, 6 * 16  # Of all heads.
METADATA = {
    "context_length": 64,
    "embedding_length": 32,
    "block_count": 3,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.value_length": 16,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": 4,
    "rope.dimension_sections": [1, 1, 0, 0],
    "full_attention_interval": 2,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 8,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": VALUES,
}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
EXPERTS |= {"expert_shared_feed_forward_length": 64}


def tiled(key, x):
    """Qwen3.5's value heads go from 0, 1, 2 | 3, 4, 5, by key head, to 0, 3 | 1, 4 | 2, 5."""
    heads = np.array([0, 3, 1, 4, 2, 5])
    channels = (heads[:, None] * 16 + np.arange(16)).ravel()
    match key.partition("linear_attn.")[2].removesuffix(".weight"):
        case "in_proj_qkv" | "conv1d":
            return x[np.concatenate([np.arange(2 * KEYS), 2 * KEYS + channels])]
        case "in_proj_z":
            return x[channels]
        case "in_proj_a" | "in_proj_b" | "A_log" | "dt_bias":
            return x[heads]
        case "out_proj":
            return x[:, channels]
    return x


def converted(key, x, architecture, is_fused):
    x = x if architecture == "qwen3next" else tiled(key, x)
    if key.endswith("A_log"):
        yield key, -np.exp(x)
    elif key.endswith("dt_bias"):
        yield key.replace("dt_bias", "dt_proj.bias"), x
    elif key.endswith("norm.weight") and "linear_attn" not in key:
        yield key, x + 1
    elif "in_proj_qkvz" in key and not is_fused:
        *qkv, z = (y.reshape(-1, 32) for y in np.split(x.reshape(2, -1, 32), [8, 16, 64], axis=1))
        yield key.replace("qkvz", "qkv"), np.concatenate(qkv)
        yield key.replace("qkvz", "z"), z
    elif key.endswith("gate_up_proj") and not is_fused:
        for part, half in zip(("gate", "up"), np.split(x, 2, axis=1), strict=True):
            yield key.replace("gate_up_proj", f"{part}_proj.weight"), half
    else:
        yield key + ".weight" * key.endswith("_proj"), x.squeeze()


def save(path, architecture, matrices=Type.F32, is_fused=False, metadata=(), extra=()):
    """Gives the model, with weights that the file's type holds exactly."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind := KINDS[architecture], **HYBRID_CONFIGS[kind])
    model = randomised(transformers.AutoModelForCausalLM.from_config(config)).eval()
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 3), {}
    for key, parameter in model.named_parameters():
        x = parameter.detach().numpy()
        is_matrix = x.squeeze().ndim > 1 and "conv1d" not in key and "mlp.gate." not in key
        kind = matrices if is_matrix else Type.F32
        if kind == Type.Q8_0:  # Every 16 weights have the same largest one, so any order is exact.
            x[...] = np.clip(np.round(x * 256), -127, 127) / 256
            x[..., ::16] = np.copysign(127 / 256, x[..., ::16])
        for each, y in converted(key, x, architecture, is_fused):
            name = names.get_name(each, try_suffixes=(".weight", ".bias"))
            tensors[name] = gguf.quants.quantize(np.ascontiguousarray(y), kind), kind
    own = METADATA | (EXPERTS if architecture != "qwen35" else {}) | dict(metadata)
    own |= {"feed_forward_length": 64} if architecture != "qwen35moe" else {}
    stated = {f"{architecture}.{key}": x for key, x in own.items()}
    tensors |= {name: (x, Type.F32) for name, x in dict(extra).items()}
    listed = [(name, *x) for name, x in tensors.items()]
    write(path, architecture, stated | {"tokenizer.ggml.model": "none"}, listed)
    return model


@pytest.mark.parametrize(
    ("architecture", "is_fused"), [*((x, False) for x in KINDS), ("qwen3next", True)]
)
def test_in_floats(tmp_path, architecture, is_fused):
    expected = logits_of(save(path := tmp_path / "a.gguf", architecture, is_fused=is_fused), IDS)
    logits = load(path, device="reference").logits(IDS)
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)


def test_quantised_and_exported(tmp_path, fine_rounding):
    theirs = save(path := tmp_path / "a.gguf", "qwen35moe", Type.Q8_0, is_fused=True)
    model = load(path, device="reference", kv_cache="float32")
    logits = model.logits(IDS)
    assert relative_error(logits, logits_of(theirs, IDS)) < 1e-3
    lm.export(model, exported := tmp_path / "a.lumora")
    np.testing.assert_array_equal(load(exported, device="reference").logits(IDS), logits)


def test_listed_layers_and_a_block_that_only_guesses_further_tokens(tmp_path):
    metadata = {"block_count": 4, "nextn_predict_layers": 1, "full_attention_interval": 4}
    metadata |= {"attention.recurrent_layers": [True, False, True, False]}
    extra = {"blk.3.nextn.enorm.weight": np.ones(32, np.float32)}
    theirs = save(path := tmp_path / "a.gguf", "qwen35", metadata=metadata, extra=extra)
    logits = load(path, device="reference").logits(IDS)
    np.testing.assert_allclose(logits, logits_of(theirs, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": {"blk.0.ssm_a": np.ones(6, np.float32)}}, "blk.0.ssm_a is not negative"),
        ({"extra": {"blk.3.attn_norm.weight": np.ones(32, np.float32)}}, "blk.3.attn_norm.weight"),
        ({"metadata": {"ssm.dt_b_c_rms": True}}, "dt_b_c_rms is not implemented"),
    ],
)
def test_what_is_wrong_is_refused_by_name(tmp_path, changes, message):
    save(path := tmp_path / "a.gguf", "qwen35", **changes)
    with pytest.raises(LumoraError, match=message):
        load(path, device="reference")
