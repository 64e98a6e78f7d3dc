"""Writing a folder whole, and refusing one that is not."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import lumora as lm
from lumora.built import building
from lumora.cli import main

X = np.ones((2, 4), np.float32)


@pytest.fixture
def folder(small_folder, tmp_path):
    return shutil.copytree(small_folder, tmp_path / "layer")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_from_the_first_release_still_runs():
    """It was built for any x86-64 processor and glibc 2.34. Its model.h and model.py are left out.

    The function returns `y = x @ weight`, and a state that starts as ones and adds up y's rows.
    """
    weight = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
    total = np.ones(3)
    with lm.built.load(Path(__file__).parents[1] / "fixtures/built-v1") as model:
        for rows in (1, 5):
            x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
            total += (x @ weight).sum(axis=0)
            results = model(x)
            np.testing.assert_allclose(results["y"], x @ weight, rtol=1e-6)
            np.testing.assert_allclose(results["total"], total, rtol=1e-6)
        model.reset()
        np.testing.assert_array_equal(model.run({"x": 0 * X})["total"], 1)
        with pytest.raises(lm.LumoraError, match="the size rows is 65"):
            model(np.ones((65, 4), np.float32))


def test_building_again_leaves_an_open_model_as_it_was(folder, tmp_path):
    old = lm.built.load(folder)
    before, weights = old(X), (folder / "weights.bin").read_bytes()
    lm.export(lm.compile(lambda x: x + 1), tmp_path / "new.lumora", X)
    lm.built.build(tmp_path / "new.lumora", folder)
    np.testing.assert_array_equal(lm.built.load(folder)(X), X + 1)
    np.testing.assert_array_equal(old(X), before)
    assert sorted(os.listdir(tmp_path)) == ["layer", "new.lumora"]
    (folder / "weights.bin").write_bytes(weights)
    with pytest.raises(lm.LumoraError, match="from another build"):
        lm.built.load(folder)


def test_a_build_that_is_interrupted_changes_nothing(small_file, folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = contents(tmp_path)
    monkeypatch.setattr(building, "_link", interrupt)
    for target in (folder, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            lm.built.build(small_file, target)
    assert (contents(tmp_path), os.listdir(tmp_path)) == (before, ["layer"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "layer"], "building again would delete"),
        (["-o", "layer/notes.txt"], "is not a built folder"),
        (["-o", ".."], "is not a built folder"),
        (["-o", "."], "would replace the working folder"),
        (["-o", "layer/notes.txt/new"], "cannot write to"),
        (["-o", "new", "--processor", "pentium9"], "does not know the processor 'pentium9'"),
        (["-o", "new", "--processor", "x -o y"], "no compiler knows the processor"),
        (["-o", "new", "--search", "-1"], "search must be a number of seconds"),
        (["-o", "new", "--threads", "5000"], "threads must be from 1 to 1024"),
        ([], "Missing option"),
    ],
)
def test_a_mistake_is_one_line(small_file, folder, monkeypatch, capsys, arguments, message):
    (folder / "notes.txt").write_text("mine")
    monkeypatch.chdir(folder.parent)
    before = contents(folder.parent)
    assert main(["build", str(small_file), *arguments]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents(folder.parent) == before


def test_building_needs_a_compiler(small_file, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(lm.LumoraError, match="no C compiler"):
        lm.built.build(small_file, tmp_path / "new")


def newer(data):
    return json.dumps(json.loads(data) | {"version": 2}).encode()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.json", None, "has no valid model.json"),
        ("model.json", lambda data: data[:50], "has no valid model.json"),
        ("model.json", newer, "has format version 2, and this loader reads 1"),
        ("libmodel.so", None, "cannot load .*No such file"),
        ("libmodel.so", lambda data: data[:5000], "is damaged"),
        ("weights.bin", None, "cannot read .*No such file"),
        ("weights.bin", lambda data: data[:-1], "so it is cut"),
        ("weights.bin", lambda data: data[:-32] + bytes(32), "is from another build"),
    ],
)
def test_a_damaged_folder_is_refused(folder, name, change, message):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if change:
        (folder / name).write_bytes(change(data))
    with pytest.raises(lm.LumoraError, match=message):
        lm.built.load(folder)


def test_loading_a_file_never_opens_a_folder(small_folder):
    for path in (small_folder, small_folder / "libmodel.so"):
        with pytest.raises(lm.LumoraError):
            lm.load(path)
