"""Six small programs that between them need all that the graph can say."""

import numpy as np
import pytest
import torch
from support.cases import assert_matches, sample

import lumora as lm


def paged_attention():
    """Rows of unequal lengths attend to their own pages, two query heads to each cache head."""
    rows, pages, page, heads, size = 3, 3, 4, 2, 8
    queries = sample((rows, heads, 2, size))
    keys, values = sample((2, 11, page, heads, size), seed=1)
    table = np.random.default_rng(0).permutation(11)[: rows * pages].reshape(rows, pages)
    lengths = np.array([1, 12, 7], np.int32)

    def program(queries, keys, values, table, lengths):
        k, v = (
            x[table].reshape(rows, pages * page, heads, size).transpose(0, 2, 1, 3)
            for x in (keys, values)
        )
        live = lm.arange(pages * page) < lengths[:, None, None, None]
        return lm.softmax(lm.where(live, queries @ k.mT / size**0.5, -lm.inf), axis=-1) @ v

    def one_row(row):
        k, v = (x[table[row]].reshape(-1, heads, size)[: lengths[row]] for x in (keys, values))
        operands = (queries[row], k.swapaxes(0, 1), v.swapaxes(0, 1))
        return torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, operands))

    expected = np.stack([one_row(row).numpy() for row in range(rows)])
    return program, (queries, keys, values, table, lengths), expected


def gathered_experts():
    tokens, experts, gates = sample((5, 13)), sample((6, 13, 9), seed=1), sample((5, 2), seed=2)
    chosen = np.array([[0, 5], [2, 2], [4, 1], [5, 0], [3, 2]], np.int32)

    def program(tokens, chosen, gates):
        each = tokens[:, None, None, :] @ lm.asarray(experts)[chosen]
        return lm.sum(each[:, :, 0] * gates[..., None], axis=1)

    expected = np.einsum("ti,tkio,tk->to", tokens, experts[chosen], gates)
    return program, (tokens, chosen, gates), expected


def block_scaled_product():
    """Blocks of 32 weights are 16 bytes: the low nibbles first, then the high, less 8."""
    rows, columns, blocks = 3, 7, 4
    nibbles = np.random.default_rng(0).integers(0, 16, (columns, blocks, 32), np.uint8)
    packed = nibbles[..., :16] | nibbles[..., 16:] << 4
    weight_scales = sample((columns, blocks), lm.float16)
    x, x_scales = sample((rows, blocks, 32), lm.int8), sample((rows, blocks), seed=1)

    def program(x, x_scales):
        data = lm.asarray(packed)
        weights = lm.concat([data & 15, data >> 4], axis=-1).astype(lm.int32) - 8
        dots = lm.sum(x.astype(lm.int32)[:, None] * weights, axis=-1, dtype=lm.int32)
        return lm.sum(dots.astype(lm.float32) * x_scales[:, None] * weight_scales, axis=-1)

    weights = (nibbles - 8.0) * weight_scales[..., None]
    expected = np.einsum("rbi,rb,cbi->rc", x.astype(np.float64), x_scales, weights)
    return program, (x, x_scales), expected.astype(np.float32)


def padded_convolution():
    images, filters = sample((2, 3, 11, 9)), sample((5, 3, 3, 3), seed=1)

    def program(images):
        padded = lm.pad(images, ((0, 0), (0, 0), (1, 1), (2, 2)))
        patches = lm.sliding_window(lm.sliding_window(padded, 3, 2, step=2), 3, 3, dilation=2)
        return lm.sum(patches[:, None] * filters[:, :, None, None], axis=(2, 5, 6))

    operands = map(torch.tensor, (images, filters))
    expected = torch.conv2d(*operands, stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    return program, (images,), expected.numpy()


def recurrence():
    inputs, weights = sample((9, 2, 7)), sample((7, 7), seed=1) / 4

    def program(inputs):
        def step(hidden, x):
            hidden = lm.tanh(hidden @ weights + x)
            return hidden, hidden

        return lm.scan(step, lm.zeros((2, 7)), inputs)[1]

    states = [np.zeros((2, 7), np.float32)]
    for x in inputs:
        states.append(np.tanh(states[-1] @ weights + x))
    return program, (inputs,), np.stack(states[1:])


def threefry():
    """Threefry-2x32 with 20 rounds, on the known-answer vectors of Random123."""
    keys = np.array([[0, 0], [2**32 - 1] * 2, [0x13198A2E, 0x03707344]], np.uint32)
    counters = np.array([[0, 0], [2**32 - 1] * 2, [0x243F6A88, 0x85A308D3]], np.uint32)
    answers = [[0x6B200159, 0x99BA4EFE], [0x1CB996FC, 0xBB002BE7], [0xC4923A9C, 0x483DF7A0]]

    def program(keys, counters):
        schedule = [keys[:, 0], keys[:, 1], keys[:, 0] ^ keys[:, 1] ^ 0x1BD11BDA]
        a, b = counters[:, 0] + schedule[0], counters[:, 1] + schedule[1]
        for group in range(1, 6):
            for places in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
                a = a + b
                b = (b << places | b >> 32 - places) ^ a
            a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + group
        return lm.stack([a, b], axis=1)

    return program, (keys, counters), np.array(answers, np.uint32)


PROGRAMS = [
    paged_attention,
    gathered_experts,
    block_scaled_product,
    padded_convolution,
    recurrence,
    threefry,
]


def assert_close(result, expected):
    # Sums cancel, so their errors go by the size of the largest result.
    assert_matches(result, expected, ulps=8, scale=float(np.abs(expected).max()))


@pytest.mark.parametrize("make", PROGRAMS)
def test_the_interpreter_agrees_with_outside_values(make):
    program, arguments, expected = make()
    assert_close(lm.compile(program, device="reference")(*arguments), expected)


@pytest.mark.parametrize("make", PROGRAMS)
def test_compiled_code_agrees_with_the_interpreter(make):
    program, arguments, _ = make()
    expected = np.asarray(lm.compile(program, device="reference")(*arguments))
    assert_close(lm.compile(program, device="cpu", search=0)(*arguments), expected)
