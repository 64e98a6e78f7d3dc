"""Translates a GGUF file's settings and tensor names to those of Transformers."""

import re
from typing import Any

import numpy as np

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings, damaged
from lumora.models.gguf.header import EMBEDDING, GgufHeader
from lumora.models.layers.config import FULL, SLIDING

_LM_HEAD, ROPE_DIVISORS = "output.weight", "rope_freqs.weight"
_MODEL_TYPES = {x: x for x in ("llama", "qwen2", "qwen3", "gpt2")}
_MODEL_TYPES |= {"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"}
# These describe the tensors or the training, and change no result.
_DESCRIPTIVE = {"vocab_size", "pooling_type", "rope.scaling.finetuned"}
_DESCRIPTIVE |= {"rope.scaling.original_context_length"}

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
    table = {"gpt2": _GPT2, "gemma3": _GEMMA}.get(kind, _LLAMA)
    return ".".join(table.get(part, part) for part in name.split("."))


class _ArchitectureKeys:
    """The architecture's settings. It tracks which were read, so none is silently ignored."""

    def __init__(self, metadata: Settings, kind: str) -> None:
        self._metadata, self._prefix, self._read = metadata, f"{kind}.", set(_DESCRIPTIVE)

    def get(self, name: str) -> Any:
        return self._metadata.get(self._key(name))

    def size(self, name: str, default: int | None = None) -> int:
        return self._metadata.size(self._key(name), default)

    def number(self, name: str, default: float | None = None) -> float:
        return self._metadata.number(self._key(name), default)

    def only(self, name: str, *implemented: Any) -> Any:
        return self._metadata.only(self._key(name), *implemented)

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
    config = {
        "model_type": _MODEL_TYPES[kind],
        "vocab_size": header.tensors[EMBEDDING].shape[0],
        "tie_word_embeddings": _LM_HEAD not in header.tensors,
    }
    keys.only("attention.causal", True)
    config |= _gpt2(keys) if kind == "gpt2" else _llama(keys, header)
    if kind == "gemma3":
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


def _llama(keys: _ArchitectureKeys, header: GgufHeader) -> dict[str, Any]:
    hidden, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", hidden // heads)
    keys.only("attention.value_length", head_dim)
    keys.only("rope.dimension_count", head_dim)
    config: dict[str, Any] = {
        "hidden_size": hidden,
        "intermediate_size": keys.size("feed_forward_length"),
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
    if keys.only("rope.scaling.type", "linear", "none") == "linear" and factors:
        config["rope_scaling"] = {"rope_type": "linear", "factor": keys.number(factors[0])}
    if ROPE_DIVISORS in header.tensors:
        if header.tensors[ROPE_DIVISORS].kind != "F32":
            raise damaged(header.paths[0], f"{ROPE_DIVISORS} is not F32")
        config["rope_frequency_divisors"] = header.raw(ROPE_DIVISORS).view(np.float32).tolist()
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
