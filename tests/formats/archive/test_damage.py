"""Files that are cut, altered, oversized or made to do harm."""

import copy
import hashlib
import json
import random
from contextlib import suppress

import numpy as np
import pytest

import lumora as lm
from lumora.formats.archive import Archive, container, reading, validation
from lumora.storage import clear_cache

WEIGHT = np.arange(32, dtype=np.float32).reshape(8, 4)
X, PICKS = np.ones((6, 8), np.float32), np.array([1, -1, 3])
RECORD = {"region": "r", "machine": "m", "schedule": {}, "seconds": 1.0}
RECORD |= {"error": 0, "as_written": 0, "spent": 0}


class File:
    """A good file's parts, which a test changes and writes again with a right checksum."""

    def __init__(self, source, path):
        self.path, self.bytes = path, source.read_bytes()
        self.tensors = {k: np.array(x) for k, x in container.read(source).items()}
        del self.tensors["checksum"]
        self.manifest = json.loads(self.tensors.pop("manifest").tobytes())
        self.program = self.manifest["programs"]["main"]
        self.graph = self.program["variants"][0]["graph"]

    def node(self, op):
        return next(node for node in self.graph["nodes"] if node[0] == op)

    def add(self, *node):
        self.graph["nodes"].append([*node, "model.py:1"])

    def write(self, text=None):
        text = (text or json.dumps(self.manifest)).encode()
        container.write(self.path, self.tensors | {"manifest": np.frombuffer(text, np.uint8)})
        return self.path

    def write_header(self, old, new):
        end = 8 + int.from_bytes(self.bytes[:8], "little")
        assert old in self.bytes[8:end]
        header = self.bytes[8:end].replace(old, new, 1)
        header += b" " * (-len(header) % 8)
        body = len(header).to_bytes(8, "little") + header + self.bytes[end:-32]
        self.path.write_bytes(body + hashlib.sha256(body).digest())
        return self.path


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    total, flags = lm.State(np.arange(8, dtype=np.float32)), np.array([True, False, True])

    def function(x, picks):
        padded = lm.pad(x[:, 1:5], ((0, 0), (1, 2)))
        last, _ = lm.scan(lambda carry, row: (carry * 0.5 + row, carry), lm.zeros(8), x)
        total.value = total.value.at[picks].add(lm.where(flags, x[0, picks], 0))
        return {"y": x @ WEIGHT, "more": (padded, lm.max_pool(x[None], 2), last)}

    compiled = lm.compile(function, dynamic=[{0: lm.Dim("rows", 9, ())}], device="reference")
    lm.export(compiled, path := tmp_path_factory.mktemp("good") / "good.lumora", X, PICKS)
    return path


@pytest.fixture
def file(good, tmp_path):
    return File(good, tmp_path / "bad.lumora")


def refusal(path):
    with pytest.raises(lm.LumoraError) as caught:
        lm.load(path)
    message = str(caught.value)
    assert message.startswith(str(path))
    assert message.isprintable()
    assert len(message) < len(str(path)) + 400
    return message


def test_the_parts_make_a_good_file_again(file):
    found = lm.load(file.write(), device="reference")(X, PICKS)
    np.testing.assert_array_equal(found["y"], X @ WEIGHT)


def test_a_cut_or_lengthened_file_is_refused(file):
    for length in [*range(0, 80, 7), *range(80, len(file.bytes), 211), len(file.bytes) - 1]:
        file.path.write_bytes(file.bytes[:length])
        refusal(file.path)
    file.path.write_bytes(file.bytes + b"\0")
    assert "cut short or altered" in refusal(file.path)


def test_any_altered_byte_is_found(file, tmp_path):
    for at in [*range(0, len(file.bytes), 53), len(file.bytes) - 1]:
        altered = bytearray(file.bytes)
        altered[at] ^= 1
        (tmp_path / f"{at}.lumora").write_bytes(altered)
        refusal(tmp_path / f"{at}.lumora")


def test_a_file_that_has_passed_is_checked_again_once_it_changes(file):
    Archive(file.write())
    altered = file.path.with_suffix(".new")
    altered.write_bytes(file.path.read_bytes().replace(WEIGHT.tobytes(), (-WEIGHT).tobytes()))
    altered.replace(file.path)
    assert "checksum does not match" in refusal(file.path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version":"1"', b'"version":"2"', "has version '2', and this Lumora reads 1: upgrade"),
        (b'"format":"lumora"', b'"format":"pt"', "is not a .lumora file"),
        (b'"shape":[8,4]', b'"shape":[8,4000000000000]', "cut short or altered"),
        (b'"shape":[8,4]', b'"shape":[4,8]', "is not of the type that it states"),
        (b'"shape":[8,4]', b'"shape":[8,4' + b",1" * 80 + b"]", "is not valid"),
        (b'"F32","shape":[8,4]', b'"F8_E5M2","shape":[8,16]', "data type F8_E5M2 is not supported"),
        (b'"manifest"', b'"other"', "'manifest' is missing"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_false_header_is_refused(file, old, new, message):
    assert message in refusal(file.write_header(old, new))


def test_an_enormous_header_is_refused_unread(file):
    file.path.write_bytes((1 << 40).to_bytes(8, "little") + file.bytes[8:])
    assert "cut short or altered" in refusal(file.path)


def test_oversized_parts_are_refused(file, monkeypatch):
    file.tensors["files/notes.txt"] = np.zeros(101, np.uint8)
    monkeypatch.setattr(reading, "MAX_SIDE_BYTES", 100)
    assert "over 100 bytes" in refusal(file.write())
    monkeypatch.setattr(validation, "MAX_MANIFEST_BYTES", 1000)
    assert "over 1,000 bytes" in refusal(file.path)


def nested(depth, leaf, wrap):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def scans(depth):
    def wrap(body):
        scan = ["scan", [], "bool", [], [body, 0, 0, 1, False], ""]
        return {"nodes": [scan], "outputs": [], "updates": []}

    return nested(depth, {"nodes": [], "outputs": [], "updates": []}, wrap)["nodes"]


def early_scan_with_rows(file):
    body = {"nodes": [["input", [], "bool", [], None, ""]], "outputs": [0, 0], "updates": []}
    file.add("const", [], "bool", [], "00")
    file.add("scan", [len(file.graph["nodes"]) - 1], "bool", [], [body, 1, 0, 9, False, True])


def huge_output(file):
    file.add("arange", [], "int64", [1 << 50], 0)
    file.graph["outputs"][0] = len(file.graph["nodes"]) - 1


def bad_truth(file):
    (flags,) = (x for x in file.tensors.values() if x.dtype == bool)
    flags.view(np.uint8)[0] = 200


def put(target, key, value):
    target[key] = value


DTYPE, SHAPE, ATTRIBUTE = 2, 3, 4
ROW = "float32", ["rows", 8]
MANY_TERMS = [
    ["+", 1, ["%", ["+", "rows", 2 * i], 2 + i % 2], ["//", "rows", 9]] for i in range(20)
]
HARM = {
    "lie outside a size of 8": lambda f: f.add("slice", [0], *ROW, [[0, 1], [1, 1]]),
    "elements -1 to 6": lambda f: f.add("slice", [0], *ROW, [[0, -1], [1, 1]]),
    "elements 0 to 14": lambda f: f.add("slice", [0], *ROW, [[0, 0], [1, 2]]),
    "a step of 0": lambda f: f.add("slice", [0], *ROW, [[0, 0], [1, 0]]),
    "break its conditions": lambda f: f.add("slice", [0], "float32", [8, 8], [[0, 0], [1, 1]]),
    "the width -1 is negative": lambda f: f.add("pad", [0], *ROW, [[0, -1], "00000000"]),
    "do not fit in a size": lambda f: f.add("window", [0], "float32", ["rows", 1, 9], [1, 1, 1]),
    "type that it states": lambda f: f.add("window", [0], "float32", ["rows", 8, 2], [1, 1, 1]),
    "cannot make": lambda f: f.add("reshape", [0], "float32", ["rows", 9], None),
    "cannot stretch": lambda f: f.add("broadcast", [0], "float32", ["rows", 16], None),
    "does not order the axes": lambda f: f.add("permute", [0], *ROW, [1, 1]),
    "cannot read float32 as float64": lambda f: f.add("bitcast", [0], "float64", ROW[1], None),
    "index: cannot take float32": lambda f: f.add("gather", [0, 0], *ROW, None),
    "3 indices for": lambda f: f.add("gather", [0, 1, 1, 1], "float32", [3], None),
    "scatter: needs values": lambda f: f.add("scatter", [0, 0, 1], *ROW, "set"),
    "operands differ": lambda f: f.add("add", [0, 1], *ROW, None),
    "no operation 'system' of arity 1": lambda f: f.add("system", [0], *ROW, "ls"),
    "?[2J?: cannot reduce": lambda f: f.add("reduce", [0], *ROW, ["\x1b[2J\n", [0]]),
    "no data type 'object'": lambda f: put(f.node("input"), DTYPE, "object"),
    "is not of the type": lambda f: put(f.node("weight"), SHAPE, [800, 4]),
    "'manifest' is not a weight": lambda f: put(f.node("weight"), ATTRIBUTE, "manifest"),
    "'weights/x' is missing": lambda f: put(f.node("weight"), ATTRIBUTE, "weights/x"),
    "is not from 0 to": lambda f: f.add("sin", [len(f.graph["nodes"])], *ROW, None),  # A cycle.
    "-1 is not from 0": lambda f: f.add("sin", [-1], *ROW, None),
    "do not fit its body": lambda f: put(f.node("scan")[ATTRIBUTE], 3, 1000),
    "condition is not a boolean": lambda f: f.node("scan")[ATTRIBUTE].append(True),
    "unknown settings": lambda f: f.node("scan")[ATTRIBUTE].append("early"),
    "ends early stacks rows": early_scan_with_rows,
    "scans nest over 16 deep": lambda f: f.graph["nodes"].extend(scans(17)),
    "nest over 64 deep": lambda f: put(
        f.program, "results", nested(65, f.program["results"], lambda x: {"list": [[0, x]]})
    ),
    "a tensor is too large": lambda f: f.add("broadcast", [0], "float32", [1 << 60, "rows", 8], 0),
    "tensor is too large": lambda f: f.add("reshape", [0], "float32", MANY_TERMS, None),
    "a size is too large": lambda f: f.add("arange", [], "int64", [["+", *["rows"] * 999]], 0),
    "divided by less than 1": lambda f: f.add("arange", [], "int64", [["//", "rows", 0]], 0),
    "which is over 1 TiB": huge_output,
    "a state is too large": lambda f: put(f.manifest["states"][0], "shape", [1 << 45]),
    "has the wrong type or shape": lambda f: put(f.manifest["states"][0], "shape", [9]),
    "over 10,000 states": lambda f: put(f.manifest, "states", f.manifest["states"] * 10_001),
    "no graphs, or too many": lambda f: put(f.program, "variants", f.program["variants"] * 82),
    "the inputs differ": lambda f: put(f.program["inputs"], "x", ["float32", ["rows", 2]]),
    "neither 0 nor 1": bad_truth,
    "side file has a bad name": lambda f: put(f.tensors, "files/../x", np.zeros(1, np.uint8)),
    "must be an ASCII identifier": lambda f: put(f.program["dims"], "a[1:9]+1*b", [9, []]),
    "is not a valid name": lambda f: put(f.program, "results", "y\n"),
    "the batch is not a dimension": lambda f: put(f.program, "batch", "absent"),
    "record.schedule must be": lambda f: put(
        f.manifest, "records", [RECORD | {"schedule": {"unroll": "1;\nsystem()"}}]
    ),
    "record.seconds must be": lambda f: put(f.manifest, "records", [RECORD | {"seconds": -1}]),
}


@pytest.mark.parametrize("message", HARM)
def test_a_harmful_graph_with_a_right_checksum_is_refused(file, message):
    HARM[message](file)
    assert message in refusal(file.write())


@pytest.mark.parametrize("text", ["[" * 100_000, "1" * 5000, "{}", "\0"], ids=len)
def test_a_manifest_that_is_no_manifest_is_refused(file, text):
    assert "is damaged" in refusal(file.write(text))


def test_a_file_cannot_waive_the_conditions_of_its_views(tmp_path):
    compiled = lm.compile(lambda x: x[5], dynamic=[{0: lm.Dim("rows", 9, ())}], device="reference")
    lm.export(compiled, tmp_path / "f.lumora", X)
    file = File(tmp_path / "f.lumora", tmp_path / "bad.lumora")
    file.graph["conditions"] = []
    with pytest.raises(lm.LumoraError, match="lie outside"):
        lm.load(file.write())(X[:5])


def test_stored_indices_are_checked_as_they_are_used(tmp_path):
    lm.export(lm.compile(lambda x: x[np.array([1, 2])]), tmp_path / "f.lumora", X)
    file = File(tmp_path / "f.lumora", tmp_path / "bad.lumora")
    file.tensors[file.node("weight")[ATTRIBUTE]][1] = 1 << 40
    with pytest.raises(IndexError, match="outside its axis"):
        lm.load(file.write())(X)


def test_a_truth_value_from_outside_is_0_or_1(tmp_path):
    compiled = lm.compile(lambda mask: lm.asarray(WEIGHT[:2])[lm.astype(mask, lm.int64)])
    lm.export(compiled, tmp_path / "f.lumora", np.array([True, False]))
    found = lm.load(tmp_path / "f.lumora")(np.array([255, 0], np.uint8).view(bool))
    np.testing.assert_array_equal(found, WEIGHT[[1, 0]])


def test_no_text_of_a_file_reaches_the_generated_source(tmp_path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))
    dynamic, code = [{0: lm.Dim("HOSTILE", 9, ())}], '*/ HOSTILE("<b>"); /*'
    compiled = lm.compile(lambda x: {code: x @ WEIGHT}, dynamic=dynamic, search=0.3)
    compiled.prepare(X)
    lm.export(compiled, tmp_path / "f.lumora", X)
    file = File(tmp_path / "f.lumora", tmp_path / "bad.lumora")
    assert any(record["schedule"] for record in file.manifest["records"])
    for record in file.manifest["records"]:
        record["schedule"] = dict.fromkeys([*record["schedule"], code], code)
    for node in file.graph["nodes"]:
        node[-1] = f"{code}:1"
    clear_cache(records=True)
    loaded = lm.load(file.write(), search=0)
    np.testing.assert_array_equal(loaded(X)[code], X @ WEIGHT)
    (kernel,) = loaded.report(X).kernels
    assert kernel.measured  # So the record was read.
    assert "HOSTILE" not in f"{kernel.source} {kernel.schedule} {kernel.lines}"


def test_the_writer_refuses_a_name_that_the_reader_would(tmp_path):
    compiled = lm.compile(lambda x: x, dynamic=[{0: lm.Dim("a b", 9)}])
    with pytest.raises(lm.LumoraError, match="ASCII identifier, not 'a b'"):
        lm.export(compiled, tmp_path / "f.lumora", X)
    assert not [*tmp_path.iterdir()]


ODD = [None, True, -1, 0, 1, 2, 3, 7, 9, 1 << 31, 1 << 63, 0.5, "", "rows", "add", "int8", [], {}]


def places(tree):
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        yield tree, key
        if isinstance(tree[key], list | dict):
            yield from places(tree[key])


def mutate(manifest, seed):
    chance, found = random.Random(seed), [*places(manifest)]
    (parent, key), (other, other_key) = chance.sample(found, 2)
    if type(parent[key]) is int and chance.random() < 0.6:
        parent[key] += chance.choice([-2, -1, 1, 2])
    elif chance.random() < 0.15:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(chance.choice([other[other_key], chance.choice(ODD)]))


@pytest.mark.parametrize(
    ("seeds", "where"),
    [(range(200), "reference"), pytest.param(range(200, 900), "cpu", marks=pytest.mark.slow)],
)
def test_a_mutated_manifest_is_refused_or_runs(file, seeds, where):
    original, ran = json.dumps(file.manifest), 0
    for seed in seeds:
        mutate(manifest := json.loads(original), seed)
        try:
            loaded = Archive(file.write(json.dumps(manifest))).function(device=where)
        except lm.LumoraError as error:
            assert str(error).isprintable()
            continue
        with suppress(lm.LumoraError):
            for rows in (2, 6):
                loaded(X[:rows], PICKS)
            ran += 1
    assert 0 < ran < len(seeds) / 2
