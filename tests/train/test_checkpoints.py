import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.cases import DTYPES, sample

import lumora as lm
from lumora import nn, train

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.safetensors"
X = sample((6, 3))


def trainer(width=2, seed=0):
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm(width), nn.Dropout(0.3))

    def loss(params, x, *, key, statistics):
        y, statistics = model.train(params, x, key=key, statistics=statistics)
        return lm.mean(lm.square(y - 1)), statistics

    params, optimizer = model.init(lm.random.key(seed)), train.AdamW(train.linear_schedule(0.1, 9))
    options = {"statistics": model.init_statistics(), "seed": seed, "device": "reference"}
    return train.Trainer(loss, params, optimizer, **options)


def bits(tree):
    return train.map_tree(lambda x: (x.dtype, x.shape, np.asarray(x).tobytes()), tree)


def test_a_resumed_run_continues_bit_for_bit(tmp_path):
    first, second = trainer(), trainer(seed=1)
    first.step(X), first.step(X), second.step(X)
    first.save(tmp_path / "run")
    second.restore(tmp_path / "run")
    ends = [
        bits(([run.step(X), run.step(X)], run.params, run.statistics)) for run in (first, second)
    ]
    assert ends[0] == ends[1]
    assert second.steps == 4


def test_a_file_of_the_first_version_opens():
    restored, repeated = trainer(seed=1), trainer()
    restored.restore(FIXTURE)
    assert restored.steps == 3
    expected = [float(repeated.step(X)) for _ in range(5)][3:]
    assert [float(restored.step(X)) for _ in range(2)] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def run():
    """Shared by tests which check that it does not change."""
    return trainer()


def later_version(path):
    metadata = {"lumora": json.dumps({"version": 2})}
    safetensors.numpy.save_file(safetensors.numpy.load_file(FIXTURE), path, metadata)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-3]), "is damaged"),
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:-3] + b"bad"), "checksum"),
        (later_version, "format 2.*upgrade"),
        (lambda path: trainer(width=4).save(path), r"'params.0.weight' is float32\[4, 3\] in the"),
        (lambda path: train.save(path, [X]), "absent in the file"),
    ],
)
def test_a_bad_file_gets_one_line_and_changes_nothing(run, tmp_path, write, words):
    run.save(tmp_path / "before")
    write(tmp_path / "bad")
    with pytest.raises(lm.LumoraError, match=words) as caught:
        run.restore(tmp_path / "bad")
    assert "\n" not in str(caught.value)
    run.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    train.save(tmp_path / "tree", X)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(lm.LumoraError, match="No space left"):
        train.save(tmp_path / "tree", X + 1)
    assert bits(train.load(tmp_path / "tree")) == bits(X)
    assert os.listdir(tmp_path) == ["tree"]


def test_any_tree_comes_back(tmp_path):
    tree = {"types": [sample(3, x) for x in DTYPES], 7: (X.T, None, {}), "odd": [X[:0], X[0, 0]]}
    train.save(tmp_path / "tree", tree)
    assert bits(train.load(tmp_path / "tree")) == bits(tree)
    train.save(tmp_path / "numbers", [0.1, 3, True])
    assert [x.item() for x in train.load(tmp_path / "numbers")] == [0.1, 3, True]


def test_a_file_from_elsewhere_fills_a_tree_by_name(tmp_path):
    safetensors.numpy.save_file({"0.weight": X}, tmp_path / "foreign")
    like = nn.Sequential(nn.Linear(3, 6, bias=False), nn.Dropout()).init(lm.random.key(0))
    assert bits(train.load(tmp_path / "foreign", like)) == bits({"0": {"weight": X}, "1": {}})


@pytest.mark.parametrize("tree", [{"a.b": X, "a": {"b": X}}, ["text"], {"__metadata__": X}])
def test_what_cannot_be_saved_is_refused(tmp_path, tree):
    with pytest.raises(lm.LumoraError):
        train.save(tmp_path / "tree", tree)
    assert not os.listdir(tmp_path)
