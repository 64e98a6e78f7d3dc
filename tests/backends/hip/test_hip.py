"""HIP with no GPU: its real compiler, its headers, and the matrix instructions in the emulator."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import kernels, schedules
from support.kernels import normal
from support.offline import compile_for_amd

import lumora as lm
from lumora.backends.hip import api, hiprtc
from lumora.backends.hip.architectures import ARCHITECTURES

TESTS, ROCM = Path(__file__).parents[2], Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
IMPORTS = os.pathsep.join(map(str, [TESTS, TESTS.parent / "src"]))
HEADERS = ["-D__HIP_PLATFORM_AMD__", "-I", ROCM / "include"]
needs_rocm = pytest.mark.skipif(
    not (ROCM / "include/hip").exists(), reason="run .ci/rocm /opt/rocm"
)


@pytest.mark.parametrize(
    ("wavefront", "instruction", "dtype", "flips"),
    [
        (64, "wave_mma 2x2", lm.bfloat16, False),
        (64, "wave_mma 4x1", lm.float16, True),
        (32, "wave_mma 2x4", lm.float16, False),
        (32, "wave_mma 8x1", lm.bfloat16, True),
    ],
)
def test_matrix_instructions_on_ragged_edges(monkeypatch, wavefront, instruction, dtype, flips):
    schedule = {"tile a0": 128, "tile a1": 64, "block1 size": 32, "sum1 instruction": instruction}
    schedules.force(monkeypatch, lambda space: space(schedule))
    a, b = normal(136, 88).astype(dtype), normal(*(88, 72)[:: -1 if flips else 1]).astype(dtype)

    def product(a, b):
        return a.astype(np.float32) @ (b.mT if flips else b).astype(np.float32)

    compiled = lm.compile(product, device=f"hip-emulator-{wavefront}")
    np.testing.assert_allclose(compiled(a, b), product(a, b), atol=2e-5)
    (kernel,) = compiled.report(a, b).kernels
    assert kernel.schedule["sum1 instruction"] == instruction and "wave_mma<" in kernel.source


@pytest.mark.parametrize("wavefront", [32, pytest.param(64, marks=pytest.mark.slow)])
def test_both_products_of_attention_on_matrix_instructions(monkeypatch, wavefront):
    schedules.force(monkeypatch, lambda space: space({"tile a0": 32, "block1 size": 64}))

    def attend(q, k, v):
        weights = lm.softmax(q.astype(lm.float32) @ k.astype(lm.float32).mT / 8)
        return weights.astype(v.dtype).astype(lm.float32) @ v.astype(lm.float32)

    given = [normal(*shape).astype(lm.float16) for shape in [(72, 64), (300, 64), (300, 40)]]
    q, k, v = (x.astype(float) for x in given)
    compiled = lm.compile(attend, device=f"hip-emulator-{wavefront}")
    expected = kernels.softmax(q @ k.T / 8) @ v
    assert np.linalg.norm(np.asarray(compiled(*given)) - expected) < 2**-11 * np.linalg.norm(
        expected
    )
    assert sum(x.source.count("wave_mma<") for x in compiled.report(*given).kernels) == 2


@needs_rocm
@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx1100"])
def test_the_megakernel_builds(monkeypatch, architecture):
    """The source depends only on the wavefront, so gfx942 builds gfx90a's other kernels."""
    cases = [] if architecture == "gfx90a" else [case() for case in kernels.ALL]
    cases += [(lm.matmul, [np.zeros((512, 512), x)] * 2) for x in (lm.float16, lm.bfloat16)]
    cases += [(lambda x: lm.sin(x) % lm.exp2(x) + lm.log2(lm.sqrt(x)), [np.zeros(9)])]
    built = compile_for_amd(monkeypatch, architecture)
    schedules.force(monkeypatch, lambda space: space({}))
    compiled, operands = kernels.together(cases, device="hip")
    compiled.prepare(operands)
    assert "wave_mma<f16" in built[0] and "wave_mma<bf16" in built[0]
    code = hiprtc.compile_source(built[0], architecture, ARCHITECTURES[architecture].flags)
    assert code.startswith(b"\x7fELF")
    assert all(x.encode() in code for x in (architecture, "lumora_megakernel.kd", "lumora_facts"))


@needs_rocm
def test_prototypes_and_constants_are_those_of_the_headers():
    start = "#include <hip/hip_runtime_api.h>\n#include <hip/hiprtc.h>\n"
    as_c = subprocess.check_output(["cc", "-E", *HEADERS, "-"], input=start, text=True)
    lines = [start, "#include <type_traits>", "template <class F> constexpr long kinds = 0;"]
    # Three bits for each argument: a pointer, or else the bytes of an integer.
    lines += ["template <class A, class... B> constexpr long kinds<void(A, B...)> ="]
    lines += ["8 * kinds<void(B...)> + (std::is_pointer_v<A> ? 3 : sizeof(A) / 4);"]
    for name, arguments in (api.RUNTIME | api.COMPILER).items():
        (declared,) = re.findall(rf"\b{name}\s*\(([^()]*)\)\s*;", as_c)
        pointers = ctypes.c_void_p, ctypes.c_char_p, *api.OUTPUTS
        ours = sum(
            (3 if x in pointers else ctypes.sizeof(x) // 4) * 8**i for i, x in enumerate(arguments)
        )
        lines.append(f'static_assert(kinds<void({declared})> == {ours}, "{name}");')
    lines += [f"static_assert({name} == {value});" for name, value in api.CONSTANTS.items()]
    command = ["c++", "-std=c++17", "-fsyntax-only", *HEADERS, "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    exported = subprocess.check_output(["nm", "-D", ROCM / "lib/libamdhip64.so"], text=True)
    assert set(api.RUNTIME) <= set(re.findall(r" T (\w+)", exported))


PROGRAM = """
import ctypes
import numpy as np, pytest
import lumora as lm
from lumora.backends.cuda import tuning
from lumora.backends.hip import HipEmulator64Backend, HipBackend, driver, hiprtc
from support import plans, schedules, streams

schedules.force(pytest.MonkeyPatch(), lambda space: space({}))

def build(source, target, flags):
    assert (target, flags) == ("gfx942:xnack-", ("-DWAVEFRONT=64",))
    emulator = HipEmulator64Backend().device
    emulator.load(library := emulator.build(source))
    library.with_suffix(".image").write_bytes(bytes(library) + b"\\0")
    return library.with_suffix(".image")

load, hiprtc.build, hiprtc.version = HipBackend.load, build, lambda: "6"
HipBackend.load = lambda *args, rehearse: load(*args, rehearse=True)
assert HipBackend().description == "Stand-in, gfx942, 2 compute units"
device = driver.open_driver()
for modes in (tuning.LAUNCH_MODES[:1], tuning.LAUNCH_MODES[-1:]):
    tuning.LAUNCH_MODES = modes
    device.fingerprint += "."  # So that the mode which was chosen before is not found.
    function = lm.compile(lambda x: plans.attention(lm, x), device="hip")
    plans.check(function, plans.attention, 30)
x, count = np.arange(1000.0), lm.compile(lambda x: x + 1, device="hip")
for _ in range(300):  # More than the stand-in has memory for, unless results are freed.
    x = count(x)
np.testing.assert_array_equal(x, np.arange(1000) + 300)
streams.check_a_result_outlives_its_readers(count, device.api)
device.api.hipGetDevice(ctypes.byref(current := ctypes.c_int()))
assert current.value == 1
assert lm.device_memory("hip") == 5 << 30
total = lm.State.zeros((1000,), lm.float64)
add = lm.compile(lambda x: setattr(total, "value", total.value + x), device="hip")
with pytest.MonkeyPatch.context() as patch:  # Zeros are made on the device.
    patch.setattr(lm.State, "_move", lambda state, copy: copy if copy is state.latest else 1 / 0)
    add.prepare(np.ones(1000))
add(np.ones(1000))
np.testing.assert_array_equal(total.array, 1)
with pytest.raises(lm.LumoraError, match="out of memory"):
    HipBackend().empty((2**30,), lm.float64)
"""


@needs_rocm
def test_launches_events_and_memory(tmp_path):
    (tmp_path / "lib").mkdir()
    build = ["c++", "-std=c++20", "-shared", "-fPIC", *HEADERS, TESTS / "support/libamdhip64.cpp"]
    subprocess.run([*build, "-o", tmp_path / "lib/libamdhip64.so"], check=True)

    def run(program, gpus):
        settings = {"ROCM_PATH": str(tmp_path), "PYTHONPATH": IMPORTS, "GPUS": str(gpus)}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    assert (done := run(PROGRAM, 1)).returncode == 0, done.stderr
    absent = run("import lumora as lm; lm.compile(lambda: 1, device='hip')()", 0)
    assert absent.stderr.endswith(
        "HIP has no AMD GPU to offer: check its driver, or use another device\n"
    )
