"""Replaces a Transformers model's attention while it is traced, and refuses unknown variants."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from lumora.models.importing.definition import NotImportableError
from lumora.models.importing.tracing import recorder
from lumora.models.importing.tracing.recorder import Recorded

# These arguments have no effect in inference, or repeat what the mask and the operands say.
_IGNORED = {"dropout", "is_causal", "sliding_window", "position_ids", "cache_position", "use_cache"}
_IGNORED |= {"deterministic", "return_dict", "logits_to_keep"}
_EXTRAS = {"position_bias": "bias", "s_aux": "sinks"}
_SAMPLED_QUERIES = 32  # Rows of a mask that are checked. All of a long one would take too long.


class ProbedAttention:
    """Attention for the probe, which runs on random numbers. It computes what the library would.

    `length` is the decoder's sequence length in this run, and `limit` is its maximum.
    """

    def __init__(self, length: int, limit: int) -> None:
        self.length, self._limit = length, limit
        self._windows: list[Callable[[], int | None]] = []

    def mask(self, shape: tuple[int, ...], visible: Callable[..., Any]) -> torch.Tensor:
        """A mask is filled with its number, so that one which the model has changed is noticed."""
        self._windows.append(cache(lambda: _window(visible, self._limit)))
        return torch.full(shape, float(len(self._windows)))

    def attend(self, operands: list[Any], mask: Any, fields: dict[str, Any]) -> torch.Tensor:
        (q, k, v, *_), window = operands, self._window_of(mask)
        if q.shape[0] != 1 or q.shape[1] % k.shape[1] or k.shape[1] != v.shape[1]:
            raise NotImportableError(
                f"its attention has queries of {q.shape} and keys of {k.shape}"
            )
        if q.shape[2] == k.shape[2] == self.length:
            if window is None:
                raise NotImportableError("its tokens attend to later ones")
            sliding_window = window if window < self._limit else None
            fields = {"kind": "attention", **fields, "window": sliding_window}
            if sliding_window and "bias" in fields["extras"]:
                raise NotImportableError("its attention has both a sliding window and a bias")
        elif window is not None:
            raise NotImportableError("it masks the encoder's positions")
        else:
            kind = "cross_attention" if q.shape[2] == self.length else "encoder_attention"
            fields = {"kind": kind, **fields}
        result = _attention(operands, fields, window)
        return recorder.current.get().record(fields, operands, result.shape, result)

    def _window_of(self, mask: Any) -> int | None:
        if mask is None:
            return None
        is_float = torch.is_tensor(mask) and mask.is_floating_point()
        number = float(mask.flatten()[0]) if is_float else 0
        if number not in range(1, len(self._windows) + 1) or not (mask == number).all():
            raise NotImportableError("it makes or changes the mask of attention itself")
        return self._windows[int(number) - 1]()


class TracedAttention:
    """Attention for the trace. Each call reuses the settings that the `probed` run found."""

    length = None  # The probe has checked all that depends on it.

    def __init__(self, probed: list[Recorded]) -> None:
        found = (x.fields for x in probed if x.fields["kind"].endswith("attention"))
        self._probed: Iterator[dict[str, Any]] = found

    def mask(self, shape: tuple[int, ...], visible: Callable[..., Any]) -> torch.Tensor:
        return torch.zeros(()).expand(shape)

    def attend(self, operands: list[Any], mask: Any, fields: dict[str, Any]) -> torch.Tensor:
        q, _, v, *_ = operands
        shape = 1, q.shape[2], q.shape[1], v.shape[3]
        return recorder.current.get().record(next(self._probed), operands, shape)


class _UniformTables(TorchFunctionMode):
    """Lets a mask index a constant table out of bounds, such as each token's image in pure text."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, indices = args
            is_lookup = len(indices) == table.ndim and all(map(torch.is_tensor, indices))
            if is_lookup and table.unique().numel() == 1:
                shape = torch.broadcast_shapes(*(x.shape for x in indices))
                return table.flatten()[0].expand(shape)
        return func(*args, **kwargs or {})


def _window(visible: Callable[..., Any], limit: int) -> int | None:
    """How many of the latest positions a query sees, up to `limit`. None if it sees them all."""
    keys, zero = torch.arange(limit), torch.zeros((), dtype=torch.long)

    def row(query: int) -> torch.Tensor:
        with _UniformTables():
            return torch.as_tensor(visible(zero, zero, torch.tensor(query), keys)).expand(limit)

    window = int(row(limit - 1).sum())
    spread = torch.linspace(0, limit - 1, _SAMPLED_QUERIES).long().tolist()
    queries = {min(x + step, limit - 1) for x in (*spread, window) for step in (0, 1)}
    if all(row(query).all() for query in queries):
        return None
    if not all(torch.equal(row(x), (keys <= x) & (keys > x - window)) for x in queries):
        raise NotImportableError("its mask is neither causal, a sliding window nor full")
    return window


def _attention(operands: list[Any], fields: dict[str, Any], window: int | None) -> torch.Tensor:
    """What `layers/attention.py` computes, in PyTorch, to compare with the model's own."""
    q, k, v, *rest = operands
    extras = dict(zip(fields["extras"], rest, strict=True))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * fields["scale"]
    if cap := fields["softcap"]:
        scores = torch.tanh(scores / cap) * cap
    scores = scores + extras.get("bias", 0)
    if window is not None:
        distances = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        scores = scores.masked_fill((distances < 0) | (distances >= window), -torch.inf)
    y = scores.softmax(-1) @ v
    if "sinks" in extras:
        y = y * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - extras["sinks"].view(-1, 1, 1))
    return y.transpose(1, 2).contiguous()


def _attention_function(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    given = {name: x for name, x in options.items() if x is not None and x is not False}
    if unknown := given.keys() - _IGNORED - _EXTRAS.keys():
        raise NotImportableError(f"its attention takes {min(unknown)}, which is not implemented")
    active = recorder.current.get()
    extras = {ours: active.value_of(given[name]) for name, ours in _EXTRAS.items() if name in given}
    if "bias" in extras:
        extras["bias"] = extras["bias"].expand(*query.shape[:3], key.shape[2])
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    fields = {"scale": scale, "softcap": softcap, "extras": list(extras)}
    operands = [query, key, value, *extras.values()]
    return active.attention.attend(operands, attention_mask, fields), None


def _mask_function(*, q_length: Any, kv_length: Any, mask_function: Any, **_: Any) -> torch.Tensor:
    """The model is run on one sequence, with no padding and no cache."""
    return recorder.current.get().attention.mask((1, 1, q_length, kv_length), mask_function)


AttentionInterface.register(recorder.NAME, _attention_function)
AttentionMaskInterface.register(recorder.NAME, _mask_function)
