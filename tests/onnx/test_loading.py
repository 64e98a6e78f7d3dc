import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_text import interpreted, model, normal

import lumora as lm
from lumora.onnx import UnsupportedError, load
from lumora.storage.mapping import mapped_file

AFFINE = """(float[n, 2] "in/x", float[2] scale, float[2] b) => (float[n, 2] y, float[n, 2] "z:0") {
    "z:0" = Add(y, b)
    y = Mul("in/x", scale)
}"""
PRODUCT = "(float[2, 300] x) => (float[2, 4] y) { y = MatMul(x, w) }"


def test_inputs_and_outputs_go_by_name_or_position():
    f, x, b = interpreted(AFFINE, scale=np.float32([2, 3])), normal(3, 2), normal(2)
    for outputs in (f(x, b), f(x, b=b), f(**{"in/x": x}, b=b), f({"in/x": x, "b": b.tolist()})):
        y, z = outputs
        assert dict(outputs).keys() == {"y", "z:0"}
        assert outputs["z:0"] is z is outputs[1]
        np.testing.assert_array_equal(y, x * np.float32([2, 3]))
        np.testing.assert_array_equal(z, x * np.float32([2, 3]) + b)
    np.testing.assert_array_equal(f(x, b, scale=[1, 1])["y"], x)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ([normal(3, 2)], {}, r"'b' is missing: the model takes in/x \(float32\[n, 2\]\), b"),
        ([normal(3, 2), normal(2)], {"c": 1}, "there is no input 'c'"),
        ([normal(3, 2), normal(2)], {"b": normal(2)}, "'b' is given twice"),
        ([normal(2)] * 4, {}, "4 inputs are too many"),
        ([normal(3, 2), np.zeros(2)], {}, r"'b' must be float32\[2\], not float64\[2\]"),
        ([normal(3, 3), normal(2)], {}, r"must be float32\[n, 2\], not float32\[3, 3\]"),
        ([normal(2), normal(2)], {}, r"must be float32\[n, 2\], not float32\[2\]"),
        ([normal(3, 2), "text"], {}, "not this str"),
        ([normal(5, 2), normal(2)], {}, "'n' is 5, over its bound of 4"),
    ],
)
def test_a_wrong_call_is_named(args, named, message):
    with pytest.raises(lm.LumoraError, match=message):
        interpreted(AFFINE, dims={"n": 4}, scale=normal(2))(*args, **named)


def test_everything_unsupported_is_named_at_once():
    graph = """(float[2] x) => (float[2] y) {
        a = StringSplit(x)
        b = local.Mystery(x)
        c = Relu<slope = 1.0>(x)
        d = Pad<mode = "mirror">(x, a)
        e = Cast<to = 8>(x)
        f = Gelu(x)
        y = If(x) <then_branch = t () => (float[2] r) { r = local.First(x) },
                   else_branch = e () => (float[2] s) { s = local.Second(x) }>
    }"""
    with pytest.raises(UnsupportedError) as caught:
        interpreted(graph)
    names = ["StringSplit", "local.Mystery", "attribute slope", "mode='mirror'", "type string"]
    for name in (*names, "Gelu in opset 18", "local.First", "local.Second"):
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("{ y = Relu(x) }", 10, "opset 10 is not supported: convert"),
        ("{ y = Relu(x) }", 999, "opset 999 is not supported"),
        ("{ y = Relu(a) a = Relu(y) }", 18, "part of a cycle"),
        ("{ y = Relu(a) }", 18, "no node or input defines 'a'"),
        ("{ y = Relu(x) y = Neg(x) }", 18, "defines 'y' twice"),
        ("{ y = Relu(x, x) }", 18, "Relu cannot take 2 inputs"),
        ("{ y = Concat(x, x) }", 18, "Concat needs the attribute axis"),
        ("{ y = Softmax<axis = 1.5>(x) }", 18, "needs int for the attribute axis"),
        ("{ y = ReduceSum<axes = [0]>(x) }", 13, "ReduceSum with the attribute axes"),
        ("{ y = Softmax<axis = 3>(x) }", 18, "Softmax: there is no axis 3 in 1 dimensions$"),
        ("{ a = Shape(x) y = Add(x, a) }", 18, "Add: needs inputs of one type"),
        ("{ s = SequenceConstruct(x) y = Shape(s) }", 18, "data cannot be a sequence"),
        ('{ y = Add(x, "") }', 18, "Add: its input B cannot be empty"),
        ('{ y = local.F(x) } <domain: "local"> F (a) => (b) { b = local.F(a) }', 18, "itself"),
    ],
)
def test_a_faulty_model_is_named(body, opset, message):
    with pytest.raises(lm.LumoraError, match=message):
        interpreted(f"(float[2] x) => (float[2] y) {body}", opset)(normal(2))


def test_local_functions_take_attributes_and_their_defaults():
    f = interpreted("""(float[3] x) => (float[3] y, float[3] z) {
        y = local.Outer<slope = 0.25>(x)
        z = local.Inner(x)
    }
    <domain: "local", opset_import: ["local" : 1]>
    Outer <slope> (a) => (b) { b = local.Inner<s: float = @slope>(a) }
    <domain: "local", opset_import: ["" : 18]>
    Inner <s: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }""")
    assert [y.tolist() for y in f([-4, 0, 4])] == [[-1, 0, 4], [-2, 0, 4]]


def test_a_file_that_is_no_model_is_named(tmp_path):
    path, whole = tmp_path / "m.onnx", model(PRODUCT, w=normal(300, 4)).SerializeToString()
    with pytest.raises(lm.LumoraError, match=r"cannot read .*m\.onnx"):
        load(path)
    for contents in (b"", b"version https://git-lfs", whole[:2000]):
        path.write_bytes(contents)
        with pytest.raises(lm.LumoraError, match=r"m\.onnx is not a.* ONNX model"):
            load(path)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "a model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model(PRODUCT, w=normal(300, 4)), path, save_as_external_data=True, location="w.bin")
    return path


def test_external_data_is_mapped(external):
    f, x = load(external, device="reference"), normal(2, 300)
    np.testing.assert_allclose(f(x)["y"], x @ normal(300, 4), atol=1e-4)
    (weight,) = f.report(x).graph.leaves("weight")
    assert mapped_file(weight.attr.array) is not None


def test_external_data_must_be_whole_and_in_the_folder(external):
    data = external.with_name("w.bin")
    outside = data.rename(external.parent.parent / "w.bin")
    with pytest.raises(lm.LumoraError, match=r"'w\.bin' is missing"):
        load(external)
    data.write_bytes(outside.read_bytes()[:-1])
    with pytest.raises(lm.LumoraError, match=r"w\.bin is cut short"):
        load(external)
    external.with_name("link").symlink_to(outside)
    for location in ("../w.bin", str(outside), "link"):
        changed = onnx.load(external, load_external_data=False)
        changed.graph.initializer[0].external_data[0].value = location
        external.write_bytes(changed.SerializeToString())
        with pytest.raises(lm.LumoraError, match="outside the model's folder"):
            load(external)


def test_weights_keep_their_width():
    graph = "(float[2, 300] x) => (float[2, 4] y) { v = Cast<to = 1>(w) y = MatMul(x, v) }"
    report = interpreted(graph, w=normal(300, 4).astype(np.float16)).report(normal(2, 300))
    assert [x.dtype for x in report.graph.leaves("weight")] == [lm.float16]


def test_no_name_in_a_model_reaches_generated_source():
    name = "marker */ ?"
    given, result = (helper.make_tensor_value_info(x, 1, [name]) for x in (name, f"{name}2"))
    node = helper.make_node("Neg", [given.name], [result.name], name=name)
    proto = helper.make_model(helper.make_graph([node], name, [given], [result]))
    f = load(proto, dims={name: 8})
    assert f([1, 2, 3])[0].tolist() == [-1, -2, -3]
    (kernel,) = f.report([1, 2, 3]).kernels
    assert "marker" not in kernel.source


def test_a_missing_extra_says_what_to_install():
    script = (
        "import sys; sys.modules['onnx'] = None; from lumora.cli import main; main(['run', 'm'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("run `pip install onnx`\n")
    assert result.stderr.count("\n") == 1
