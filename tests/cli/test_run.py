from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_text import model, normal

X, B = normal(4, 2), normal(2)


@pytest.fixture
def run(lumora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    two = "(float[n, 2] x, float[2] b) => (file, y) { file = Add(x, b) y = Neg(b) }"
    onnx.save(model(two), "two.onnx")
    onnx.save(model("(float[n, 2] x) => (y) { y = Neg(x) }"), "one.onnx")
    np.save("x.npy", X)
    np.save("b=1.npy", B)
    np.save("double.npy", X.astype(float))
    np.save("objects.npy", np.array([{}]))
    np.savez_compressed("both.npz", b=B, x=X)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:-30])
    return lambda line: lumora("run", "--device", "reference", *line.split())


@pytest.mark.parametrize("inputs", ["both.npz", "b=b=1.npy x=x.npy", "x=x.npy b=both.npz"])
def test_outputs_are_written_by_name(run, inputs):
    assert run(f"two.onnx {inputs} --output out.npz --dim n=8")[:2] == (0, "")
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["file"], X + B)
        np.testing.assert_array_equal(saved["y"], -B)


def test_a_single_input_and_output_need_no_names(run):
    np.save("other.npy", np.asfortranarray(X).astype(">f4"))
    assert run("one.onnx other.npy -o y.npy --device cpu --threads 1 --search 0").status == 0
    np.testing.assert_array_equal(np.load("y.npy"), -X)


def test_without_a_file_the_outputs_are_summarised(run):
    first, second = run("two.onnx both.npz").out.splitlines()
    assert first.split()[:4] == ["file", "float32[4,", "2]", f"{(X + B)[0, 0]:.6g}"]
    assert f"max {(X + B).max():.6g}" in first
    assert second.split() == ["y", "float32[2]", f"{-B[0]:.6g}", f"{-B[1]:.6g}"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.onnx x.npy", "cannot read absent.onnx"),
        ("x.npy x.npy", "x.npy is not a"),
        ("one.onnx", "'x' is missing"),
        ("one.onnx absent.npy", "cannot read absent.npy"),
        ("one.onnx z=x.npy", "there is no input 'z'"),
        ("one.onnx double.npy", "must be float32[n, 2], not float64[4, 2]"),
        ("one.onnx objects.npy", "objects.npy is not a whole .npy"),
        ("one.onnx cut.npy", "cut.npy is not a whole .npy"),
        ("one.onnx cut.npz", "cut.npz is not a whole .npy"),
        ("one.onnx x.npy x=x.npy", "'x' is given twice"),
        ("one.onnx x.npy --dim n=2", "'n' is 4, over its bound of 2"),
        ("one.onnx x.npy --dim n", "is not NAME=MAX"),
        ("one.onnx x.npy -o y.txt", "ends in .npz or .npy"),
        ("two.onnx x.npy", "say which input x.npy is"),
        ("two.onnx both.npz -o y.npy", "cannot hold file, y"),
    ],
)
def test_a_mistake_ends_in_one_line(run, line, message):
    status, out, err = run(line)
    assert status and not out
    assert message in err
    assert err.count("\n") == 1


def test_a_big_endian_integer_is_not_saved_as_a_float(run):
    onnx.save(model("(int64[1] x) => (y) { y = Identity(x) }"), "same.onnx")
    np.save("large.npy", np.array([2**53 + 1], ">i8"))
    assert run("same.onnx large.npy -o y.npy").status == 0
    assert np.load("y.npy").tolist() == [2**53 + 1]
