import numpy as np
import pytest
import torch
from support import fusion
from support.tiny_llama import save_llama

import lumora as lm
from lumora.backends.cpu import backend
from lumora.backends.cpu.targets import I16
from lumora.compiler.ir.buffers import Panel
from lumora.compiler.target import Target
from lumora.models import load
from lumora.runtime import program


def test_prefill_and_decode_lay_out_each_matrix_alike(tmp_path):
    """Or the weights would be in memory twice. A row has as many blocks as a panel has rows."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}
    sizes["intermediate_size"] = 576
    model = load(
        save_llama(tmp_path, dtype=torch.bfloat16, **sizes), quantize="q8", device="reference"
    )
    prefill, decode = (
        fusion.fused(report.graph, Target(32, 16, 2, dots=(I16,))).layouts
        for report in model.reports().values()
    )
    codes = [weight for weight in decode if weight.dtype == "int8" and decode[weight]]
    assert len(codes) > 10
    assert [prefill[weight] for weight in codes] == [Panel(0, 16, 2)] * len(codes)
    assert [decode[weight] for weight in codes] == [Panel(0, 16, 2)] * len(codes)


@pytest.mark.parametrize("dtype", [lm.float32, lm.float64, lm.int8])
def test_squares_are_transposed_in_registers(dtype):
    x = np.arange(70 * 50).reshape(70, 50).astype(dtype)
    compiled = lm.compile(lambda x: x.T)
    assert np.array_equal(compiled(x), x.T)
    assert "SHUFFLE_TWO" in compiled.report(x).kernels[0].source


def test_a_state_is_prefetched_in_the_call_that_writes_to_it():
    """As a decoder's keys are. Being written to does not bring the rest of it into a cache."""
    rows = np.random.default_rng(0).standard_normal((1 << 17, 64), np.float32)
    state, row = lm.State(rows.copy()), np.ones(64, np.float32)

    def step(x):
        state.value = state.value.at[0].set(x)
        return state.value @ x

    compiled = lm.compile(step, search=0)
    rows[0] = row
    np.testing.assert_allclose(compiled(row), rows @ row, atol=1e-4)
    assert any("FETCH(" in kernel.source for kernel in compiled.report(row).kernels)


def test_each_matrix_of_a_gathered_stack_is_contiguous():
    rng = np.random.default_rng(0)
    stack, x = rng.standard_normal((5, 70, 48), np.float32), rng.standard_normal(48, np.float32)
    compiled, chosen = lm.compile(lambda x, i: lm.asarray(stack)[i] @ x, search=0), np.array([3, 1])
    np.testing.assert_allclose(compiled(x, chosen), stack[chosen] @ x, atol=1e-4)
    layouts = fusion.fused(compiled.report(x, chosen).graph, Target(32, 16, 2)).layouts
    assert list(layouts.values()) == [Panel(axis=1, width=16, stacked=1)]


@pytest.mark.parametrize(("rows", "is_cold"), [(1 << 9, False), (1 << 14, True)])
@pytest.mark.parametrize("streams", [1, 4])
def test_a_weight_is_streamed_as_the_processor_prefers(rows, is_cold, streams, monkeypatch):
    """A weight that a cache can hold must stay there."""
    traits = {"streams": streams, "has_fast_non_temporal": streams == 1}
    monkeypatch.setattr(backend, "streaming", lambda _: traits)
    monkeypatch.setattr(program, "open_backend", lambda *_: backend.CpuBackend(2))
    weight = np.random.default_rng(0).standard_normal((rows, 640), np.float32)
    compiled, x = lm.compile(lambda x: lm.asarray(weight) @ x, search=0), np.ones(640, np.float32)
    np.testing.assert_allclose(compiled(x), weight @ x, atol=1e-3)
    (kernel,) = compiled.report(x).kernels
    assert ("FETCH_ONCE(" in kernel.source) == (is_cold and streams == 1)
    if is_cold:
        assert kernel.schedule["sum1 registers"] == f"1x{2 * streams}"
