"""Gemma 3 files with the keys and tensors that Ollama's converter writes."""

import gguf
import numpy as np
import pytest
from support.tiny_gguf import logits_of, save_gguf, write
from support.tiny_llama import relative_error

from lumora import LumoraError
from lumora.models import load
from lumora.models.gguf.source import GgufSource

IDS = np.random.default_rng(0).integers(96, size=12).tolist()
F32 = gguf.GGMLQuantizationType.F32
VISION_KEYS = {"gemma3.vision.block_count": 27, "gemma3.mm.tokens_per_image": 256}
VISION_TENSORS = [
    (name, np.ones((2, 2), np.float32), F32)
    for name in ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight")
]
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
TOKENS = [*SPECIAL, "\u2581", *(f"<0x{byte:02X}>" for byte in range(256)), "<image_soft_token>"]


def ropes(far, near):
    return {"rope_parameters": {"full_attention": far, "sliding_attention": near}}


def test_rope_bases_and_a_flag_for_each_layer(tmp_path):
    sizes = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    sizes |= ropes({"rope_theta": 300.0}, {"rope_theta": 20.0})
    metadata = {
        "gemma3.rope.freq_base": None,
        "gemma3.rope.global.freq_base": 300.0,
        "gemma3.rope.local.freq_base": 20.0,
        "gemma3.attention.sliding_window_pattern": [False, True],
    }
    model = save_gguf(path := tmp_path / "blob", "gemma3", metadata=metadata, sizes=sizes)
    assert relative_error(load(path, device="reference").logits(IDS), logits_of(model, IDS)) < 1e-5


def test_a_vision_tower_is_left_out_and_missing_settings_are_gemmas(tmp_path):
    sizes = ropes({"rope_theta": 1e6}, {"rope_theta": 1e4})
    missing = {"gemma3.rope.freq_base": None, "gemma3.attention.layer_norm_rms_epsilon": None}
    path = tmp_path / "blob"
    model = save_gguf(path, "gemma3", ("F16",), VISION_KEYS | missing, VISION_TENSORS, sizes)
    assert relative_error(load(path, device="reference").logits(IDS), logits_of(model, IDS)) < 1e-5


def source_of(folder, layers, metadata):
    """A file with all of its settings, but no tensor other than the embedding."""
    sizes = {"block_count": layers, "embedding_length": 8, "feed_forward_length": 8}
    sizes |= {"context_length": 8192, "attention.head_count": 2, "attention.sliding_window": 512}
    vocabulary = {"model": "llama", "tokens": TOKENS, "bos_token_id": 2, "eos_token_id": 1}
    vocabulary |= {"unknown_token_id": 3, "token_type": [*[3] * 6, 1, *[6] * 256, 3]}
    values = {f"gemma3.{key}": x for key, x in sizes.items()}
    values |= {f"tokenizer.ggml.{key}": x for key, x in vocabulary.items()}
    embedding = "token_embd.weight", np.zeros((len(TOKENS) - 1, 8), np.float32), F32
    path = write(folder / "blob", "gemma3", values | metadata, [embedding])
    return GgufSource(path, [path])


@pytest.mark.parametrize(("layers", "factor"), [(18, None), (26, None), (34, 8), (48, 8), (62, 8)])
def test_the_larger_models_scale_their_rope_as_googles_configs_say(layers, factor, tmp_path):
    config = source_of(tmp_path, layers, {"tokenizer.ggml.add_padding_token": False}).config
    assert config.section("rope_scaling").get("factor") == factor


def test_only_the_cap_that_ollama_gave_the_1b_model_is_dropped(tmp_path):
    capped = {"gemma3.final_logit_softcapping": 30.0}
    ollamas = capped | {"gemma3.rope.local.freq_base": 1e4}
    others = capped | {"gemma3.attention.layer_norm_rms_epsilon": 1e-6}
    for layers, metadata, cap in [(26, ollamas, None), (32, ollamas, 30), (26, others, 30)]:
        (folder := tmp_path / f"{layers} {cap}").mkdir()
        assert source_of(folder, layers, metadata).config.get("final_logit_softcapping") == cap


def test_text_and_chats_are_spelled_as_gemma_spells_them(tmp_path):
    source = source_of(tmp_path, 34, VISION_KEYS)
    tokenizer, turns = source.tokenizer, ("Be brief.", " Hi ", "Hello.", "Why?")
    assert [TOKENS[i] for i in tokenizer.encode("a b")] == ["<bos>", "<0x61>", "\u2581", "<0x62>"]
    assert max(tokenizer.encode("<image_soft_token>")) < source.config.size("vocab_size")
    assert source.eos_ids() == {1, 5}
    roles = "system", "user", "assistant", "user"
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
    messages[-1]["content"] = [{"type": "text", "text": turns[-1]}]
    assert tokenizer.encode_chat(messages) == tokenizer.encode(
        "<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n"
        "<start_of_turn>model\nHello.<end_of_turn>\n"
        "<start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n"
    )
    with pytest.raises(LumoraError, match="only user and assistant turns"):
        tokenizer.encode_chat([*messages, {"role": "tool", "content": "3"}])
