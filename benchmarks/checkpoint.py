"""The Llama checkpoint that the language model benchmarks run."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = Path(__file__).resolve().parent / ".peers"


class Checkpoint:
    """A folder, or a model on the Hub, which is fetched here so that no download gets timed."""

    def __init__(self, name: str) -> None:
        patterns = ["*.json", "*.jinja", "*.safetensors"]
        found = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns)
        self.name, self.folder = name, Path(found).resolve()
        self.config = json.loads((self.folder / "config.json").read_text())
        self.heads = self.config["num_attention_heads"]
        self.kv_heads = self.config.get("num_key_value_heads") or self.heads
        self.head_size = self.config.get("head_dim") or self.config["hidden_size"] // self.heads
        self.layers = self.config["num_hidden_layers"]

    def weight_files(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        if not index.exists():
            return [self.folder / "model.safetensors"]
        shards = set(json.loads(index.read_text())["weight_map"].values())
        return [self.folder / shard for shard in sorted(shards)]
