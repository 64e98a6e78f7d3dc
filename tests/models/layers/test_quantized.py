"""Quantised matrices, against the gguf package's reading of the same codes."""

import gguf
import numpy as np
import pytest
import torch
from support.tiny_llama import random_ids, reference_model, relative_error, save_llama

import lumora as lm
from lumora.models import load
from lumora.models.layers.quantized import Quantized
from lumora.models.quantization.rounding import round_blocks

KINDS = {8: gguf.GGMLQuantizationType.Q8_0, 4: gguf.GGMLQuantizationType.Q4_0}
widths = pytest.mark.parametrize("bits", KINDS)
devices = pytest.mark.parametrize("device", ["reference", "cpu"])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def quantize(matrix, bits):
    codes, scales = round_blocks(matrix, bits)
    rows, blocks = len(matrix), matrix.shape[1] // 32
    return Quantized(codes.reshape(rows, blocks, -1).copy(), scales.reshape(rows, blocks))


def dequantize(matrix, bits):
    blocks = np.concatenate([matrix.scales[..., None].view("u1"), matrix.codes.view("u1")], -1)
    return gguf.dequantize(blocks.reshape(len(blocks), -1), KINDS[bits])


def rounded(x, dtype=np.int8):
    """The activations that a product sees, in float64."""
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    scale = np.abs(blocks).max(-1, keepdims=True) / np.float32(np.iinfo(dtype).max)
    steps = np.rint(blocks / np.where(scale > 0, scale, 1))
    return (steps.astype(np.float64) * scale).reshape(x.shape)


@widths
def test_rounding_is_at_least_as_close_as_ggufs(bits):
    matrix = normal(64, 256)
    matrix[0, :32] = 0
    matrix[1, :32] *= 1e-9
    ours, theirs = quantize(matrix, bits), gguf.quantize(matrix, KINDS[bits])
    assert ours.nbytes == theirs.nbytes
    assert not dequantize(ours, bits)[:2, :32].any()
    error = relative_error(gguf.dequantize(theirs, KINDS[bits]), matrix)
    assert relative_error(dequantize(ours, bits), matrix) < {8: 1, 4: 0.97}[bits] * error


@widths
@devices
@pytest.mark.parametrize("tokens", [1, 7])
def test_products(bits, device, tokens):
    matrix, x = quantize(normal(37, 96), bits), normal(tokens, 96)
    x[0, 32:64] = 0
    x[-1] *= 1e4
    actual = np.asarray(lm.compile(matrix.product, device=device)(x))
    expected = rounded(x) @ dequantize(matrix, bits).T.astype(np.float64)
    assert max(map(relative_error, actual, expected)) < 1e-6


@widths
@devices
def test_the_largest_codes_do_not_saturate(bits, device):
    codes = np.full((37, 3, 32), -127, "i1") if bits == 8 else np.full((37, 3, 16), 255, "u1")
    matrix, x = Quantized(codes, np.ones((37, 3), np.float16)), np.ones((7, 96), np.float32)
    x[::2] = -1
    actual = np.asarray(lm.compile(matrix.product, device=device)(x))
    np.testing.assert_allclose(actual, x @ dequantize(matrix, bits).T, rtol=1e-6)


@widths
@devices
def test_zeros_give_zeros_and_nan_spreads(bits, device):
    x = np.zeros((7, 96), np.float32)
    x[1], x[2, 40] = 1e-42, np.nan
    y = np.asarray(lm.compile(quantize(normal(37, 96), bits).product, device=device)(x))
    assert not y[:2].any()
    assert np.isnan(y[2]).all()


@widths
@devices
def test_rows(bits, device):
    matrix, indices = quantize(normal(37, 96), bits), np.array([36, 0, 5, 5], np.int32)
    actual = np.asarray(lm.compile(matrix.rows, device=device)(indices))
    np.testing.assert_array_equal(actual, dequantize(matrix, bits)[indices])


def emulated_logits(folder, ids, bits, activations=np.int8):
    """Transformers, with the weights and the inputs of its products rounded."""
    model = reference_model(folder)
    tied = model.config.tie_word_embeddings
    for name, module in model.named_modules():
        linear = isinstance(module, torch.nn.Linear)
        table = isinstance(module, torch.nn.Embedding) and not tied
        if (linear or table) and module.weight.shape[1] % 32 == 0:
            width = 8 if name == "lm_head" else bits
            weight = dequantize(quantize(module.weight.data.numpy(), width), width)
            module.weight.data = torch.from_numpy(weight)
            if linear:
                dtype = np.int16 if name == "lm_head" else activations
                module.register_forward_pre_hook(
                    lambda _, x, dtype=dtype: torch.from_numpy(rounded(x[0].numpy(), dtype)).float()
                )
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@widths
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True, "intermediate_size": 64, "dtype": torch.bfloat16},
        {"attention_bias": True},
    ],
    ids=str,
)
def test_logits(tmp_path, fine_rounding, bits, settings):
    # One int8 activation that rounds the other way moves every later logit. The products' tests
    # cover int8, so both sides take int16 here, and the bound stays tight.
    folder, ids = save_llama(tmp_path, **settings), random_ids(12)
    logits = load(folder, quantize=f"q{bits}", kv_cache="float32", device="reference").logits(ids)
    assert relative_error(logits, emulated_logits(folder, ids, bits, np.int16)) < 1e-4


def test_compiled_generation(tmp_path):
    folder, ids = save_llama(tmp_path, num_hidden_layers=1), random_ids(12)
    model = load(folder, quantize="q4", context=32)
    tokens = list(model.generate(ids, max_tokens=6, ignore_eos=True))
    assert tokens == emulated_logits(folder, ids + tokens, 4)[11:-1].argmax(-1).tolist()
