"""Sizes that depend on data, against ONNX Runtime, and the random operators."""

import numpy as np
import onnxruntime
import pytest
from support.onnx_text import interpreted, model, normal

import lumora as lm
from lumora.onnx import load
from lumora.runtime import staged

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] i0 = {0}, int64[1] i1 = {1},
 int64[1] open = {-1}, int64[1] three = {3}, float none = {0.0}, float unit = {1.0}>"""
COUNT = "m = Greater(x, none) c = Cast<to = 7>(m) n = ReduceSum(c) k = Squeeze(n)"
BODIES = {
    "masked_write": """m = Greater(x, none) z = NonZero(m) at = Transpose(z) v = GatherND(x, at)
        e = Exp(v) y = ScatterND(x, at, e)""",
    "range": f"{COUNT} r = Range(zero, k, one) y = Cast<to = 1>(r)",
    "float_range": "s = ReduceSum<keepdims = 0>(x) y = Range(none, s, unit)",
    "filled": f"{COUNT} s = Concat<axis = 0>(three, n) y = ConstantOfShape(s)",
    "tiled": f"{COUNT} y = Tile(x, n)",
    "padded": f"{COUNT} p = Concat<axis = 0>(n, i1) y = Pad(x, p)",
    "from_the_end": f"{COUNT} b = Neg(n) y = Slice(x, b, open)",
    "backwards": f"{COUNT} b = Neg(n) y = Slice(x, n, b, i0, open)",
    "best_few": f"{COUNT} t = Min(n, three) y, i = TopK(x, t)",
    "best_of_some": """m = Greater(x, none) v = Compress(x, m) n = Shape(v) t = Min(n, three)
        y, i = TopK(v, t)""",
    "resized": """m = Less(x, unit) v = Compress(x, m) s = Constant<value = float[1] {1.5}>()
        y = Resize(v, , s)""",
    "first_seen": "r = Round(x) y, a, b, c = Unique<sorted = 0>(r)",
    "branch": """m = Greater(x, none) v = Compress(x, m) n = Size(v) c = Equal(n, zero)
        y = If(c) <then_branch = t () => (float[3] r) { r = ConstantOfShape(three) },
                   else_branch = e () => (float[m] s) { s = Neg(v) }>""",
}


def program(body):
    return model(f"(float[n] x) => (float[m] y) {CONSTANTS} {{ {body} }}")


def reference(proto):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda **feed: session.run(None, feed)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", BODIES)
def test_one_trace_serves_every_value(name, tmp_path):
    proto = program(BODIES[name])
    ours, theirs = load(proto, dims={"n": 64}, device="reference"), reference(proto)
    lm.export(ours, tmp_path / "f.lumora")
    loaded = lm.load(tmp_path / "f.lumora", device="reference")
    for x in (normal(20), normal(41), -np.abs(normal(20)), np.abs(normal(20)) / 4):
        assert_same(ours(x), theirs(x=x))
        assert_same([loaded(x)["y"]], theirs(x=x))
    assert ours.report(normal(20)).graph is ours.report(normal(41)).graph


def test_a_size_that_turns_out_to_broadcast_is_specialised():
    f = interpreted("""(float[2, 3] x, int64[2] s) => (y) {
        t = Abs(s) z = ConstantOfShape<value = float[1] {1}>(t) y = Add(x, z) }""")
    for shape in ([2, 3], [1, 3], [2, 3]):
        assert_same(f(normal(2, 3), np.array(shape)), [normal(2, 3) + 1])
    with pytest.raises(lm.LumoraError, match=r"Add: .*cannot broadcast"):
        f(normal(2, 3), np.array([4, 3]))


DETECTOR = """(float[2, 300, 4] boxes, float[2, 3, 300] scores) => (kept, found)
<int64[1] most = {40}, float[1] overlap = {0.4}, float[1] lowest = {0.6}, int64[2] at = {0, 2}> {
    kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, lowest)
    pairs = Gather<axis = 1>(kept, at)
    found = GatherND(boxes, pairs)
}"""


def test_suppression_keeps_onnx_runtimes_boxes(device, monkeypatch):
    built, build = [], staged.build_program
    monkeypatch.setattr(staged, "build_program", lambda *x: built.append(x) or build(*x))
    ours, theirs = load(model(DETECTOR), device=device), reference(model(DETECTOR))
    for seed, scale in enumerate((1, 0.9, 0.8, 0.5)):  # The last has no candidate.
        rng = np.random.default_rng(seed)
        boxes, scores = rng.random((2, 300, 4), "f"), rng.random((2, 3, 300), "f") * scale
        assert_same(ours(boxes, scores), theirs(boxes=boxes, scores=scores))
        assert len(built) == 3 or scale == 0.5


COUNTS = 40_000
# Each operator with the mean and the variance that ONNX specifies, for an input of 0.25.
DRAWS = {
    f"RandomNormal<shape = [{COUNTS}], mean = 1.0, scale = 2.0>()": (1, 4),
    "RandomNormalLike(x)": (0, 1),
    f"RandomUniform<shape = [{COUNTS}], low = -1.0, high = 5.0>()": (2, 3),
    "RandomUniformLike<dtype = 11>(x)": (1 / 2, 1 / 12),
    "Bernoulli(x)": (1 / 4, 3 / 16),
    "Dropout(x, rate, training)": (1 / 4, 3 / 16),
    f"Multinomial<sample_size = {COUNTS}>(logits)": (3 / 4, 3 / 16),
}


@pytest.mark.parametrize("node", DRAWS)
def test_draws_have_their_distribution_and_follow_the_seed(node):
    given = {"rate": np.float32(0.75), "training": True, "logits": np.log(np.float32([[1, 3]]))}
    f = interpreted(f"(float[n] x) => (y, z) {{ y = {node} z = {node} }}", **given)
    x, (mean, variance) = np.full(COUNTS, 0.25, np.float32), DRAWS[node]
    y, z = map(np.asarray, f(x, seed=3))
    assert y.mean() == pytest.approx(mean, abs=4 * np.sqrt(variance / COUNTS))
    assert y.var() == pytest.approx(variance, rel=0.04)
    assert abs(np.corrcoef(y.ravel(), z.ravel())[0, 1]) < 4 / np.sqrt(COUNTS)
    np.testing.assert_array_equal(f({"x": x, "seed": 3})[0], y)
    assert not np.array_equal(f(x)[0], f(x)[0])


def test_a_seed_in_the_model_gives_each_load_the_same_sequence():
    graph = "(float[8] x) => (y) { y = RandomNormalLike<seed = 7.0>(x) }"
    loads = map(interpreted, [graph] * 2)
    first, second = ([np.asarray(f(normal(8))[0]) for _ in "ab"] for f in loads)
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*first)


def test_each_iteration_of_a_loop_draws_anew():
    f = interpreted("""(float[4] x) => (y) <int64 n = {3}, bool go = {1}> {
        y = Loop(n, go) <body = b (i, c) => (m, r) { m = Identity(c) r = RandomUniformLike(x) }>
    }""")
    assert len(np.unique(f(normal(4))[0])) == 12


def test_a_file_takes_the_seed_as_an_input_that_may_be_left_out(tmp_path):
    f = interpreted("(float[8] seed) => (y) { r = RandomNormalLike(seed) y = Add(seed, r) }")
    lm.export(f, tmp_path / "f.lumora")
    loaded, x = lm.load(tmp_path / "f.lumora", device="reference"), normal(8)
    np.testing.assert_array_equal(loaded(x, random_seed=4)["y"], f(x, random_seed=4)[0])
    assert not np.array_equal(loaded(x)["y"], loaded(x)["y"])
    with pytest.raises(lm.LumoraError, match="a seed must be one integer"):
        loaded(x, random_seed=0.5)
