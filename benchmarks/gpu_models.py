"""One set of random weights as a Lumora model, and as a PyTorch decoder in a CUDA graph."""

import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.config import EMBEDDING, HEAD
from lumora.models.layers.quantized import BLOCK, Quantized
from lumora.models.model import Model
from lumora.models.source import Source
from random_checkpoints import COMMON, POOL, random_tensors

CONTEXT = 4096
Weights = dict[str, Any]
Shapes = dict[str, int]  # The sizes in a Llama's config.json.


def random_weights(shapes: Shapes, width: str) -> Weights:
    """Codes are drawn as they are: rounding a billion weights would take most of a minute."""
    weights: Weights = random_tensors(shapes)
    random = np.random.default_rng(0)
    pool = random.integers(256, size=POOL, dtype=np.uint8)
    for name, x in weights.items():
        if width != "bf16" and x.ndim == 2:
            # As `--quantize` does, the head keeps 8 bits.
            is_narrow = width == "q4" and name != EMBEDDING
            blocks = len(x), x.shape[1] // BLOCK
            codes = np.resize(np.roll(pool, random.integers(POOL)), (*blocks, BLOCK >> is_narrow))
            sizes = (
                np.resize(random.choice([-1.0, 1.0], 1009), blocks)
                * 0.02
                / (4.6 if is_narrow else 74)
            )
            weights[name] = Quantized(
                codes if is_narrow else codes.view(np.int8), sizes.astype(np.float16)
            )
    return weights | {HEAD: weights[EMBEDDING]}


def lumora_model(
    shapes: Shapes, weights: Weights, activations: str = "float32", **options: Any
) -> Model:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "config.json"
        path.write_text(json.dumps(shapes | COMMON))
        network = Llama(LlamaConfig(Settings.read(path)), weights, CONTEXT, "float16", activations)
        return Model(network, Source(path.parent), CONTEXT, **options)


def to_torch(x: Any, dtype: torch.dtype, device: str) -> torch.Tensor:
    if not isinstance(x, Quantized):
        return torch.from_numpy(x.view(np.int16)).to(device).view(torch.bfloat16).to(dtype)
    codes, scales = (torch.from_numpy(part).to(device) for part in (x.codes, x.scales))
    steps = (
        codes if x.codes.dtype == np.int8 else torch.cat([codes & 15, codes >> 4], -1).float() - 8
    )
    return (steps * scales.float()[..., None]).flatten(1).to(dtype)


class TorchDecoder:
    """Eager operations, with merged projections and a cache of `context` positions."""

    def __init__(
        self, config: Shapes, weights: Weights, dtype: torch.dtype, context: int, device: str
    ) -> None:
        self.heads, self.d = config["num_attention_heads"], config["head_dim"]
        self.kv_heads = config["num_key_value_heads"]

        def joined(layer: int, *names: str) -> torch.Tensor:
            return torch.cat(
                [
                    to_torch(weights[f"model.layers.{layer}.{x}.weight"], dtype, device)
                    for x in names
                ]
            )

        self.layers = [
            (
                joined(i, "input_layernorm"),
                joined(i, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                joined(i, "self_attn.o_proj"),
                joined(i, "post_attention_layernorm"),
                joined(i, "mlp.gate_proj", "mlp.up_proj"),
                joined(i, "mlp.down_proj"),
                torch.zeros(2, self.kv_heads, context, self.d, dtype=dtype, device=device),
            )
            for i in range(config["num_hidden_layers"])
        ]
        self.table, self.norm = (
            to_torch(weights[x], dtype, device) for x in (EMBEDDING, "model.norm.weight")
        )
        self.places = torch.arange(context, device=device)
        exponents = torch.arange(0, self.d, 2, device=device) / self.d
        angles = self.places[:, None] * COMMON["rope_theta"] ** -exponents
        self.cos = angles.cos().repeat(1, 2).to(dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(dtype)
        self.token, self.position = torch.zeros(2, 1, dtype=torch.long, device=device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def logits(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x, cos, sin = self.table[tokens], self.cos[positions], self.sin[positions]
        mask = torch.where(self.places <= positions[:, None], 0, -math.inf).to(x.dtype)
        group = self.heads // self.kv_heads
        mask = mask.repeat(group, 1)
        for first_norm, qkv, out, second_norm, gate_up, down, cache in self.layers:
            heads = (self.normed(x, first_norm) @ qkv.T).unflatten(1, (-1, self.d)).transpose(0, 1)
            turned = heads[: -self.kv_heads]
            turned = torch.addcmul(turned * cos, turned.roll(self.d // 2, -1), sin)
            cache[0].index_copy_(1, positions, turned[self.heads :])
            cache[1].index_copy_(1, positions, heads[-self.kv_heads :])
            # A group's heads are rows of one query matrix, so the cache is read once.
            q = turned[: self.heads].reshape(1, self.kv_heads, -1, self.d)
            mixed = functional.scaled_dot_product_attention(q, cache[:1], cache[1:], mask)
            mixed = mixed.reshape(self.heads, len(x), self.d).transpose(0, 1).flatten(1)
            x = torch.addmm(x, mixed, out.T)
            gate, up = (self.normed(x, second_norm) @ gate_up.T).chunk(2, 1)
            x = torch.addmm(x, functional.silu(gate) * up, down.T)
        return self.normed(x[-1:], self.norm) @ self.table.T

    def normed(self, x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, gain.shape, gain, COMMON["rms_norm_eps"])

    def prompt(self, ids: list[int]) -> torch.Tensor:
        return self.logits(torch.tensor(ids, device=self.places.device), self.places[: len(ids)])

    def _step(self) -> None:
        self.token.copy_(self.logits(self.token, self.position).argmax(-1))
        self.position += 1

    def generate(self, ids: list[int], max_tokens: int) -> Iterator[int]:
        if self.graph is None and self.token.is_cuda:
            self._step()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._step()
        self.token.copy_(self.prompt(ids).argmax(-1))
        self.position.fill_(len(ids))
        yield int(self.token)
        step = self._step if self.graph is None else self.graph.replay
        for _ in range(max_tokens - 1):
            step()
            yield int(self.token)
