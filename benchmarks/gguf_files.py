"""A checkpoint's weights in llama.cpp's formats, made once and kept."""

import ctypes
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 that checkpoints hold)
import numpy as np
from safetensors.numpy import load_file

from checkpoint import DEFAULT, Checkpoint

FORMATS = {"16": "F16", "q8": "Q8_0", "q4": "Q4_0"}
ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE}
EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")


def gguf_file(checkpoint: Checkpoint, width: str) -> Path:
    """`width` is one of `FORMATS`, or llama.cpp's own name for a mixture, such as Q4_K_M."""
    kind = FORMATS.get(width, width)

    def write(target: Path) -> None:
        if kind == "F16":
            _convert(checkpoint, target)
        else:
            _quantize(gguf_file(checkpoint, "16"), target, kind)

    return checkpoint.converted(f"{kind}.gguf", write)


def _convert(checkpoint: Checkpoint, target: Path) -> None:
    settings, architecture = _settings(checkpoint), ARCHITECTURES[checkpoint.config["model_type"]]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    for key, value in settings.items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"{writer.arch}.{key}", value)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    if checkpoint.name == DEFAULT:  # Its warm start is timed, with the vocabulary to read.
        _add_vocabulary(writer, checkpoint)
    else:  # Both sides are given token ids.
        writer.add_tokenizer_model("none")

    names = gguf.TensorNameMap(architecture, checkpoint.layers)
    for key, weight in _tensors(checkpoint):
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if architecture == gguf.MODEL_ARCH.LLAMA and (".attn_q." in name or ".attn_k." in name):
            weight = weight[_rotary_order(len(weight), checkpoint.head_size)]
        is_narrow = weight.ndim > 1 and ".ffn_gate_inp." not in name  # A router stays exact.
        writer.add_tensor(name, weight.astype(np.float16 if is_narrow else np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, np.ndarray]]:
    """The checkpoint's tensors, with each layer's experts stacked."""
    experts = defaultdict[str, dict[int, np.ndarray]](dict)
    for path in checkpoint.weight_files():
        for key, weight in load_file(path).items():
            if match := EXPERT.fullmatch(key):
                experts[match[1] + match[3]][int(match[2])] = weight
            else:
                yield key, weight
    while experts:
        key, by_number = experts.popitem()
        yield key, np.stack([by_number[number] for number in sorted(by_number)])


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    numbers, special = tokenizer["model"]["vocab"], {x["id"] for x in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(numbers, key=numbers.get))
    writer.add_token_types([kinds[i in special] for i in range(len(numbers))])
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer)


def _settings(checkpoint: Checkpoint) -> dict[str, int | float]:
    config = checkpoint.config
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    if config["model_type"] not in ARCHITECTURES or rope.get("rope_type", "default") != "default":
        sys.exit(
            f"{checkpoint.name}: only Llama and Qwen3-MoE with unscaled positions are converted"
        )
    experts = {
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    return {theirs: config[ours] for theirs, ours in experts.items() if ours in config} | {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "block_count": checkpoint.layers,
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": checkpoint.heads,
        "attention.head_count_kv": checkpoint.kv_heads,
        "attention.key_length": checkpoint.head_size,
        "attention.value_length": checkpoint.head_size,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": checkpoint.head_size,
        "rope.freq_base": float(rope.get("rope_theta", 10_000)),
    }


def _rotary_order(rows: int, head_size: int) -> np.ndarray:
    """Rows that rotate together lie half a head apart; llama.cpp wants them side by side."""
    head, place = np.divmod(np.arange(rows), head_size)
    pair, member = np.divmod(place, 2)
    return head * head_size + member * (head_size // 2) + pair


def _quantize(source: Path, target: Path, kind: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        sys.exit(f"llama.cpp could not quantise {source} to {kind}")
