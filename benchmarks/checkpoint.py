"""The checkpoint that the language model benchmarks run, and where its conversions are kept."""

import hashlib
import json
import shutil
from collections.abc import Callable
from math import prod
from pathlib import Path

import platformdirs
from huggingface_hub import snapshot_download
from safetensors import safe_open

import harness

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEPT = Path(platformdirs.user_cache_dir("lumora-benchmarks"))


def kept(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder of this name, which `write` makes the first time."""
    target = KEPT / name
    if not target.exists():
        harness.progress(f"writing {name}")
        KEPT.mkdir(parents=True, exist_ok=True)
        # Renamed when whole, so that an interrupted run leaves nothing that passes for finished.
        partial = KEPT / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        write(partial)
        partial.replace(target)
    return target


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

    def weight_count(self) -> int:
        sizes = []
        for path in self.weight_files():
            with safe_open(path, "numpy") as file:
                sizes += [prod(file.get_slice(key).get_shape()) for key in file.keys()]  # noqa: SIM118
        return sum(sizes)

    def converted(self, kind: str, write: Callable[[Path], object]) -> Path:
        """These weights in a peer's format. They are converted again if they change."""
        versions = [(str(path), path.stat().st_mtime_ns) for path in self.weight_files()]
        digest = hashlib.sha256(repr((versions, self.config)).encode()).hexdigest()[:8]
        return kept(f"{Path(self.name).name}-{digest}-{kind}", write)
