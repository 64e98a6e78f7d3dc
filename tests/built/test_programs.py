"""All that a file can hold, in one built folder, against NumPy."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import psutil
import pytest
from support.onnx_loops import search, search_model

import lumora as lm
from lumora.formats.archive import Exportable, save

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((40, 70), dtype=np.float32) / 6
SECOND = RANDOM.standard_normal((70, 3), dtype=np.float32) / 8
TABLE = RANDOM.standard_normal((6, 4), dtype=np.float32)
ODD_NAME = '*/ #error "\\ ??/ %s%n é'


def rows(count):
    return RANDOM.standard_normal((count, 40), dtype=np.float32)


def expected(x):
    return np.tanh(x @ WEIGHT) @ SECOND


def programs():
    total, log = lm.State(np.array([5, 6, 7])), lm.State.zeros((4,), lm.int64)
    ints, length = np.zeros(5, np.int64), lm.Dim("length", max=9, buckets=())
    odd = lm.Dim("int", max=4, buckets=())

    def main(x, extra, mode):
        return {"y": lm.tanh(x @ WEIGHT) @ SECOND * extra["scale"], "nothing": None}

    def add(step):
        total.value = total.value + step
        log.value = log.value.at[step].add(1)

    def program(function, *args, dynamic=None, **names):
        return Exportable(lm.compile(function, dynamic=dynamic), args, **names)

    marks = [{0: lm.Dim("rows", max=40, buckets=(1,))}]
    searching = lm.onnx.load(search_model())
    half = np.zeros(2, ml_dtypes.bfloat16)
    return {
        "main": program(main, rows(3), {"scale": 1.0}, "fast", dynamic=marks),
        "scan": program(
            lambda x: lm.scan(lambda c, v: (2 * c + v, c), lm.zeros((), lm.int64), x),
            ints,
            dynamic=[{0: length}],
        ),
        "while": program(lambda goal: tuple(searching(goal)), np.float32(1)),
        "slice": program(
            lambda x, n: x[:n:2] + 1, ints, 3, dynamic=[{0: length}, lm.Dim("n", 9, (1,))]
        ),
        "gather": program(lambda picks: lm.asarray(TABLE)[picks], np.array([0, 1])),
        "add": program(add, np.int64(1)),
        "read": program(lambda: (total.value, log.value)),
        "types": program(lambda h, m, e: (lm.where(m, h, -h), e), half, half > 0, np.zeros((0, 2))),
        ODD_NAME: program(
            lambda a, b: a - b,
            *(ints[:2], ints[:2]),
            dynamic=[{0: odd}, {0: odd}],
            inputs=[ODD_NAME, ODD_NAME + "!"],
            outputs=["int"],
        ),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("all") / "all.lumora"
    save(path, programs(), files={"words/list.txt": b"one"}, settings={"end": 2})
    lm.built.build(path, path.with_name("a folder"), threads=2)
    return path.with_name("a folder")


@pytest.fixture
def model(folder):
    with lm.built.load(folder, threads=2) as opened:
        yield opened


def test_every_bucket_gives_what_the_file_gives(model, folder):
    loaded = lm.load(folder.with_name("all.lumora"), threads=2)
    for x in (rows(1), rows(2), rows(40), rows(14)[::-2]):
        found = model(x, {"scale": 2}, mode="fast")
        assert found["nothing"] is None
        np.testing.assert_allclose(found["y"], 2 * expected(x), atol=1e-5)
        np.testing.assert_array_equal(found["y"], loaded(x, {"scale": 2.0}, "fast")["y"])


def test_a_scan_takes_its_length_from_the_call(model):
    for x in ([3], [1, 0, 1, 1], [1] * 9):
        carries = [sum(v << i for i, v in enumerate(x[:n][::-1])) for n in range(len(x) + 1)]
        last, before = model.run({"x": x}, "scan").values()
        assert [*before, last] == carries


def test_a_loop_ends_early(model):
    for goal in (6, 0, 15):
        assert [*model.run({"goal": np.float32(goal)}, "while").values()] == search(goal)


def test_an_output_follows_from_the_sizes_if_they_meet_the_conditions(model):
    x = np.arange(7)
    for n in range(1, 8):
        np.testing.assert_array_equal(model.run({"x": x, "n": n}, "slice")["output"], x[:n:2] + 1)
    with pytest.raises(ValueError, match=r"with sizes \{length: 7, n: 8\}"):
        model.run({"x": x, "n": 8}, "slice")


@pytest.mark.parametrize("index", [6, -7, 2**40, -(2**63)])
def test_a_bad_index_is_an_error_and_the_next_call_works(model, index):
    with pytest.raises(IndexError, match="outside its axis"):
        model.run({"picks": [0, index]}, "gather")
    np.testing.assert_array_equal(model.run({"picks": [-1, 2]}, "gather")["output"], TABLE[[-1, 2]])


def test_programs_share_states_but_models_do_not(model, folder):
    def read(model):
        return [x.tolist() for x in model.run({}, "read").values()]

    for step in (1, 3, 3):
        assert model.run({"step": step}, "add") == {}
    assert read(model) == [[12, 13, 14], [0, 1, 0, 2]]
    with pytest.raises(IndexError):
        model.run({"step": 4}, "add")
    assert read(model) == [[12, 13, 14], [0, 1, 0, 2]]
    assert read(lm.built.load(folder)) == [[5, 6, 7], [0, 0, 0, 0]]
    model.reset()
    assert read(model) == [[5, 6, 7], [0, 0, 0, 0]]


def test_half_floats_bools_and_empty_arrays(model):
    inputs = {"h": [1.5, 2], "m": np.frombuffer(b"\2\0", bool), "e": np.zeros((0, 2))}
    chosen, empty = model.run(inputs, "types").values()
    assert (chosen.dtype, chosen.tolist(), empty.shape) == (ml_dtypes.bfloat16, [1.5, -2], (0, 2))


def test_side_files_and_settings_come_along(model, folder):
    assert (folder / "files/words/list.txt").read_bytes() == b"one"
    assert model.description["settings"] == {"end": 2}


@pytest.mark.parametrize(
    ("program", "inputs", "message"),
    [
        ("other", {}, "there is no program 'other'"),
        ("scan", {"y": [1]}, r"the inputs must be \['x'\], not \['y'\]"),
        ("scan", {"x": [1] * 10}, "the size length is 10, but its Dim allows 1 to 9"),
        ("scan", {"x": np.zeros(0, np.int64)}, "the size length is 0"),
        ("scan", {"x": [1.5]}, r"must be int64\[length\], not float64\[1\]"),
        ("scan", {"x": np.zeros(2, ">i8")}, r"must be int64\[length\], not >i8"),
        ("scan", {"x": [[1], [1, 2]]}, "must be int64, not this list"),
        ("gather", {"picks": [1]}, r"must be int64\[2\], not int64\[1\]"),
        ("slice", {"x": [1], "n": 1.0}, "one 64-bit integer"),
        ("slice", {"x": [1], "n": 2**64 + 1}, "one 64-bit integer"),
        (ODD_NAME, {ODD_NAME: [1], ODD_NAME + "!": [1, 2]}, "is both 1 and 2"),
    ],
)
def test_bad_inputs_are_refused(model, program, inputs, message):
    with pytest.raises(lm.LumoraError, match=message):
        model.run(inputs, program)


def test_arguments_are_those_that_were_exported(model):
    with pytest.raises(lm.LumoraError, match="mode was exported as 'fast'"):
        model(rows(1), {"scale": 1.0}, "slow")
    with pytest.raises(lm.LumoraError, match="'x' is given twice"):
        model(rows(1), {"scale": 1.0}, x=rows(1))


@pytest.mark.parametrize("compiler", [["gcc", "-std=c99"], ["clang", "-x", "c++"]])
def test_names_stay_text_in_the_header(folder, tmp_path, compiler):
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "model.h"
        int main(int count, char **words) {
          int64_t a[] = {5, 7}, b[] = {1, 2}, out[2], sizes[] = {7, 5}, shape[1];
          lumora_model *model = lumora_open(words[count - 1], 1);
          int status = lumora_run_error_s_n(model, 2, a, b, out);
          lumora_output_shape(LUMORA_PROGRAM_slice, sizes, 0, shape);
          printf("%d %d %d %d\\n", status, (int)out[0], (int)out[1], (int)shape[0]);
          if (lumora_run_error_s_n(model, 5, a, b, out) == LUMORA_BAD_SIZE) puts(lumora_error());
          if (lumora_run_error_s_n(model, 2, a, 0, out)) puts(lumora_error());
          if (lumora_run(model, 9, 0, 0, 0) == LUMORA_BAD_ARGUMENT) puts(lumora_error());
          lumora_close(model);
        }""")
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-I", folder, "main.c"]
    link = ["-x", "none", folder / "libmodel.so", "-o", "main"]
    subprocess.run([*compiler, *strict, *link], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "main", folder]).decode().splitlines() == [
        "0 4 5 3",
        "the size int is 5, but its Dim allows 1 to 4",
        "input 1 is null",
        "there is no program 9",
    ]


def test_threads_take_turns(model):
    batches = [rows(n) for n in range(1, 41)]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda x: model(x, {"scale": 1.0}, "fast")["y"], batches)
    for x, y in zip(batches, found, strict=True):
        np.testing.assert_allclose(y, expected(x), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_call_and_close(model):
    x = rows(40)
    wanted = model(x, {"scale": 1.0}, "fast")["y"]
    if not (child := os.fork()):
        is_right = False
        try:
            found = model(x, {"scale": 1.0}, "fast")["y"]
            model.close()
            is_right = (found == wanted).all()
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0


def test_closing_ends_the_threads(folder):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before, model = threads(), lm.built.load(folder, threads=4)
    own = threads() - before
    assert len(own) == 3
    model.close()
    model.close()
    with pytest.raises(lm.LumoraError, match="is closed"):
        model.run({}, "read")
    for _ in range(500):  # The system lists a thread for a moment after it was joined.
        time.sleep(0.01 * bool(own & threads()))
    assert not own & threads()
