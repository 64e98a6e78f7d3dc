"""Translates a GGUF file's settings and tensor names to those of Transformers."""

import re
from typing import Any

import numpy as np

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings, damaged
from lumora.models.gguf.header import EMBEDDING, GgufHeader
from lumora.models.layers.config import FULL, LINEAR, SLIDING

_LM_HEAD, ROPE_DIVISORS = "output.weight", "rope_freqs.weight"
_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_MODEL_TYPES = {x: x for x in ("llama", "qwen2", "qwen3", "gpt2")}
_MODEL_TYPES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
HYBRIDS = {"qwen3next": "qwen3_next", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
_MODEL_TYPES |= HYBRIDS
_ORIGINAL_CONTEXT = "rope.scaling.original_context_length"  # Only YaRN reads it.
# These describe the tensors or the training, and change no result.
_DESCRIPTIVE = {"vocab_size", "pooling_type", "rope.scaling.finetuned", _ORIGINAL_CONTEXT}

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.*.{x}_proj" for x in ("gate", "up", "down")},
}
_HYBRID = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_up_exps": "mlp.experts.*.gate_up_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
}
_GEMMA = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT2 = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
    "blk": "h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


def architecture(header: GgufHeader) -> str:
    name = header.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in _MODEL_TYPES:
        raise LumoraError(
            f"{header.paths[0]}: the architecture {name} is not implemented for GGUF files: choose "
            f"one of {', '.join(_MODEL_TYPES)}, or load the original model in PyTorch and use "
            'torch.compile(model, backend="lumora")'
        )
    header.metadata.only("general.type", "model")
    return name


def tensor_name(kind: str, name: str) -> str:
    """Transformers' name for a tensor. A star in it stands for an expert's number."""
    table = _HYBRID if kind in HYBRIDS else {"gpt2": _GPT2, "gemma3": _GEMMA}.get(kind, _LLAMA)
    return ".".join(table.get(x, x) for x in name.split(".")).replace(".dt.bias", ".dt_bias")


def draft_tensors(header: GgufHeader) -> set[str]:
    """The tensors of a hybrid's multi-token prediction blocks, which decoding does not use."""
    if (kind := architecture(header)) not in HYBRIDS:
        return set()
    keys = _ArchitectureKeys(header.metadata, kind)
    blocks = range(_layers(keys), keys.size("block_count"))
    return {x for x in header.tensors if (m := _BLOCK.match(x)) and int(m[1]) in blocks}


class _ArchitectureKeys:
    """The architecture's settings. It tracks which were read, so none is silently ignored."""

    def __init__(self, metadata: Settings, kind: str) -> None:
        self._metadata, self._prefix, self._read = metadata, f"{kind}.", set(_DESCRIPTIVE)

    def get(self, name: str) -> Any:
        return self._metadata.get(self._key(name))

    def size(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        return self._metadata.size(self._key(name), default, minimum)

    def number(self, name: str, default: float | None = None) -> float:
        return self._metadata.number(self._key(name), default)

    def only(self, name: str, *implemented: Any) -> Any:
        return self._metadata.only(self._key(name), *implemented)

    def expect(self, is_valid: bool, name: str, expected: str) -> None:
        self._metadata.expect(is_valid, self._key(name), expected)

    def refuse_others(self) -> None:
        for key, value in self._metadata.values.items():
            is_own = key.startswith(self._prefix)
            if is_own and value and key.removeprefix(self._prefix) not in self._read:
                raise LumoraError(
                    f"{self._metadata.path}: the setting {key} is not implemented: "
                    "choose a file without it"
                )

    def _key(self, name: str) -> str:
        self._read.add(name)
        return self._prefix + name


def translate(header: GgufHeader) -> Settings:
    """What the model's config.json would say."""
    kind = architecture(header)
    keys = _ArchitectureKeys(header.metadata, kind)
    if EMBEDDING not in header.tensors or len(header.tensors[EMBEDDING].shape) != 2:
        raise damaged(header.paths[0], f"it lacks the matrix {EMBEDDING}")
    config: dict[str, Any] = {
        "model_type": _MODEL_TYPES[kind],
        "vocab_size": header.tensors[EMBEDDING].shape[0],
        "tie_word_embeddings": _LM_HEAD not in header.tensors,
    }
    keys.only("attention.causal", True)
    config |= _gpt2(keys) if kind == "gpt2" else _llama(keys, header, kind)
    if kind in HYBRIDS:
        config |= _hybrid(keys, header, kind, config["head_dim"])
    elif kind == "gemma3":
        config |= _gemma3(keys, config)
    elif kind == "llama" and keys.get("attention.sliding_window"):
        config |= {"model_type": "mistral", "sliding_window": keys.size("attention.sliding_window")}
    if kind == "qwen3moe" or (kind == "llama" and keys.get("expert_count")):
        config |= _experts(keys, config)
    keys.refuse_others()
    return Settings(header.paths[0], config)


def _gpt2(keys: _ArchitectureKeys) -> dict[str, Any]:
    keys.only("attention.head_count_kv", keys.size("attention.head_count"))
    return {
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": keys.size("block_count"),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.size("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


def _llama(keys: _ArchitectureKeys, header: GgufHeader, kind: str) -> dict[str, Any]:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    keys.only("attention.value_length", head_dim)
    if kind not in HYBRIDS:
        keys.only("rope.dimension_count", head_dim)
    # Qwen3.5's mixtures of experts have no dense MLP, and state no size for one.
    intermediate = keys.size("feed_forward_length", hidden if kind == "qwen35moe" else None)
    config: dict[str, Any] = {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.number("rope.freq_base", 10000),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "sliding_window": None,
    }
    factors = [x for x in ("rope.scaling.factor", "rope.scale_linear") if keys.get(x)]
    scaling = keys.only("rope.scaling.type", "linear", "none", "yarn")
    keys.only("rope.scaling.attn_factor", 1)
    if scaling == "linear" and factors:
        config["rope_scaling"] = {"rope_type": "linear", "factor": keys.number(factors[0])}
    elif scaling == "yarn":
        config["rope_scaling"] = _yarn(keys, config["max_position_embeddings"])
    if ROPE_DIVISORS in header.tensors:
        if header.tensors[ROPE_DIVISORS].kind != "F32":
            raise damaged(header.paths[0], f"{ROPE_DIVISORS} is not F32")
        config["rope_frequency_divisors"] = header.raw(ROPE_DIVISORS).view(np.float32).tolist()
    return config


def _yarn(keys: _ArchitectureKeys, context: int) -> dict[str, Any]:
    keys.only("rope.scaling.yarn_ext_factor", 1)
    names = {"attn_factor": "attention_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
    optional = {f"rope.scaling.yarn_{key}": name for key, name in names.items()}
    return {
        "rope_type": "yarn",
        "factor": keys.number("rope.scaling.factor"),
        "original_max_position_embeddings": keys.size(_ORIGINAL_CONTEXT, context),
        **{name: keys.number(key) for key, name in optional.items() if keys.get(key)},
    }


def _layers(keys: _ArchitectureKeys) -> int:
    return keys.size("block_count") - keys.size("nextn_predict_layers", 0, minimum=0)


def _hybrid(
    keys: _ArchitectureKeys, header: GgufHeader, kind: str, head_dim: int
) -> dict[str, Any]:
    layers, value_heads = _layers(keys), keys.size("ssm.time_step_rank")
    keys.get("rope.dimension_sections")  # For text, all sections are at the same position.
    is_fused = any(".ssm_in." in name for name in header.tensors)  # As in Qwen3-Next's first files.
    config: dict[str, Any] = {
        "num_hidden_layers": layers,
        "full_attention_interval": keys.size("full_attention_interval", 4),
        # The 0.5 ensures that int(factor * head_dim) gives the count back, despite rounding.
        "partial_rotary_factor": (keys.size("rope.dimension_count") + 0.5) / head_dim,
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "gguf_layout": "tiled" if kind != "qwen3next" else "fused" if is_fused else "split",
    }
    if (flags := keys.get("attention.recurrent_layers")) is not None:
        keys.expect(isinstance(flags, list), "attention.recurrent_layers", "a flag for each layer")
        config["layer_types"] = [LINEAR if x else FULL for x in flags[:layers]]
    if kind != "qwen35":
        config["num_experts"] = keys.size("expert_count")
        config["num_experts_per_tok"] = keys.size("expert_used_count")
        config["moe_intermediate_size"] = keys.size("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = keys.size("expert_shared_feed_forward_length")
    return config


def _gemma3(keys: _ArchitectureKeys, config: dict[str, Any]) -> dict[str, Any]:
    window, pattern = keys.get("attention.sliding_window"), "attention.sliding_window_pattern"
    # The file does not hold the scale of the scores. As in llama.cpp, 62 layers mean Gemma 27B.
    is_27b = config["num_hidden_layers"] == 62
    width = config["hidden_size"] // config["num_attention_heads"]
    if isinstance(flags := keys.get(pattern), list):  # A flag for each layer, or else a period.
        layers: dict[str, Any] = {"layer_types": [SLIDING if window and x else FULL for x in flags]}
    else:
        layers = {"sliding_window_pattern": keys.size(pattern, 6) if window else 1}
    return layers | {
        "sliding_window": window,
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000),
        "query_pre_attn_scalar": width if is_27b else config["head_dim"],
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _experts(keys: _ArchitectureKeys, config: dict[str, Any]) -> dict[str, Any]:
    is_qwen = config["model_type"] == "qwen3_moe"
    inner = keys.size("expert_feed_forward_length", config["intermediate_size"])
    return {
        "model_type": "qwen3_moe" if is_qwen else "mixtral",
        "num_local_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size" if is_qwen else "intermediate_size": inner,
        "norm_topk_prob": True,
    }


def is_interleaved(kind: str, name: str) -> bool:
    """Whether rows that RoPE rotates together are adjacent, and not half a head apart."""
    return kind == "llama" and bool(re.fullmatch(r"blk\.\d+\.attn_[qk]\.(weight|bias)", name))


def has_added_one(kind: str, name: str) -> bool:
    """Whether this norm scales by 1 plus the checkpoint's weight, and the file holds that sum."""
    is_norm = name.endswith("norm.weight") and not name.endswith(".ssm_norm.weight")
    return is_norm and (kind == "gemma3" or kind in HYBRIDS)
