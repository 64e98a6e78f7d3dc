"""The examples' GPT and CNN in PyTorch, at its best: fused attention and a fused optimiser."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

RATE = 1e-3


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class CausalAttention(nn.MultiheadAttention):
    """Straight to the fused kernel, without the copies that the general module makes."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = functional.linear(x, self.in_proj_weight, self.in_proj_bias)
        heads = (
            y.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for y in projected.chunk(3, -1)
        )
        y = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out_proj(y.transpose(1, 2).flatten(2))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        def block() -> nn.Module:
            wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            attention = Residual(nn.LayerNorm(width), CausalAttention(width, heads))
            return nn.Sequential(attention, Residual(nn.LayerNorm(width), *wide))

        super().__init__()
        sizes = {"tokens": vocabulary, "positions": context}
        self.inputs = nn.ModuleDict({name: nn.Embedding(n, width) for name, n in sizes.items()})
        self.blocks = nn.Sequential(*(block() for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.inputs.tokens(ids[:, :-1]) + self.inputs.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


class CNN(nn.Sequential):
    def __init__(self) -> None:
        def stage(inputs: int, outputs: int) -> list[nn.Module]:
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

        head = nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 4 * 4, 10)
        super().__init__(*stage(1, 32), *stage(32, 64), *head)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(super().forward(images), labels, label_smoothing=0.1)


def stepper(module: nn.Module, compiled: bool = False) -> Callable[..., torch.Tensor]:
    """A function that takes one AdamW step on a batch, and gives the loss."""
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=True)
    forward = torch.compile(module, fullgraph=True) if compiled else module

    def step(*batch: torch.Tensor) -> torch.Tensor:
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
