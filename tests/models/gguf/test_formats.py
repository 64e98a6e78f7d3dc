"""Each quantised type against the `gguf` package's dequantisation, on random bits."""

import gguf
import numpy as np
import pytest
from support.tiny_gguf import random_blocks
from support.tiny_llama import relative_error

import lumora as lm
from lumora.models.gguf.formats import FORMATS

OUTPUTS, INPUTS = 64, 512


def random_matrix(name):
    kind = gguf.GGMLQuantizationType[name]
    raw = random_blocks(kind, (OUTPUTS, INPUTS))
    planes = FORMATS[name].planes(raw.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))
    planes = {key: x.reshape(OUTPUTS, -1, *x.shape[1:]) for key, x in planes.items()}
    return FORMATS[name].matrix(planes), gguf.quants.dequantize(raw, kind)


def exact_inputs(tokens):
    """Whole numbers, with 127 in each block of 16: rounding them to int8 changes nothing."""
    x = np.random.default_rng(1).integers(-127, 128, (tokens, INPUTS // 16, 16))
    x[..., 3] = 127
    return x.reshape(tokens, INPUTS).astype(np.float32)


def is_8_bits(name):
    return name in ("Q8_0", "IQ4_NL")


@pytest.mark.parametrize("name", FORMATS)
def test_no_bit_is_lost(name):
    matrix, weights = random_matrix(name)
    np.testing.assert_array_equal(matrix.rows(lm.arange(OUTPUTS)), weights)


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_keeps_its_size(name):
    weights, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    more = {"Q2_K": 16, "Q3_K": 4, "Q4_K": 4, "Q5_K": 4, "IQ4_NL": 16}.get(name, 0)
    matrix, _ = random_matrix(name)
    assert (matrix.size, matrix.nbytes) == (
        OUTPUTS * INPUTS,
        matrix.size // weights * (nbytes + more),
    )


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_errs_only_by_the_rounding_of_its_input(name):
    matrix, weights = random_matrix(name)
    x = np.random.default_rng(2).normal(size=(3, INPUTS)).astype(np.float32)
    blocks = x.reshape(3, -1, 16 if name in ("Q2_K", "Q6_K") else 32)
    step = np.abs(blocks).max(axis=-1, keepdims=True) / np.float32(127)
    rounded = (np.rint(blocks / step) * step).reshape(x.shape).astype(np.float64)
    y = np.asarray(matrix.product(lm.asarray(x)))
    assert relative_error(y, rounded @ weights.T) < 1e-6
    assert relative_error(y, x @ weights.T) < 1 / 127


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        pytest.param("Q2_K", 1, marks=pytest.mark.slow),
        ("Q3_K", 1),
        ("Q5_K", 1),
        ("Q6_K", 1),
        *(pytest.param(x, 7, marks=pytest.mark.slow) for x in FORMATS if not is_8_bits(x)),
    ],
)
def test_compiled_products_are_exact_and_use_dot_instructions(
    name, tokens, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path))  # A cached plan would print nothing.
    monkeypatch.setenv("LUMORA_DEBUG", "2")
    (matrix, weights), x = random_matrix(name), exact_inputs(tokens)
    y = np.asarray(lm.compile(matrix.product, search=0)(x))
    assert relative_error(y, x.astype(np.float64) @ weights.T) < 1e-6
    assert "dot_" in "".join(capfd.readouterr())
