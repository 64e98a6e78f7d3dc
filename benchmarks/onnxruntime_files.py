"""A checkpoint in ONNX Runtime GenAI's formats, made by its own model builder."""

import no_telemetry  # noqa: F401

# isort: split
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import tokenizers

from checkpoint import Checkpoint


def onnxruntime_folder(
    checkpoint: Checkpoint, bits: int, block: int, head_bits: int, all_logits: bool
) -> Path:
    """Without `all_logits` a prompt gives only those of its last token, which is quicker."""
    options = {
        "block_size": block,
        "accuracy_level": 4,  # Activations are rounded to int8.
        "prune_lm_head": not all_logits,
        "shared_embeddings": bool(checkpoint.config.get("tie_word_embeddings")),
        "hf_token": "false",
    }
    if head_bits != bits:
        options["matmul_mixed_precision"] = f"last_matmul:int{head_bits}"

    def build(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            source = _with_tokenizer(checkpoint, Path(scratch) / "source")
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
            command += ["-i", str(source), "-o", str(folder), "-p", f"int{bits}", "-c", scratch]
            extra = [f"{key}={value}" for key, value in options.items()]
            subprocess.run([*command, "--extra_options", *extra], check=True, stdout=sys.stderr)
        _reconnect_embedding(folder / "model.onnx")

    name = f"onnxruntime-int{bits}-{block}-head{head_bits}" + "-all-logits" * all_logits
    return checkpoint.converted(name, build)


def _reconnect_embedding(path: Path) -> None:
    """The builder has the embedding read an 8-bit head under another quantiser's names."""
    model = onnx.load(path, load_external_data=False)
    stored = {x.name for x in model.graph.initializer}
    for node in model.graph.node:
        for place, name in enumerate(node.input):
            renamed = re.sub(r"_scale$", "_scales", re.sub(r"(_Q8)G\d+$", r"\1", name))
            if name not in stored and renamed in stored:
                node.input[place] = renamed
    path.write_bytes(model.SerializeToString())


def _with_tokenizer(checkpoint: Checkpoint, folder: Path) -> Path:
    """The builder insists on a tokenizer, though every side is given token ids."""
    if (checkpoint.folder / "tokenizer.json").exists():
        return checkpoint.folder
    folder.mkdir()
    for path in checkpoint.folder.iterdir():
        (folder / path.name).symlink_to(path)
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
