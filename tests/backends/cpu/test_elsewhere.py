"""Devices and compilers from other packages, and a real model on the other devices."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
from support import kernels

import lumora as lm
from lumora import models
from lumora.backends.cpu import CpuBackend
from lumora.backends.cpu.toolchain import HEADERS, Toolchain

TESTS = Path(__file__).parents[2]
ON_THE_PLUG_IN = """
import lumora as lm, numpy as np, pytest
from support import schedules
from support.random_graphs import RandomProgram

schedules.force(pytest.MonkeyPatch(), lambda space: space({}))
for seed in range(6):
    RandomProgram(seed, steps=6).check("python")
q = np.random.default_rng(0).standard_normal((9, 8), np.float32)
weights = np.exp(q @ q.T)
attend = lm.compile(lambda q: lm.softmax(q @ q.mT) @ q, device="python")
np.testing.assert_allclose(attend(q), weights / weights.sum(1, keepdims=True) @ q, atol=1e-5)
with pytest.raises(IndexError):
    lm.compile(lambda x, i: x[i], device="python")(q, np.array([9]))
print(attend.report(q).device)
"""


def install_with_pip(package, folder):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder]
    subprocess.run([*install, package], check=True, capture_output=True)


def install_by_hand(package, folder):
    """The module and its entry points, without pip's wait for a build back end to download."""
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    shutil.copy(package / "lumora_python_device.py", folder)
    (metadata := folder / "lumora_python_device-0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\n")
    ((group, points),) = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {value}" for name, value in points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


@pytest.mark.parametrize(
    "install", [install_by_hand, pytest.param(install_with_pip, marks=pytest.mark.slow)]
)
def test_a_plug_in_is_found_through_its_entry_point(tmp_path, install):
    install(TESTS.parent / "examples/device_plugin", tmp_path)
    path = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, TESTS)))}
    command = [sys.executable, "-c", ON_THE_PLUG_IN]
    done = subprocess.run(command, env=os.environ | path, capture_output=True, text=True)
    assert done.stdout == "kernels as Python, version 1\n", done.stderr


@pytest.mark.slow
def test_zig_compiles_where_the_system_has_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert CpuBackend()._toolchain.name == "ziglang"
    for case in (kernels.maths, kernels.nibbles_by_bytes):
        kernels.check(case)


@pytest.mark.slow
def test_the_runtime_and_kernels_build_for_arm_macos(monkeypatch):
    apple, built = "ziglang -target aarch64-macos -mcpu=apple_m1", []
    monkeypatch.setenv("CC", apple)
    monkeypatch.setattr(
        CpuBackend, "load", lambda _, plan, binaries, *a, **k: built.extend(binaries) or Mock()
    )
    for case in (kernels.gated_product, kernels.maths, kernels.nibbles_by_bytes):
        function, arguments, _ = case()
        lm.compile(lambda *xs, function=function: function(*xs)).prepare(*arguments)
    assert "NEON" in CpuBackend().description and len(built) >= 3
    for library in (*built, Toolchain(apple).build((HEADERS / "pool.c").read_text())):
        # Mach-O of 64 bits, for arm64.
        assert Path(library).read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")


@pytest.mark.parametrize(("name", "package"), [("webgpu", "wgpu"), ("xla", "jax")])
def test_a_missing_extra_is_named(name, package):
    program = f"import sys; sys.modules[{package!r}] = None; import lumora, json\n"
    program += f"print(json.dumps(lumora.devices()[{name!r}]))"
    usable, why = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert not usable and why.endswith(f"pip install {package}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["webgpu", "xla"])
def test_smollm2_gives_the_tokens_of_the_cpu(name):
    found = []
    for place in ("cpu", name):
        model = models.load("HuggingFaceTB/SmolLM2-135M-Instruct", device=place)
        ids = model.tokenizer.encode_chat([{"role": "user", "content": "Why is the sky blue?"}])
        found.append(list(model.generate(ids, max_tokens=16)))
    assert found[0] == found[1] and len(found[0]) == 16
