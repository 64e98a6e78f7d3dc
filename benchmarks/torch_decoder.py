"""A Llama in PyTorch, with merged projections. On a GPU its steps are replayed from CUDA graphs."""

import gc
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_models import Shapes, Weights
from lumora.models.layers.config import EMBEDDING
from lumora.models.layers.quantized import Quantized
from random_checkpoints import COMMON

# Each is used if it can be. cuDNN's is the fastest on an H100.
CAUSAL_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
CAPTURE_WARM_UPS = 2


class Sampling(NamedTuple):
    temperature: float
    top_k: int
    top_p: float

    def draw(self, logits: torch.Tensor) -> torch.Tensor:
        """By a race of exponential clocks, since `multinomial` checks its input at some cost."""
        likeliest, ids = logits.topk(self.top_k)
        weights = (likeliest.float() / self.temperature).softmax(-1)
        weights = weights * (weights.cumsum(-1) - weights < self.top_p)
        winner = (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
        return ids.gather(-1, winner)[:, 0]


class Layer(NamedTuple):
    input_norm: torch.Tensor
    qkv: torch.Tensor
    out: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    keys: torch.Tensor  # The cache: [heads, positions, head size].
    values: torch.Tensor


def to_torch(x: Any, dtype: torch.dtype, device: str) -> torch.Tensor:
    if not isinstance(x, Quantized):
        return torch.from_numpy(x.view(np.int16)).to(device).view(torch.bfloat16).to(dtype)
    codes, scales = (torch.from_numpy(part).to(device) for part in (x.codes, x.scales))
    steps = (
        codes if x.codes.dtype == np.int8 else torch.cat([codes & 15, codes >> 4], -1).float() - 8
    )
    return (steps * scales.float()[..., None]).flatten(1).to(dtype)


def captured(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """On a GPU, `step` as a CUDA graph. It is run a few times first."""
    if device.type != "cuda":
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(CAPTURE_WARM_UPS):
            step()
    gc.collect()  # Freeing one of Lumora's arrays is not allowed during a capture.
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def normed(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, gain.shape, gain, COMMON["rms_norm_eps"])


def run_layer(
    layer: Layer,
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    """With no mask, `x` is a whole prompt, and attention is causal within it."""
    kv_heads, _, d = layer.keys.shape
    heads = (normed(x, layer.input_norm) @ layer.qkv.T).unflatten(1, (-1, d))
    turned = heads[:, :-kv_heads]
    turned = torch.addcmul(turned * cos, turned.roll(d // 2, -1), sin).transpose(0, 1)
    q, k, v = turned[:-kv_heads], turned[-kv_heads:], heads[:, -kv_heads:].transpose(0, 1)
    layer.keys.index_copy_(1, positions, k)
    layer.values.index_copy_(1, positions, v)
    attend = functional.scaled_dot_product_attention
    if mask is None:
        mixed = attend(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
    else:  # A group's heads are rows of one query matrix, so the cache is read once.
        mixed = attend(q.reshape(1, kv_heads, -1, d), layer.keys[None], layer.values[None], mask)
    x = torch.addmm(x, mixed.reshape(q.shape).transpose(0, 1).flatten(1), layer.out.T)
    gate, up = (normed(x, layer.mlp_norm) @ layer.gate_up.T).chunk(2, 1)
    return torch.addmm(x, functional.silu(gate) * up, layer.down.T)


class TorchDecoder:
    """It has a cache of `context` positions. Without `sampling` it is greedy."""

    def __init__(
        self,
        config: Shapes,
        weights: Weights,
        dtype: torch.dtype,
        context: int,
        device: str,
        sampling: Sampling | None = None,
    ) -> None:
        kv_heads, d = config["num_key_value_heads"], config["head_dim"]
        self.group, self.sampling = config["num_attention_heads"] // kv_heads, sampling

        def joined(layer: int, *names: str) -> torch.Tensor:
            parts = (weights[f"model.layers.{layer}.{x}.weight"] for x in names)
            return torch.cat([to_torch(x, dtype, device) for x in parts])

        self.layers = [
            Layer(
                joined(i, "input_layernorm"),
                joined(i, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                joined(i, "self_attn.o_proj"),
                joined(i, "post_attention_layernorm"),
                joined(i, "mlp.gate_proj", "mlp.up_proj"),
                joined(i, "mlp.down_proj"),
                *(torch.zeros(kv_heads, context, d, dtype=dtype, device=device) for _ in "kv"),
            )
            for i in range(config["num_hidden_layers"])
        ]
        self.table, self.norm = (
            to_torch(weights[x], dtype, device) for x in (EMBEDDING, "model.norm.weight")
        )
        self.places = torch.arange(context, device=device)
        exponents = torch.arange(0, d, 2, device=device) / d
        angles = self.places[:, None] * COMMON["rope_theta"] ** -exponents
        self.cos = angles.cos().repeat(1, 2).to(dtype)[:, None]
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(dtype)[:, None]
        self.token, self.position = self.tensor([0]), self.tensor([0])

    def tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.from_numpy(np.array(ids, np.int64)).to(self.places.device)

    def logits(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The last token's, with attention over the whole cache under a mask."""
        mask = torch.where(self.places <= positions[:, None], 0, -math.inf).to(self.table.dtype)
        return self._forward(run_layer, tokens, positions, mask.repeat(self.group, 1))

    def _prompt_logits(self, tokens: torch.Tensor, run: Any = run_layer) -> torch.Tensor:
        with sdpa_kernel(CAUSAL_BACKENDS, set_priority=True):
            return self._forward(run, tokens, self.places[: len(tokens)], None)

    def _forward(
        self, run: Any, tokens: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        x, cos, sin = self.table[tokens], self.cos[positions], self.sin[positions]
        for layer in self.layers:
            x = run(layer, x, cos, sin, positions, mask)
        return normed(x[-1:], self.norm) @ self.table.T

    def prefill(self, length: int, is_compiled: bool = False) -> Callable[[list[int]], Any]:
        """A function from a prompt of that length to its last logits.

        One layer is compiled, for all to use. Compiling the whole would take many times as long,
        and could only fuse one more addition into each layer's first norm.
        """
        run = torch.compile(run_layer, fullgraph=True, dynamic=False) if is_compiled else run_layer
        tokens, logits = self.tensor([0] * length), self.table.new_empty(1, len(self.table))
        replay = captured(lambda: logits.copy_(self._prompt_logits(tokens, run)), tokens.device)

        def call(ids: list[int]) -> torch.Tensor:
            tokens.copy_(self.tensor(ids))
            replay()
            return logits

        return call

    def _choose(self, logits: torch.Tensor) -> None:
        self.token.copy_(self.sampling.draw(logits) if self.sampling else logits.argmax(-1))

    @cached_property
    def _step(self) -> Callable[[], object]:
        def step() -> None:
            self._choose(self.logits(self.token, self.position))
            self.position += 1

        return captured(step, self.token.device)

    def generate(self, ids: list[int], max_tokens: int) -> Iterator[int]:
        step = self._step  # Capturing it writes to the cache, so that comes first.
        self._choose(self._prompt_logits(self.tensor(ids)))
        self.position.fill_(len(ids))
        yield int(self.token)
        for _ in range(max_tokens - 1):
            step()
            yield int(self.token)
