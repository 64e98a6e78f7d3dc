"""A folder in a process of its own: with no compiler, from C, and on other processors."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import lumora as lm
from lumora import records
from lumora.cli import main

X = np.array([[1, 0, 0, 0], [0, 1, -1, 0.5]], np.float32)
WANTED = np.tanh(X @ (np.arange(12, dtype=np.float32).reshape(4, 3) / 10))
ARM_COMPILER = "aarch64-linux-gnu-gcc"
ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]


@pytest.fixture
def c_program(manual, tmp_path, monkeypatch):
    """Compiles the manual's program by the manual's command. Gives a function that runs it."""
    monkeypatch.chdir(tmp_path)

    def make(compiler="cc"):
        (source,) = manual("c")
        assert len(source.splitlines()) == 10
        (tmp_path / "main.c").write_text(source)
        subprocess.run([compiler, *shlex.split(manual("sh")[-1])[1:]], check=True)
        return run

    def run(*runner):
        command = [*(shutil.which(x) for x in runner[:1]), *runner[1:], "./main"]
        return subprocess.run(command, capture_output=True, text=True, env={"PATH": ""})

    return make


def numbers(done):
    assert done.returncode == 0, done.stderr
    return np.array(done.stdout.split(), np.float32).reshape(2, 3)


def test_the_manual_gives_one_result_from_the_file_from_python_and_from_c(manual, c_program):
    exported, used = manual("python")
    names = {}
    exec(exported, names)
    assert main(["build", "layer.lumora", "-o", "layer"]) == 0
    exec(used, names)
    wanted = np.asarray(lm.load("layer.lumora")(X))
    np.testing.assert_allclose(wanted, WANTED, atol=1e-6)
    np.testing.assert_array_equal(names["model"](X), wanted)
    np.testing.assert_array_equal(numbers(c_program()()), wanted)


@pytest.mark.parametrize("has_lumora", [True, False])
def test_python_needs_no_compiler_and_writes_nothing(manual, small_folder, tmp_path, has_lumora):
    shutil.copytree(small_folder, tmp_path / "layer")
    watch = (
        "import os, sys\n"
        "def watch(event, args):\n"
        "    writes = event == 'open' and args[2] & (os.O_WRONLY | os.O_RDWR)\n"
        "    if writes or event.startswith(('socket.', 'subprocess.', 'sqlite3.', 'os.mkdir')):\n"
        "        os._exit(print(event, args, file=sys.stderr) or 1)\n"
        "sys.addaudithook(watch)\n"
        f"import numpy\nx = numpy.array({X.tolist()}, 'float32')\n"
    )
    alone = "sys.modules['lumora'] = None\n" + manual("py")[0]
    call = "import lumora\ny = lumora.built.load('layer')(x)\n" if has_lumora else alone
    command = [sys.executable, "-B", "-c", f"{watch}{call}print(*y.flat)"]
    environment = {"PATH": "", "HOME": str(tmp_path), "LUMORA_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    np.testing.assert_allclose(numbers(done), WANTED, atol=1e-6)
    assert os.listdir(tmp_path) == ["layer"]


@pytest.mark.parametrize("compiler", ["gcc", pytest.param("clang", marks=pytest.mark.slow)])
def test_an_older_x86_processor_is_refused(small_file, c_program, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    lm.built.build(small_file, "layer", processor="x86-64-v3")
    run = c_program()
    np.testing.assert_allclose(numbers(run("qemu-x86_64", "-cpu", "Haswell")), WANTED, atol=1e-6)
    for processor, lacking in [
        ("qemu64", "SSSE3, SSE4_1"),
        ("IvyBridge", "MOVBE, FMA, AVX2"),
        ("Haswell,-fma", "FMA, which"),
        ("Haswell,-xsave", "AVX, FMA"),  # It has them, but the system cannot save their registers.
    ]:
        done = run("qemu-x86_64", "-cpu", processor)
        assert (done.returncode, done.stdout) == (1, "")
        assert f"this processor lacks {lacking}" in done.stderr
        assert "a build for x86-64-v3 needs: build again with another --processor" in done.stderr


@pytest.mark.slow
def test_the_oldest_and_a_newer_x86_processor(small_file, c_program):
    lm.built.build(small_file, "layer", processor="x86-64")
    run = c_program()
    np.testing.assert_allclose(numbers(run("qemu-x86_64", "-cpu", "qemu64")), WANTED, atol=1e-6)
    lm.built.build(small_file, "layer", processor="x86-64-v4")
    assert "this processor lacks AVX512F" in run("qemu-x86_64", "-cpu", "Haswell").stderr


def test_a_folder_for_arm(small_file, c_program, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", ARM_COMPILER)
    with pytest.raises(lm.LumoraError, match="this machine is not aarch64: search for 0"):
        lm.built.build(small_file, "layer", processor="neoverse-n1", search=1)
    monkeypatch.setenv("LUMORA_SEARCH", "30")  # A default gives way.
    lm.built.build(small_file, "layer", processor="neoverse-n1")
    assert "DOTPROD" in json.loads((tmp_path / "layer/model.json").read_text())["features"]
    run = c_program(ARM_COMPILER)
    np.testing.assert_allclose(numbers(run(*ARM, "neoverse-n1")), WANTED, atol=1e-6)
    done = run(*ARM, "cortex-a53")
    assert done.returncode == 1
    assert "this processor lacks ATOMICS" in done.stderr
    with pytest.raises(lm.LumoraError, match="is for Linux on aarch64, not for Linux on x86_64"):
        lm.built.load("layer")


@pytest.mark.slow
def test_a_search_for_a_named_processor_is_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))
    weight, x = np.random.default_rng(0).standard_normal((2, 256, 256), dtype=np.float32)
    lm.export(lm.compile(lambda x: x @ weight), tmp_path / "f.lumora", x)
    lm.built.build(tmp_path / "f.lumora", tmp_path / "f", processor="x86-64-v2", search=3)
    assert records.export(tmp_path / "records.json").trials > 0
    np.testing.assert_allclose(lm.built.load(tmp_path / "f")(x), x @ weight, atol=1e-3)
