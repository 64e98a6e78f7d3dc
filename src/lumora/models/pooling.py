"""sentence-transformers' modules after the encoder: Pooling, and then Dense and Normalize."""

from collections.abc import Callable

import lumora as lm
from lumora import nn
from lumora.models.checkpoints.settings import Settings
from lumora.models.checkpoints.weights import Weights
from lumora.models.layers.activations import gelu
from lumora.models.source import Source

# Each mode and its flag in older checkpoints, in the order in which results are concatenated.
_POOLINGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
Activation = Callable[[lm.Tensor], lm.Tensor]
_TORCH_ACTIVATIONS: dict[str, Activation] = {
    "Identity": lambda x: x,
    "Tanh": lm.tanh,
    "Sigmoid": lm.sigmoid,
    "ReLU": lm.relu,
    "GELU": gelu,
    "SiLU": lm.silu,
}
SMALLEST_NORM = 1e-12  # As in PyTorch's `normalize`, so that a zero vector stays zero.


def torch_activation(settings: Settings, name: str, default: str) -> Activation:
    """The function for a setting that names a class of `torch.nn`. Nothing is imported."""
    module, _, class_name = str(settings.get(name, f"torch.nn.{default}")).rpartition(".")
    if not f"{module}.".startswith("torch.nn.") or class_name not in _TORCH_ACTIVATIONS:
        settings.only(name, *(f"torch.nn.{x}" for x in _TORCH_ACTIVATIONS))
    return _TORCH_ACTIVATIONS[class_name]


class Pooling:
    def __init__(self, settings: Settings) -> None:
        flagged = [mode for mode, flag in _POOLINGS.items() if settings.flag(flag)]
        given = settings.get("pooling_mode", flagged or "mean")
        self.modes: list[str] = given if isinstance(given, list) and given else [given]
        known = all(mode in list(_POOLINGS) for mode in self.modes)
        settings.expect(known, "pooling_mode", f"among {', '.join(_POOLINGS)}")
        self.include_prompt = settings.flag("include_prompt", default=True)

    def __call__(self, x: lm.Tensor, lengths: lm.Tensor, starts: lm.Tensor | None) -> lm.Tensor:
        """A vector for each row of `[batch, length, hidden]`, from its start up to its length."""
        if starts is not None:
            starts = lm.minimum(starts, lengths - 1)  # Truncation may have cut into the prompt.
        return lm.concat([_pooled(x, lengths, starts, mode) for mode in self.modes], axis=-1)


def _pooled(x: lm.Tensor, lengths: lm.Tensor, starts: lm.Tensor | None, mode: str) -> lm.Tensor:
    if mode == "cls":
        return x[:, 0] if starts is None else x[lm.arange(x.shape[0]), starts]
    if mode == "lasttoken":
        return x[lm.arange(x.shape[0]), lengths - 1]
    positions = lm.arange(x.shape[1])[:, None]
    is_pooled = positions < lengths[:, None, None]
    if starts is not None:
        is_pooled = is_pooled & (positions >= starts[:, None, None])
    if mode == "max":
        return lm.max(lm.where(is_pooled, x, -lm.inf), axis=1)

    def weight_before(ends: lm.Tensor) -> lm.Tensor:
        count = ends[:, None].astype(lm.float32)
        return count * (count + 1) / 2 if mode == "weightedmean" else count

    if mode == "weightedmean":
        x = x * (positions + 1).astype(lm.float32)
    total, weight = lm.sum(lm.where(is_pooled, x, 0), axis=1), weight_before(lengths)
    if starts is not None:
        weight = weight - weight_before(starts)
    return total / (lm.sqrt(weight) if mode == "mean_sqrt_len_tokens" else weight)


def normalize(x: lm.Tensor) -> lm.Tensor:
    return x / lm.maximum(lm.sqrt(lm.sum(x * x, axis=-1, keepdims=True)), SMALLEST_NORM)


class Dense:
    """A linear layer and its activation, with a folder of its own for settings and weights."""

    def __init__(self, source: Source, folder: str, in_features: int) -> None:
        settings = source.settings(f"{folder}/config.json")
        for name in ("module_input_name", "module_output_name"):
            settings.only(name, "sentence_embedding")
        fits = settings.size("in_features") == in_features
        settings.expect(fits, "in_features", f"{in_features}, which the module before it gives")
        self._source, self._folder = source, folder
        self.out_features = settings.size("out_features")
        self._activation = torch_activation(settings, "activation_function", "Tanh")
        self._has_residual = settings.flag("use_residual")
        self._shapes: dict[str, tuple[int, ...]] = {
            "linear.weight": (self.out_features, in_features)
        }
        if settings.flag("bias", default=True):
            self._shapes["linear.bias"] = (self.out_features,)
        if self._has_residual and in_features != self.out_features:
            self._shapes["residual.weight"] = self._shapes["linear.weight"]

    def load(self, weights: Weights) -> None:
        """Its tensors join the encoder's `weights`, so that a `.lumora` file holds them too."""
        is_packed = f"{self._folder}/linear.weight" in weights
        source, file = self._source, f"{self._folder}/model.safetensors"
        own = weights if is_packed else Weights(source.name, source.weight_files(file))
        self._arrays = {}
        for name, shape in self._shapes.items():
            packed = f"{self._folder}/{name}"
            array = own.view(packed if is_packed else name, shape)
            self._arrays[name] = weights.viewed[packed] = array

    def __call__(self, x: lm.Tensor) -> lm.Tensor:
        params = {name: lm.asarray(w).astype(lm.float32) for name, w in self._arrays.items()}
        y = self._activation(nn.linear(x, params["linear.weight"], params.get("linear.bias")))
        if "residual.weight" in params:
            x = nn.linear(x, params["residual.weight"])
        return y + x if self._has_residual else y
