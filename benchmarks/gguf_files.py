"""A checkpoint's weights in llama.cpp's formats, made once and kept under `.peers/`."""

import ctypes
import hashlib
import json
import sys
from pathlib import Path

import gguf
import llama_cpp
import ml_dtypes  # noqa: F401 (teaches NumPy the bfloat16 that checkpoints hold)
import numpy as np
from safetensors.numpy import load_file

import harness
from checkpoint import DEFAULT, PEERS, Checkpoint

FORMATS = {"16": "F16", "q8": "Q8_0", "q4": "Q4_0"}


def gguf_file(checkpoint: Checkpoint, width: str) -> Path:
    """`width` is one of `FORMATS`, or llama.cpp's own name for a mixture, such as Q4_K_M."""
    kind = FORMATS.get(width, width)
    versions = [(str(path), path.stat().st_mtime_ns) for path in checkpoint.weight_files()]
    digest = hashlib.sha256(repr((versions, checkpoint.config)).encode()).hexdigest()[:8]
    target = PEERS / f"{Path(checkpoint.name).name}-{digest}-{kind}.gguf"
    if not target.exists():
        harness.progress(f"writing {target.name}")
        PEERS.mkdir(exist_ok=True)
        # Renamed when whole, so that an interrupted run leaves nothing that passes for finished.
        partial = target.with_suffix(".partial")
        if kind == "F16":
            _convert(checkpoint, partial)
        else:
            _quantize(gguf_file(checkpoint, "16"), partial, kind)
        partial.replace(target)
    return target


def _convert(checkpoint: Checkpoint, target: Path) -> None:
    writer = gguf.GGUFWriter(target, "llama")
    for key, value in _settings(checkpoint).items():
        add = writer.add_float32 if isinstance(value, float) else writer.add_uint32
        add(f"llama.{key}", value)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    if checkpoint.name == DEFAULT:  # Its warm start is timed, with the vocabulary to read.
        _add_vocabulary(writer, checkpoint)
    else:  # Both sides are given token ids.
        writer.add_tokenizer_model("none")

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, checkpoint.layers)
    for path in checkpoint.weight_files():
        for key, weight in load_file(path).items():
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if ".attn_q." in name or ".attn_k." in name:
                weight = weight[_rotary_order(len(weight), checkpoint.head_size)]
            writer.add_tensor(name, weight.astype(np.float16 if weight.ndim > 1 else np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
    if config["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
        sys.exit(f"{checkpoint.name}: only Llama models with unscaled positions can be converted")
    return {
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
