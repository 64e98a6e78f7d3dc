"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), and the short convolution before it.

Each head's state is a matrix `S` of `[key_dim, value_dim]`. A token decays it, corrects what it
recalls for the token's key towards the token's value, and reads it with the token's query:

    delta = beta * (v - exp(g) * k @ S);   S = exp(g) * S + outer(k, delta);   output = q @ S
"""

from typing import Any

import numpy as np

import lumora as lm

# Tokens that are taken at once. Longer chunks pass over the state less often, but take as much
# longer to solve, and waste more of a short step. It is a power of two.
_CHUNK = 16
_ROW, _COLUMN = np.indices((_CHUNK, _CHUNK))


def causal_conv(x: lm.Tensor, past: lm.Tensor, kernel: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
    """Convolves each channel of `[time, sequences, channels]` with its row of `kernel`.

    `past` has the inputs before these, as `[sequences, width - 1, channels]`. Gives the outputs,
    and the new `past`.
    """
    time: Any = x.shape[0]
    width: Any = kernel.shape[1]
    inputs = lm.concat([past.transpose(1, 0, 2), x], axis=0)
    taps = [inputs[i : i + time] * kernel[:, i] for i in range(width)]
    return sum(taps[1:], taps[0]), inputs[time : time + width - 1].transpose(1, 0, 2)


def chained_conv(
    x: lm.Tensor, past: lm.Tensor, kernel: lm.Tensor, offsets: lm.Tensor
) -> tuple[lm.Tensor, lm.Tensor]:
    """`causal_conv` for `[tokens, channels]`, in runs that `offsets` count from 0.

    `past` has the inputs before each token's run, or one row for all. Gives the outputs as one
    time step of a sequence for each token, and the `past` after every token.
    """
    width: Any = kernel.shape[1]
    tokens, taps, offsets = lm.arange(x.shape[0])[:, None], lm.arange(width), offsets[:, None]
    age, index = width - 1 - taps, lm.clip(taps + offsets, 0, width - 2)
    before = past[0][index] if past.shape[0] == 1 else past[tokens, index]
    inputs = lm.where((age <= offsets)[..., None], x[lm.maximum(tokens - age, 0)], before)
    return lm.sum(inputs * kernel.T, axis=1)[None], inputs[:, 1:]


def chained_delta_rule(
    states: lm.Tensor, *inputs: lm.Tensor, offsets: lm.Tensor
) -> tuple[lm.Tensor, lm.Tensor]:
    """`gated_delta_rule` for the runs of `chained_conv`. Gives the state after every token."""
    has_one_run = states.shape[0] == 1

    def step(state: lm.Tensor, token: Any) -> tuple[lm.Tensor, tuple[lm.Tensor, lm.Tensor]]:
        if not has_one_run:
            offset, first, *token = token
            state = lm.where(offset == 0, first, state)
        output, state = gated_delta_rule(state, *(x[None] for x in token))
        return state, (output[0], state)

    starts = () if has_one_run else (offsets, states)
    outputs, after = lm.scan(step, states[0], (*starts, *(x[0] for x in inputs)))[1]
    return outputs[None], after


def gated_delta_rule(
    state: lm.Tensor, q: lm.Tensor, k: lm.Tensor, v: lm.Tensor, g: lm.Tensor, beta: lm.Tensor
) -> tuple[lm.Tensor, lm.Tensor]:
    """The outputs, `[time, ..., value_dim]`, and the last state.

    `state` is `[..., key_dim, value_dim]`, `q`, `k` and `v` are `[time, ..., dim]`, and `g` and
    `beta` are `[time, ...]`. The axes of `q` and `k` in between may be 1, to be shared by heads.
    """
    time: Any = v.shape[0]
    if time != 1:
        return _in_chunks(state, q, k, v, g, beta)
    decay = lm.exp(g[0])[..., None]
    q_recall, k_recall = (lm.sum(x[0][..., None] * state, axis=-2) * decay for x in (q, k))
    delta = beta[0][..., None] * (v[0] - k_recall)
    # The output is found from the old state too, so that the new one is only written.
    output = q_recall + lm.sum(q[0] * k[0], axis=-1, keepdims=True) * delta
    return output[None], decay[..., None] * state + k[0][..., None] * delta[..., None, :]


def _in_chunks(state: lm.Tensor, *inputs: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
    """The same with matrix products, which pass over the state once for each chunk.

    A token's delta depends on the earlier deltas of its chunk through their keys. So with `S` as
    the state before the chunk, and `g` summed from there, the deltas solve a triangular system:

        delta[i] + beta[i] * sum(exp(g[i] - g[j]) * (k[i] @ k[j]) * delta[j] for j < i)
            = beta[i] * (v[i] - exp(g[i]) * k[i] @ S)
    """
    q, k, v = (lm.moveaxis(_chunks(x), 1, -2) for x in inputs[:3])
    g, beta = (lm.moveaxis(_chunks(x), 1, -1) for x in inputs[3:])
    is_causal = _COLUMN <= _ROW
    # Each span of `g` is summed by itself: a difference of two running sums would lose the small
    # decays that follow a large one.
    g_until = lm.where(is_causal, g[..., None, :], 0)
    g_between = g_until @ (_COLUMN < _ROW).astype(np.float32)
    decays = lm.where(is_causal, lm.exp(g_between), 0)
    solver = _unit_lower_inverse(beta[..., None] * decays * (k @ k.mT)) * beta[..., None, :]
    from_start, to_end = lm.exp(lm.sum(g_until, axis=-1, keepdims=True)), decays[..., -1, :, None]

    def step(state: lm.Tensor, chunk: tuple[lm.Tensor, ...]) -> tuple[lm.Tensor, lm.Tensor]:
        q, k, v, solver, scores, from_start, to_end = chunk
        delta = solver @ (v - from_start * (k @ state))
        output = from_start * (q @ state) + scores @ delta
        return from_start[..., -1:, :] * state + k.mT @ (to_end * delta), output

    scores = decays * (q @ k.mT)
    state, outputs = lm.scan(step, state, (q, k, v, solver, scores, from_start, to_end))
    time = lm.arange(inputs[0].shape[0])
    return lm.moveaxis(outputs, -2, 1)[time // _CHUNK, time % _CHUNK], state


def _chunks(x: lm.Tensor) -> lm.Tensor:
    """From `[time, ...]` to `[chunks, chunk, ...]`. The zeros at the end change no state."""
    time: Any = x.shape[0]
    index = lm.arange((time + _CHUNK - 1) // _CHUNK)[:, None] * _CHUNK + lm.arange(_CHUNK)
    is_token = (index < time).reshape(*index.shape, *[1] * (x.ndim - 1))
    return lm.where(is_token, x[lm.minimum(index, time - 1)], 0)


def _unit_lower_inverse(a: lm.Tensor) -> lm.Tensor:
    """The inverse of the identity plus the part of `a` below its diagonal.

    Each round joins pairs of inverted blocks on the diagonal. A power series would be shorter,
    but it cancels badly when keys repeat.
    """

    def between_blocks(size: int) -> lm.Tensor:
        return lm.where(((_ROW ^ _COLUMN) // size == 1) & (_COLUMN < _ROW), a, 0)

    inverse = lm.asarray(np.eye(_CHUNK, dtype=np.float32)) - between_blocks(1)
    for size in (2**i for i in range(1, _CHUNK.bit_length() - 1)):
        inverse = inverse - inverse @ between_blocks(size) @ inverse
    return inverse
