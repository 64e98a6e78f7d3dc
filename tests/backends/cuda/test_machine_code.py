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
from lumora import nn
from lumora.backends.cuda import nvrtc
from lumora.models.architectures.llama import Llama, LlamaConfig
from lumora.models.checkpoints.settings import Settings
from lumora.models.layers.quantized import Quantized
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


class UntouchedQ4(frozenset):
    """As `--quantize q4` leaves it: the embedding has 8 bits."""

    def view(self, name, shape):
        if len(shape) == 1:
            return untouched(*shape)
        layout = Quantized.layout(shape, 8 if shape[0] == LLAMA_1B["vocab_size"] else 4)
        return Quantized(*(np.zeros(*plane) for plane in layout.values()))


def compile_llama(folder, layers, checkpoint=Untouched):
    path = folder / "config.json"
    path.write_text(json.dumps(LLAMA_1B | {"num_hidden_layers": layers}))
    config = LlamaConfig(Settings.read(path))
    weights = config.select(checkpoint())
    Model(Llama(config, weights, 8192, "float16", None), Source(folder), 8192, device="cuda")


def test_a_megakernel_does_not_grow_with_the_layers(monkeypatch, tmp_path):
    """The first layer and the last differ from those between."""
    built = compile_for(monkeypatch, 90)
    # Which regions get more than their default schedules depends on their share of the time.
    schedules.force(monkeypatch, lambda space: space({}))
    for layers in (5, 7):  # With fewer, a value that all of them read is not worth storing.
        compile_llama(tmp_path, layers)
    assert [few == many for few, many in zip(built[:2], built[2:], strict=True)] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("checkpoint", [Untouched, UntouchedQ4])
def test_llama_1b_has_no_spills(monkeypatch, tmp_path, capability, checkpoint):
    built = compile_for(monkeypatch, capability)
    compile_llama(tmp_path, 16, checkpoint)
    assert len(built) == 2  # For prompts, and for decoding.
    for megakernel in built:
        _, spilled, report = megakernel.machine_code()
        assert "bytes spill" in report and spilled == 0, report


def disassemble(built, folder):
    cubin, spilled, report = built.machine_code()
    assert spilled == 0 and "serialized" not in report, report
    (folder / "kernel.cubin").write_bytes(cubin)
    (program,) = (x.locate() for x in files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    return subprocess.run([program, folder / "kernel.cubin"], capture_output=True, text=True).stdout


PRODUCER = ["USETMAXREG", "SYNCS.ARRIVE", "SYNCS.PHASECHK"]


@pytest.mark.parametrize(
    ("capability", "instructions"),
    [(80, ["HMMA", "LDGSTS"]), (89, ["HMMA", "LDGSTS"]), (90, ["HGMMA", "UTMALDG", *PRODUCER])],
)
def test_a_matmul_uses_tensor_cores(monkeypatch, tmp_path, capability, instructions):
    built = compile_for(monkeypatch, capability)
    lm.compile(lm.matmul, device="cuda").prepare(*[untouched(4096, 4096)] * 2)
    listing = disassemble(built[0], tmp_path)
    assert [x for x in instructions if f" {x}" not in listing] == []


def test_a_producer_streams_weights_and_has_registers_to_give(monkeypatch, tmp_path):
    """The workers would wait for ever for registers that the launch had never been given."""
    built, matrix = compile_for(monkeypatch, 90), untouched(2048, 2048)
    matvec = lm.compile(lambda x: lm.asarray(matrix).astype(lm.float32) @ x, device="cuda")
    matvec.prepare(np.zeros(2048, np.float32))
    listing = disassemble(built[0], tmp_path)
    assert [x for x in ["UBLKCP", *PRODUCER] if f" {x}" not in listing] == []
    assert "Used 168 registers" in built[0].machine_code()[2]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("head", [64, 128])
def test_attention_has_no_spills(monkeypatch, tmp_path, capability, head):
    built = compile_for(monkeypatch, capability)
    attend = lm.compile(lambda *x: nn.attention(*x, causal=True), device="cuda")
    attend.prepare(*[untouched(4, 16, 4096, head)] * 3)
    assert "MMA." in disassemble(built[0], tmp_path)


@pytest.mark.parametrize(
    ("function", "may_flush"),
    [(lm.exp, False), (lm.sigmoid, False), (lambda x: 1 / (1 + lm.exp(x)), True)],
)
def test_an_exponential_is_flushed_only_where_that_cannot_show(monkeypatch, function, may_flush):
    built = compile_for(monkeypatch, 90)
    lm.compile(function, device="cuda").prepare(np.zeros(4096, np.float32))
    assert ("exp2_flushed(" in built[0].source) == may_flush


def test_nvrtc_writes_an_empty_log_to_memory_of_its_own(monkeypatch):
    """Python shares its one-byte strings, so NVRTC would change that byte in every file written."""

    def write_terminator(program, log):
        memoryview(log)[0] = 0

    monkeypatch.setattr(nvrtc._library(), "nvrtcGetProgramLogSize", lambda program: (0, 1))
    monkeypatch.setattr(nvrtc._library(), "nvrtcGetProgramLog", write_terminator)
    assert nvrtc.compile_source("", 80)[1] == ""


def test_every_kind_of_kernel_builds(monkeypatch):
    built = compile_for(monkeypatch, 80)
    compiled, operands = kernels.together([case() for case in kernels.ALL], device="cuda")
    compiled.prepare(operands)
    assert built[0].machine_code()[0].startswith(b"\x7fELF")
