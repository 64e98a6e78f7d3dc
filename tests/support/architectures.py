"""Small Transformers models with random weights, and inputs for each."""

import torch
import transformers

WIDTH, VOCABULARY = 32, 101
COMMON = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2}
COMMON |= {"num_attention_heads": 4}
TEXT = COMMON | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
VISION = COMMON | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {"d_model": WIDTH, "vocab_size": VOCABULARY, "use_cache": False, "pad_token_id": 0}
SEQ2SEQ |= {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}


def ids(length=11):
    return torch.randint(3, VOCABULARY, (2, length))


def text():
    """The second row is padded."""
    return {
        "input_ids": ids(),
        "attention_mask": (torch.arange(11) < torch.tensor([[11], [7]])).long(),
    }


def translation():
    return text() | {"decoder_input_ids": ids(5)}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def waves():
    return {"input_values": torch.randn(2, 400)}


WAVES = COMMON | {"conv_dim": [16, 16], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
ARCHITECTURES = {
    "Bert": (TEXT, text),
    "GPT2": (TEXT | {"use_cache": False}, text),
    "Llama": (DECODER, text),
    "Gemma2": (DECODER | {"sliding_window": 4}, text),
    "Bloom": (TEXT | {"use_cache": False}, text),
    "DebertaV2": (TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, text),
    "Mixtral": (DECODER | {"num_local_experts": 4, "experts_implementation": "batched_mm"}, text),
    "Mamba": (TEXT | {"num_hidden_layers": 1, "use_cache": False}, lambda: {"input_ids": ids(4)}),
    "T5": (
        {
            "d_model": WIDTH,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 1,
            "num_heads": 4,
            "vocab_size": VOCABULARY,
            "use_cache": False,
        },
        translation,
    ),
    "Bart": (SEQ2SEQ, translation),
    "ViT": (VISION, image),
    "Swin": (
        {
            "image_size": 32,
            "embed_dim": 16,
            "depths": [2, 1],
            "num_heads": [2, 4],
            "window_size": 4,
        },
        image,
    ),
    "ResNet": ({"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}, image),
    "ConvNext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, image),
    "Whisper": (
        SEQ2SEQ
        | {
            "num_mel_bins": 8,
            "max_source_positions": 15,
            "bos_token_id": 1,
            "eos_token_id": 2,
            "decoder_start_token_id": 1,
        },
        lambda: {"input_features": torch.randn(2, 8, 30), "decoder_input_ids": ids(5)},
    ),
    "Wav2Vec2": (WAVES, waves),
}


def build(name, max_layers=2):
    """A model and its inputs. Weights get noise, as zero biases and unit gains hide mistakes."""
    torch.manual_seed(0)
    settings, inputs = ARCHITECTURES[name]
    if settings.get("num_hidden_layers", 0) > max_layers:
        settings = settings | {"num_hidden_layers": max_layers}
    if settings.get("num_stages", 0) > max_layers:
        stages = {key: settings[key][:max_layers] for key in ("hidden_sizes", "depths")}
        settings = settings | stages | {"num_stages": max_layers}
    config = getattr(transformers, f"{name}Config")(**settings)
    model = getattr(transformers, f"{name}Model")(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model, inputs()
