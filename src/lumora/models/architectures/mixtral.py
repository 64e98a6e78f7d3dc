"""Mixtral: Llama with a mixture of experts. A router sends each token to a few of many MLPs."""

import re
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

import lumora as lm
from lumora.models.architectures.llama import Llama, LlamaConfig, gated_mlp_shapes
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.config import Shapes
from lumora.models.layers.decoder import column_parallel
from lumora.models.layers.experts import apply_experts
from lumora.models.layers.stacking import MatrixStack, file_order

EXPERT_WEIGHT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class ExpertsConfig(LlamaConfig):
    """What Mixtral and Qwen3-MoE share. The last three fields have Mixtral's values."""

    takes_adapters = False

    def __init__(self, settings: Settings, has_window: bool) -> None:
        settings.refuse("mlp_bias")
        # In Transformers these families ignore `layer_types`: all layers have the window, or none.
        super().__init__(settings.with_values(layer_types=None), lambda layer: has_window)
        is_local = settings.get("num_local_experts") is not None
        self.num_experts = settings.count("num_local_experts" if is_local else "num_experts")
        self.num_experts_per_tok = top_k = settings.size("num_experts_per_tok")
        limit = f"at most the {self.num_experts} experts"
        settings.expect(top_k <= self.num_experts, "num_experts_per_tok", limit)
        self.moe_intermediate_size = self.intermediate_size
        self.norm_topk_prob = True
        self.sparse_layers = list(range(self.num_hidden_layers))

    def mlp_shapes(self, layer: int) -> Shapes:
        if layer not in self.sparse_layers:
            yield from super().mlp_shapes(layer)
            return
        hidden, intermediate = self.hidden_size, self.moe_intermediate_size
        yield "mlp.gate.weight", (self.num_experts, hidden)
        for expert in range(self.num_experts):
            yield from gated_mlp_shapes(f"mlp.experts.{expert}", hidden, intermediate)

    def read_tensor(self, weights: Weights, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        # Transformers 5 can also save all of a layer's experts as two tensors.
        match = EXPERT_WEIGHT.fullmatch(name)
        both_name = self.checkpoint_name(weights, f"{match[1]}.gate_up_proj") if match else ""
        if not match or both_name not in weights:
            return super().read_tensor(weights, name, shape)
        (_, number, part), (outputs, inputs) = match.groups(), shape
        experts = both_name.removesuffix(".gate_up_proj")
        if part == "down":
            return weights.view(f"{experts}.down_proj", (self.num_experts, *shape))[int(number)]
        both = weights.view(both_name, (self.num_experts, 2 * outputs, inputs))
        return both[int(number), :outputs] if part == "gate" else both[int(number), outputs:]

    def may_quantize(self, name: str) -> bool:
        # A small error in the router would choose another expert.
        return not name.endswith(".mlp.gate.weight")

    def read_fraction(self, name: str) -> float:
        if ".experts." in name:
            return self.num_experts_per_tok / self.num_experts
        return super().read_fraction(name)


class MixtralConfig(ExpertsConfig):
    def __init__(self, settings: Settings) -> None:
        settings = settings.with_defaults(
            num_key_value_heads=8,
            max_position_embeddings=131072,
            rms_norm_eps=1e-5,
            rope_theta=1e6,
            num_experts=8,
            num_experts_per_tok=2,
        )
        settings.refuse("attention_bias")
        super().__init__(settings, has_window=settings.get("sliding_window") is not None)

    def checkpoint_name(self, weights: Weights, name: str) -> str:
        original = ".".join(_MIXTRAL_NAMES.get(part, part) for part in name.split("."))
        return name if name in weights else original


class Mixtral(Llama):
    config: ExpertsConfig

    def mlp(self, x: lm.Tensor, name: str) -> lm.Tensor:
        if name not in self.experts:
            return super().mlp(x, name)
        stack_indices, (gate, up, down) = self.experts[name]
        router_logits = self.linear(x, f"{name}.gate")
        is_chosen = _top_k_one_hot(router_logits, self.config.num_experts_per_tok)
        chosen = lm.max(lm.where(is_chosen, stack_indices, 0), axis=-1)
        top_logits = lm.sum(lm.where(is_chosen, router_logits[:, None], 0), axis=-1)
        softmax_over = top_logits if self.config.norm_topk_prob else router_logits
        routing_weights = lm.exp(top_logits - lm.logsumexp(softmax_over, axis=-1, keepdims=True))

        def expert(rows: lm.Tensor, index: lm.Tensor) -> lm.Tensor:
            y = lm.silu(self.product(rows, gate[index])) * self.product(rows, up[index])
            return self.product(column_parallel(y, "an expert"), down[index])

        outputs = apply_experts(expert, x[:, None], chosen, len(stack_indices))
        return lm.sum(routing_weights[:, :, None] * outputs, axis=1)

    @cached_property
    def experts(self) -> dict[str, tuple[NDArray[Any], list[MatrixStack]]]:
        """For each sparse MLP: where each expert is in the stacks, and the stacks themselves.

        Those are the gate, up and down matrices, with the experts in the file's order.
        """
        found, numbers = {}, range(self.config.num_experts)
        for name in (f"model.layers.{layer}.mlp" for layer in self.config.sparse_layers):
            parts = [
                [self.weights[f"{name}.experts.{i}.{part}_proj.weight"] for i in numbers]
                for part in ("gate", "up", "down")
            ]
            indices = file_order(parts[0])
            found[name] = indices, [MatrixStack([x[i] for i in indices.argsort()]) for x in parts]
        return found


def _top_k_one_hot(scores: lm.Tensor, k: int) -> lm.Tensor:
    """`[tokens, k, experts]`: whether the expert has that rank. Of equal scores, the first wins.

    Among so few experts, comparing all pairs at once is less work than the many steps of `top_k`.
    """
    own, other = scores[:, :, None], scores[:, None, :]
    numbers = lm.arange(scores.shape[1], dtype=lm.int32)
    is_ahead = lm.where(numbers < numbers[:, None], other >= own, other > own)
    ranks = lm.sum(is_ahead.astype(lm.int32), axis=-1, dtype=lm.int32)
    return ranks[:, None] == numbers[:k, None]
