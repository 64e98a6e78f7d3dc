import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_text import model, normal

import lumora as lm
from lumora.storage import clear_cache

X, WEIGHT = normal(5, 4), normal(4, 3)


@pytest.fixture
def command(lumora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model("(float[n, 4] x) => (y) { y = MatMul(x, w) }", w=WEIGHT), "m.onnx")
    np.save("x.npy", X)
    np.save("long.npy", normal(9, 4))
    assert lumora("export", "m.onnx", "--batch", "-o", "m.lumora", "--dim", "n=8")[:2] == (0, "")
    Path("cut.lumora").write_bytes(Path("m.lumora").read_bytes()[:-1])
    Path("m.pt").touch()
    return lambda line: lumora(*line.split())


def test_an_exported_file_runs_without_its_source(command):
    Path("m.onnx").unlink()
    assert command("run m.lumora x.npy -o y.npy").status == 0
    np.testing.assert_allclose(np.load("y.npy"), X @ WEIGHT, atol=1e-5)
    assert command("run m.lumora x=x.npy").out.startswith("y  float32[5, 3]")
    assert lm.load("m.lumora").batch == "batch"


def test_a_file_is_explained_by_its_graphs(command):
    lines = command("explain m.lumora").out.splitlines()
    assert [line for line in lines if line.startswith("==")] == ["== batch=1", "== batch=8"]
    assert command("explain m.lumora --trace t.json --html page.html").status == 0
    assert json.loads(Path("t.json").read_text())


@pytest.mark.slow
def test_the_search_of_an_export_travels_with_the_file(command, tmp_path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))
    assert command("export m.onnx -o m.lumora --dim n=8 --search 1").status == 0
    clear_cache(records=True)
    assert all(x.measured for n in (1, 5) for x in lm.load("m.lumora").report(X[:n]).kernels)
    assert "== n=8" in command("tune m.lumora --search 0.6").out


@pytest.mark.slow
def test_a_language_models_file_names_the_commands_that_take_it(lumora, tiny, tmp_path):
    assert lumora("export", tiny, "-o", tmp_path / "m.lumora", "--quantize", "q8").status == 0
    assert "`lumora generate`" in lumora("run", tmp_path / "m.lumora").err


def test_an_outputs_name_cannot_climb_out_of_an_npz_file(command):
    lm.export(lm.compile(lambda x: {"../y": -x}), "up.lumora", X)
    assert "named '../y'" in command("run up.lumora x.npy -o out.npz").err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export m.onnx -o a.lumora", "--dim n=128"),
        ("export m.onnx -o a.bin --batch", "does not end in .lumora"),
        ("export m.onnx -o no/a.lumora --batch", "there is no folder no"),
        ("export m.onnx -o a.lumora --batch x:1", "'x:1' is not a dynamic size"),
        ("export m.onnx -o a.lumora --batch ../<b>", "must be an ASCII identifier"),
        ("export m.onnx -o a.lumora --quantize q8", "for the library's language models"),
        ("export absent.onnx -o a.lumora", "cannot read absent.onnx"),
        ("export m.pt -o a.lumora", "may be a pickle"),
        ("export m.lumora -o a.lumora", "already exported"),
        ("export . -o a.lumora --batch", "are for .pt2 and .onnx files"),
        ("run cut.lumora x.npy", "cut.lumora is damaged"),
        ("run absent.lumora x.npy", "does not exist"),
        ("run m.lumora", "'x' is missing"),
        ("run m.lumora long.npy", "allows 1 to 8"),
        ("run m.lumora x.npy --dim n=3", "has its bounds already"),
        ("run m.pt2 x.npy", "first export it"),
    ],
)
def test_a_mistake_ends_in_one_line(command, line, message):
    status, out, err = command(line)
    assert status and not out
    assert message in err
    assert err.count("\n") == 1
    assert not Path("a.lumora").exists()
