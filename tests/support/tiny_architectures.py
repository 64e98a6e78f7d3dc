"""Shrinks any architecture of Transformers to a tiny random checkpoint, and checks its import."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from support import tiny_llama

from lumora import models

VOCABULARY, POSITIONS, WINDOW, LAYERS = 160, 96, 6, 2
# Each is set wherever a config has a number of that name. Sizes are whole blocks for quantising.
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embed_dim", "hidden_dim"), 64),
    **dict.fromkeys(("word_embed_proj_dim", "embedding_size", "pooler_hidden_size"), 64),
    **dict.fromkeys(
        ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"), 4
    ),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), LAYERS),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), LAYERS),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "n_inner", "dff"), 96),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("shared_intermediate_size", "expert_ffn_hidden_size"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk", "n_group"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "v_head_dim", "kv_channels", "global_head_dim"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "decoder_vocab_size"), VOCABULARY),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), POSITIONS),
    **dict.fromkeys(("topk_group", "first_k_dense_replace"), 1),
    **{"sliding_window": WINDOW, "num_key_value_heads": 2, "num_kv_shared_layers": 0},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}
_NEEDED = (
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
    "num_key_value_heads",
)  # Some defaults leave these out.
TOLERANCE = 1e-4
_MAX_PARAMETERS = 20_000_000


class Comparison(NamedTuple):
    error: float  # The largest in any logit, for logits of up to 10.
    has_same_tokens: bool
    rounding: float  # Transformers' own error against float64, if `error` is over the tolerance.


class NoTinyFormError(Exception):
    """Transformers itself cannot build or run the shrunken model."""


def tiny_config(model_type: str, **settings: Any) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default.to_dict()) | settings)


def _shrunk(default: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ from `default`. Those that a config derives are left to it."""
    small = {
        name: x
        for name, x in _SMALL.items()
        if default.get(name) is not None or (name in default and name in _NEEDED)
    }
    layers = default.get("num_hidden_layers")
    for name, x in default.items():
        if isinstance(x, list) and len(x) == layers:  # Both kinds of layer, if there are two.
            small[name] = [x[0], next((y for y in x if y != x[0]), x[0])]
        elif isinstance(x, dict) and name.endswith("_config") and "model_type" in x:
            small[name] = _shrunk(x) | {"model_type": x["model_type"]}
    if "kv_lora_rank" in small:  # Latent attention derives its head size, and groups no heads.
        small = {name: x for name, x in small.items() if name != "head_dim"}
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small | (
        {"is_decoder": True}
        if default.get("is_decoder") is False and "add_cross_attention" in default
        else {}
    )


def save_random(model_class: Any, config: Any, folder: Path) -> Any:
    """Returns the model as Transformers loads it again, with its plainest attention."""
    with torch.device("meta"):
        if model_class.from_config(config).num_parameters() > _MAX_PARAMETERS:
            raise ValueError("its config does not shrink")
    torch.manual_seed(0)
    model = model_class.from_config(config)
    for parameter in model.parameters():
        # Norms start as ones and biases as zeros, which would hide their being left out.
        spread = 0.2 if parameter.ndim < 2 else parameter.shape[-1] ** -0.5
        parameter.data += spread * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model_class.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def save_t5(folder: Path) -> None:
    config = tiny_config(
        "t5",
        vocab_size=tiny_llama.VOCABULARY,
        num_layers=1,
        num_decoder_layers=1,
        decoder_start_token_id=1,
    )
    save_random(transformers.AutoModelForSeq2SeqLM, config, folder)
    tiny_llama.save_tokenizer(folder)


def compare_decoder(model_type: str, device: str = "cpu", **settings: Any) -> Comparison:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        try:
            config = tiny_config(model_type, **settings)
            reference = save_random(transformers.AutoModelForCausalLM, config, Path(folder))
            reference(torch.tensor([[3, 4, 5]]), use_cache=False)
        except Exception as error:
            raise NoTinyFormError(model_type) from error
        model = models.load_language_model(folder, device=device, search=0, from_transformers=True)
        ids = np.random.default_rng(0).integers(3, VOCABULARY, 3 * WINDOW).tolist()
        found = []
        for _ in range(2 * WINDOW):  # A prefill, and then decode steps, past the window.
            found.append(model.next_logits(ids))
            ids.append(int(found[-1].argmax()))
        inputs = {"input_ids": torch.tensor([ids[:-1]]), "use_cache": False}
        expected = reference(**inputs).logits[0, -len(found) :].numpy()
        # A few models scale their logits up, and the rounding with them.
        scale = max(np.abs(expected).max() / 10, 1)
        error, rounding = np.abs(np.array(found) - expected).max() / scale, 0.0
        if error > TOLERANCE:
            exact = reference.double()(**inputs).logits[0, -len(found) :].numpy()
            rounding = np.abs(exact - expected).max() / scale
    return Comparison(error, expected.argmax(-1).tolist() == ids[-len(found) :], rounding)
