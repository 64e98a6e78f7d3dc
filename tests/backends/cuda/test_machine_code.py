"""NVRTC builds for GPUs that are not here."""

import json
import subprocess
from importlib.metadata import files

import ml_dtypes
import numpy as np
import pytest
from support import kernels, schedules
from support.offline import compile_for

import lumora as lm
from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.model import Model
from lumora.models.source import Source

LLAMA_1B = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 2048, "head_dim": 64}
LLAMA_1B |= {"intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B |= {"max_position_embeddings": 8192}


def untouched(*shape):
    """Pages that are never read cost nothing."""
    return np.zeros(shape, np.uint16).view(ml_dtypes.bfloat16)


class Untouched(frozenset):
    """A checkpoint with whatever is asked for."""

    def view(self, name, shape):
        return untouched(*shape)


def compile_llama(folder, layers):
    path = folder / "config.json"
    path.write_text(json.dumps(LLAMA_1B | {"num_hidden_layers": layers}))
    config = LlamaConfig(Settings.read(path))
    weights = config.select(Untouched())
    Model(Llama(config, weights, 8192), Source(folder), 8192, device="cuda")


def test_a_megakernel_does_not_grow_with_the_layers(monkeypatch, tmp_path):
    """The first layer and the last differ from those between."""
    built = compile_for(monkeypatch, 90)
    # Which regions get more than their default schedules depends on their share of the time.
    schedules.force(monkeypatch, lambda space: space({}))
    for layers in (3, 5):
        compile_llama(tmp_path, layers)
    assert [few == many for few, many in zip(built[:2], built[2:], strict=True)] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_llama_1b_has_no_spills(monkeypatch, tmp_path, capability):
    built = compile_for(monkeypatch, capability)
    compile_llama(tmp_path, 16)
    assert len(built) == 2  # For prompts, and for decoding.
    for megakernel in built:
        _, spilled, report = megakernel.machine_code()
        assert "bytes spill" in report and spilled == 0, report


@pytest.mark.parametrize(("capability", "instruction"), [(80, "HMMA"), (89, "HMMA"), (90, "HGMMA")])
def test_a_matmul_uses_tensor_cores(monkeypatch, tmp_path, capability, instruction):
    built = compile_for(monkeypatch, capability)
    lm.compile(lm.matmul, device="cuda").prepare(*[untouched(4096, 4096)] * 2)
    cubin, spilled, report = built[0].machine_code()
    (tmp_path / "matmul.cubin").write_bytes(cubin)
    (program,) = (
        path.locate() for path in files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm"
    )
    listing = subprocess.run(
        [program, tmp_path / "matmul.cubin"], capture_output=True, text=True
    ).stdout
    copy = "UTMALDG" if capability == 90 else "LDGSTS"
    assert f" {instruction}." in listing and copy in listing
    assert spilled == 0 and "serialized" not in report


def test_every_kind_of_kernel_builds(monkeypatch):
    built = compile_for(monkeypatch, 80)
    compiled, operands = kernels.together([case() for case in kernels.ALL], device="cuda")
    compiled.prepare(operands)
    assert built[0].machine_code()[0].startswith(b"\x7fELF")
