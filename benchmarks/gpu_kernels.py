"""Single kernels in bfloat16, each beside the fastest that PyTorch has for it."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import harness
import lumora as lm
from attention_variants import CAP, flex_forms
from gpu_setup import (
    SETUPS,
    Measure,
    Rows,
    Setup,
    against_fastest,
    lumora_options,
    medians,
    on_device,
    warm_up,
)

TOLERANCE = 2e-2  # Both sides round to bfloat16, in different places.
# With scores of unit variance, leaving the soft cap out would stay within the tolerance.
CAPPED_QUERY_SCALE = 8


class Kernel(NamedTuple):
    name: str
    flops: float
    function: Callable[..., lm.Tensor]
    peers: dict[str, Callable[..., torch.Tensor]]
    arrays: list[torch.Tensor]

    def distance(self, ours: Callable[..., lm.Tensor]) -> float:
        """The largest from any peer's result."""
        found = torch.from_dlpack(ours(*self.arrays)).float().cpu()
        expected = (peer(*self.arrays).float().cpu() for peer in self.peers.values())
        return max(harness.require_agreement(self.name, found, x, TOLERANCE) for x in expected)

    def turns(self, ours: dict[str, Any], setup: Setup) -> dict[str, harness.Turn]:
        sides = ours | self.peers
        return {name: on_device(partial(x, *self.arrays), setup) for name, x in sides.items()}


def normal(setup: Setup, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(x, device=setup.peer_device, dtype=torch.bfloat16) for x in shapes]


def matmul(setup: Setup) -> Kernel:
    n = setup.length
    arrays = normal(setup, (n, n), (n, n))
    return Kernel(f"{n} cubed", 2 * n**3, lm.matmul, {"cuBLAS": torch.matmul}, arrays)


def matvec(setup: Setup) -> Kernel:
    """At the full size the matrix is larger than an H100's L2 cache, as a model's weights are."""
    n = 2 * setup.length
    arrays = normal(setup, (2 * n, n), (n,))
    return Kernel(f"matvec, {2 * n} x {n}", 4 * n**2, lm.matmul, {"cuBLAS": torch.matmul}, arrays)


def written_out(
    q: lm.Tensor, k: lm.Tensor, v: lm.Tensor, is_causal: bool, is_capped: bool = False
) -> lm.Tensor:
    """Attention. The scores stay in float32, as they do in the fused kernels."""
    scores = q.astype(lm.float32) @ k.astype(lm.float32).mT * q.shape[-1] ** -0.5
    if is_capped:
        scores = CAP * lm.tanh(scores / CAP)
    if is_causal:
        positions = lm.arange(q.shape[-2])
        scores = lm.where(positions <= positions[:, None], scores, -np.inf)
    return lm.softmax(scores, axis=-1).astype(v.dtype) @ v


def attention(setup: Setup, d: int, is_causal: bool) -> Kernel:
    def fused(backend: SDPBackend, *qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*qkv, is_causal=is_causal)

    n, heads = setup.length, setup.heads[0] * setup.heads[1]
    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if setup.peer_device == "cuda":
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    return Kernel(
        f"{'causal' if is_causal else 'plain'}, {heads} heads x {n} x {d}",
        4 * heads * n * n * d / (1 + is_causal),
        lambda q, k, v: written_out(q, k, v, is_causal),
        {name: partial(fused, backend) for name, backend in backends.items()},
        normal(setup, *[(*setup.heads, n, d)] * 3),
    )


def softcap(setup: Setup, d: int, is_causal: bool) -> Kernel:
    n, mask = setup.length, None
    if is_causal:
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, n, n, setup.peer_device)
    flex = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    score_mod = flex_forms(setup.heads[1])["capped"].score_mod
    uncapped = attention(setup, d, is_causal)
    uncapped.arrays[0] *= CAPPED_QUERY_SCALE
    return uncapped._replace(
        function=lambda q, k, v: written_out(q, k, v, is_causal, is_capped=True),
        peers={"FlexAttention": partial(flex, score_mod=score_mod, block_mask=mask)},
    )


def race(args: argparse.Namespace, make: Callable[..., Kernel], *settings: Any) -> Measure:
    """TFLOP/s."""
    setup = SETUPS[args.device]
    kernel = make(setup, *settings)
    ours = lm.compile(kernel.function, **lumora_options(args))
    error, turns = kernel.distance(ours), kernel.turns({"Lumora": ours}, setup)
    warm_up(turns)

    def measure() -> Rows:
        seconds = medians(turns, args.rounds)
        rates = {name: kernel.flops / x / 1e12 for name, x in seconds.items()}
        yield {"case": kernel.name, **rates, **against_fastest(seconds), "distance": error}

    return measure
