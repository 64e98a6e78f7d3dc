import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import safe_open

import lumora as lm
from lumora.formats.archive import Port
from lumora.graph.node import structure
from lumora.storage import clear_cache

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((8, 5), dtype=np.float32)
ROWS = lm.Dim("rows", max=40)


def rows(count):
    return RANDOM.standard_normal((count, 8), dtype=np.float32)


@pytest.fixture
def again(tmp_path):
    """Exports a function and loads it, by default for the interpreter."""

    def run(function, *args, dynamic=None, device="reference", **kwargs):
        compiled = lm.compile(function, dynamic=dynamic, device=device)
        lm.export(compiled, tmp_path / "a model.lumora", *args, **kwargs)
        return lm.load(tmp_path / "a model.lumora", device=device)

    return run


def test_one_example_serves_every_bucket(again):
    loaded = again(lambda x: lm.tanh(x @ WEIGHT), rows(3), dynamic=[{0: ROWS}], device="cpu")
    assert loaded.inputs == {"x": Port(lm.float32, ("rows", 8))}
    assert loaded.outputs == {"output": Port(lm.float32, ("rows", 5))}
    for x in map(rows, (1, 2, 16, 17, 40)):
        np.testing.assert_allclose(loaded(x), np.tanh(x @ WEIGHT), atol=1e-5)
    with pytest.raises(lm.LumoraError, match="1 to 40"):
        loaded(rows(41))


def test_every_kind_of_node_comes_back_the_same(tmp_path):
    total = lm.State(np.arange(8, dtype=np.float32))

    def function(x, picks):
        padded = lm.pad(x, ((1, 2), (0, 0)), constant_values=-0.0)[::2, ::-1]
        pooled = lm.max_pool(x[None], 2)
        carry, ys = lm.scan(
            lambda c, row: (c * 0.5 + row @ WEIGHT, c), lm.zeros(5), x, reverse=True
        )
        total.value = total.value.at[picks].add(lm.sin(x[0, picks]))
        bits = lm.signbit(x.astype(lm.bfloat16)) & (lm.arange(x.shape[0])[:, None] % 3 < 1)
        return padded, pooled, carry, ys, bits, lm.sqrt(lm.log2(abs(x) + 1)).reshape(-1)

    compiled = lm.compile(function, dynamic=[{0: ROWS}], device="reference")
    args = rows(7), np.array([1, -1, 1])
    lm.export(compiled, tmp_path / "f.lumora", *args)
    loaded = lm.load(tmp_path / "f.lumora", device="reference")
    assert structure(loaded.report(*args).graph) == structure(compiled.report(*args).graph)
    for ours, theirs in zip(loaded(*args), compiled(*args), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_state_starts_as_it_was_exported_and_lasts(again):
    count = lm.State(np.int32(5))

    def tick():
        count.value = count.value + 1
        return count.value

    loaded = again(tick)
    assert [int(loaded()), int(loaded()), int(count.value)] == [6, 7, 5]
    assert loaded.is_stateful


class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray


@dataclasses.dataclass
class Result:
    total: np.ndarray
    nothing: None = None


def test_arguments_and_results_nest_as_they_did(again):
    def function(pair, table, mode, count, *, scale=1.0):
        total = (pair.left + pair.right + table["b"][0])[:count] * scale
        return {"result": Result(total if mode == "sum" else -total), "both": [pair.left, 2]}

    a, b, c = rows(3)
    dynamic = {"count": lm.Dim("count", max=8)}
    loaded = again(function, Pair(a, b), {"b": [c]}, "sum", 4, scale=2.0, dynamic=dynamic)
    assert list(loaded.inputs) == ["pair.left", "pair.right", "table.b.0", "count", "scale"]
    assert list(loaded.outputs) == ["result.total", "both.0", "both.1"]
    found = loaded(Pair(b, c), {"b": [a]}, "sum", 6, scale=3.0)
    np.testing.assert_allclose(found["result"].total, (a + b + c)[:6] * 3, atol=1e-5)
    assert found["result"].nothing is None
    with pytest.raises(lm.LumoraError, match="mode was exported as 'sum'"):
        loaded(Pair(b, c), {"b": [a]}, "other", 6, scale=3.0)
    with pytest.raises(lm.LumoraError, match=r"table must be a dict with the entries \['b'\]"):
        loaded(Pair(b, c), {"c": [a]}, "sum", 6, scale=3.0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"'x' is missing: the function takes x \(float32\[rows, 8\]\)"),
        ({"y": rows(1)}, "no input 'y'"),
        ({"x": rows(1).astype(np.float64)}, r"not float64\[1, 8\]"),
        ({"x": rows(1)[0]}, r"not float32\[8\]"),
        ({"x": "text"}, "not this str"),
    ],
)
def test_a_wrong_input_is_named(again, inputs, message):
    with pytest.raises(lm.LumoraError, match=message):
        again(lambda x: x @ WEIGHT, rows(3), dynamic=[{0: ROWS}]).run(inputs)


def test_conditions_on_sizes_still_hold(again):
    loaded = again(lambda x: x[5] + x[-1], rows(20), dynamic=[{0: ROWS}])
    np.testing.assert_array_equal(loaded(x := rows(6)), x[5] + x[5])
    for count in (1, 5):
        with pytest.raises(lm.LumoraError, match="sizes"):
            loaded(rows(count))


def test_an_output_that_changes_its_type_with_the_bucket_is_refused(again):
    with pytest.raises(lm.LumoraError, match="data type or rank changes with the size"):
        again(lambda x: x > 0 if x.shape[0] == 1 else x, rows(3), dynamic=[{0: ROWS}])


def test_a_bad_index_names_the_line_that_was_exported(again):
    loaded = again(lambda i: lm.asarray(WEIGHT)[i], np.array([1]), device="cpu")
    with pytest.raises(IndexError, match=r"test_functions\.py:\d+"):
        loaded(np.array([8]))


def test_a_loaded_function_can_be_part_of_another(again):
    loaded = again(lambda x: x @ WEIGHT, rows(3), dynamic=[{0: ROWS}])
    outer = lm.compile(lambda x: loaded(x + 1) * 2, dynamic=[{0: ROWS}], device="reference")
    np.testing.assert_allclose(outer(x := rows(9)), (x + 1) @ WEIGHT * 2, atol=1e-5)


def test_a_weight_is_stored_once_and_any_safetensors_reader_finds_it(tmp_path):
    compiled = lm.compile(lambda x: x @ (WEIGHT * 2), dynamic=[{0: ROWS}])
    lm.export(compiled, tmp_path / "f.lumora", rows(3))
    with safe_open(tmp_path / "f.lumora", framework="numpy") as file:
        (name,) = (name for name in file.keys() if name.startswith("weights/"))  # noqa: SIM118
        np.testing.assert_array_equal(file.get_tensor(name), WEIGHT * 2)


@pytest.mark.parametrize("derive", [lm.asarray, lm.tanh], ids=["as given", "folded"])
def test_tuning_records_travel_with_the_file(tmp_path, monkeypatch, derive):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "first"))
    compiled = lm.compile(lambda x: x @ derive(WEIGHT), dynamic=[{0: ROWS}], search=0.3)
    x = rows(20)
    (tuned,) = compiled.report(x).kernels
    lm.export(compiled, tmp_path / "f.lumora", rows(2))
    clear_cache(records=True)
    (found,) = lm.load(tmp_path / "f.lumora", search=0).report(rows(40)).kernels
    assert found.measured
    assert (found.schedule, found.seconds) == (tuned.schedule, tuned.seconds)


def test_a_file_of_version_1_opens():
    loaded = lm.load(Path(__file__).parents[2] / "fixtures/function-v1.lumora", device="reference")
    x = np.array([[1, 2, 3], [-4, 5, 6]], np.float32)
    found = loaded(x, np.array([2, 0], np.int32))
    np.testing.assert_allclose(found["scores"], np.maximum(x @ np.arange(6).reshape(3, 2), 0))
    np.testing.assert_allclose(found["picked"], np.cumsum(x, axis=1)[[0, 1], [2, 0]])
    assert loaded.batch == "rows"


def test_the_records_of_a_function_that_writes_a_state_travel_with_it(tmp_path, monkeypatch):
    state, index = lm.State(np.zeros((8, 4), np.float32)), np.int32([3])

    def write(index):
        state.value = state.value.at[index].add(1.0)
        return state.value.sum()

    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "first"))
    compiled = lm.compile(write, search=1e-3)
    compiled.prepare(index)
    lm.export(compiled, tmp_path / "f.lumora", index)
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "second"))
    report = lm.load(tmp_path / "f.lumora", search=0).compiled.report(index)
    assert any(kernel.measured for kernel in report.kernels)
