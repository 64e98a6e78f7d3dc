"""The calls to NVIDIA's driver, through the real bindings, on a stand-in for the driver."""

import os
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]
IMPORTS = os.pathsep.join(map(str, [TESTS, TESTS.parent / "src"]))
PROGRAM = """
import ctypes, os
from concurrent.futures import ThreadPoolExecutor
import numpy as np, pytest
import lumora as lm
from lumora.backends.cuda import CudaBackend, driver, emulator, tuning
from support import plans, schedules, streams

schedules.force(pytest.MonkeyPatch(), lambda space: space({}))

def build(device, source):
    library = emulator.open_h100_emulator().build(source)
    emulator.open_h100_emulator().load(library)
    library.with_suffix(".image").write_bytes(bytes(library) + b"\\0")
    return library.with_suffix(".image")

load = CudaBackend.load
driver.NvidiaDevice.build = build
CudaBackend.load = lambda *args, rehearse: load(*args, rehearse=True)
assert lm.devices()["cuda"] == (True, "Stand-in, sm_90, 2 multiprocessors")
device = driver.open_driver()
for modes in (tuning.LAUNCH_MODES[:1], tuning.LAUNCH_MODES[-1:]):
    tuning.LAUNCH_MODES = modes
    device.fingerprint += "."  # So that the mode which was chosen before is not found.
    function = lm.compile(lambda x: plans.attention(lm, x), device="cuda")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(plans.check, function, plans.attention, 30).result()
    assert function.timeline(np.ones((30, 24), "f"))

class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

bindings = device.api
bindings.cuCtxPushCurrent(bindings.CUcontext(16))  # Another library is using another GPU.
x, count = np.arange(1000.0), lm.compile(lambda x: x + 1, device="cuda")
for _ in range(300):  # More than the stand-in has memory for, unless results are freed.
    x = Foreign(count(x))
assert x.__dlpack_device__() == (2, 0)
assert int(bindings.cuCtxPopCurrent()[1]) == 16
np.testing.assert_array_equal(count(x), np.arange(1000) + 301)

stand_in = ctypes.CDLL("libcuda.so.1")
count(x)
assert not stand_in.can_other_stream_overtake()  # It could overwrite `x` while that is read.
streams.check_a_result_outlives_its_readers(count, stand_in)
with pytest.raises(lm.LumoraError, match="on a GPU"):
    lm.compile(lambda x: x + 1)(x)
assert lm.device_memory("cuda") == 5 << 30
total = lm.State.zeros((1000,), lm.float64)
add = lm.compile(lambda x: setattr(total, "value", total.value + x), device="cuda")
with pytest.MonkeyPatch.context() as patch:  # Zeros are made on the device.
    patch.setattr(lm.State, "_move", lambda state, copy: copy if copy is state.latest else 1 / 0)
    add.prepare(np.ones(1000))
add(np.ones(1000))
np.testing.assert_array_equal(total.array, 1)
with pytest.raises(lm.LumoraError, match="out of memory"):
    CudaBackend().empty((2**30,), lm.float64)
if not (child := os.fork()):
    with pytest.raises(lm.LumoraError, match="after a fork"):
        count(x)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    (header,) = (path.locate() for path in files("nvidia-cuda-runtime") if path.name == "cuda.h")
    build = [
        "c++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-I",
        header.parent,
        "-Wl,-soname,libcuda.so.1",
    ]
    subprocess.run(
        [*build, TESTS / "support/libcuda.cpp", "-o", folder / "libcuda.so.1"], check=True
    )

    def run(program, major):
        settings = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": IMPORTS, "MAJOR": str(major)}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    return run


def test_launches_graphs_events_and_memory(run):
    done = run(PROGRAM, major=9)
    assert done.returncode == 0, done.stderr


def test_an_old_gpu_is_refused_by_name(run):
    done = run("import lumora; print(lumora.devices()['cuda'].description)", major=7)
    assert done.stdout == "Stand-in has compute capability 7.0, but 8.0 is needed\n"
