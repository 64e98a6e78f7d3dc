"""DLPack passes a device's arrays in and out without a copy."""

import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import lumora as lm
from lumora.backends.cuda.emulator import open_h100_emulator
from lumora.graph.device_array import borrow

X = np.arange(24, dtype=np.float32).reshape(4, 6)
VIEWS = {"whole": lambda x: x, "transposed": lambda x: x.T, "unaligned": lambda x: x.flatten()[1:]}


def test_pytorch_takes_a_result_where_it_lies(cuda):
    names = ["float32", "bfloat16", "int8", "bool", "int64"]
    convert = lm.compile(lambda x: [x.astype(getattr(lm, name)) for name in names], device=cuda)
    taken = [(torch.from_dlpack(result), torch.from_dlpack(result)) for result in convert(X)]
    gc.collect()
    convert(-X)  # It would reuse any memory that had been freed.
    for name, (first, second) in zip(names, taken, strict=True):
        assert first.data_ptr() == second.data_ptr()
        assert first.is_cuda == (cuda == "cuda")
        assert torch.equal(first.cpu(), torch.from_numpy(X).to(getattr(torch, name)))


@pytest.mark.parametrize("view", VIEWS)
def test_a_borrowed_array_is_copied_only_if_kernels_cannot_read_it(view):
    class OnHost:
        def __dlpack__(self, stream):
            return tensor.__dlpack__()

    tensor = VIEWS[view](torch.from_numpy(X).to(torch.bfloat16))
    held = open_h100_emulator().hold(borrow(OnHost()))
    assert (held.address == tensor.data_ptr()) == (view == "whole")
    assert held.dtype == lm.bfloat16
    np.testing.assert_array_equal(np.asarray(held).astype(np.float32), VIEWS[view](X))


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS)
def test_pytorchs_tensors_are_arguments(view):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # What follows is still pending when the call is made.
        tensor = VIEWS[view](torch.from_numpy(X).cuda() * 2)
        result = torch.from_dlpack(lm.compile(lambda x: x + 1, device="cuda")(tensor))
        np.testing.assert_array_equal(result.cpu(), VIEWS[view](X) * 2 + 1)
    with pytest.raises(lm.LumoraError, match="on a GPU"):
        lm.compile(lambda x: x + 1)(tensor)


@pytest.mark.gpu
def test_a_result_outlives_its_readers_on_another_stream():
    add_one = lm.compile(lambda x: x + 1, device="cuda")
    result = torch.from_dlpack(add_one(X))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        result.clone()  # Loading a kernel or growing a pool could wait for the stream.
        torch.cuda._sleep(500_000_000)
        seen = result.clone()
    del result
    add_one(-X)
    torch.cuda.synchronize()
    np.testing.assert_array_equal(seen.cpu(), X + 1)


def test_without_a_gpu_one_line_says_why():
    without_extras = "import sys; sys.modules['jax'] = sys.modules['wgpu'] = None"
    program = f"{without_extras}; from lumora.cli import main; main(['devices'])"
    command = [sys.executable, "-c", program]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "300"}
    lines = subprocess.run(command, capture_output=True, text=True, env=hidden).stdout.splitlines()
    rows = {line.split()[0]: line for line in lines if line.strip()}
    assert "unusable" in rows["cuda"] and "NVIDIA driver" in rows["cuda"]
    assert "ready" in rows["cuda-emulator"]
    assert "install jax" in rows["xla"] and "install wgpu" in rows["webgpu"]
