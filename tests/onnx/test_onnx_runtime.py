"""ONNX Runtime's own operators, each held against ONNX Runtime."""

from unittest.mock import Mock

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from support.onnx_text import model as from_text
from support.onnx_text import normal

import lumora as lm
from lumora.onnx import UnsupportedError, load

onnxruntime.disable_telemetry_events()
F, U8, I8 = np.float32, np.uint8, np.int8
DEFAULT_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization", "MaxRoiPool", "RoiAlign")
DEFAULT_DOMAIN += ("TfIdfVectorizer",)


def ints(*items):
    return np.array(items, np.int32)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def one_node(op, inputs, outputs=(1,), fed=1, opset=11, **attributes):
    """The model and its feed: the first `fed` inputs. `None` and 0 leave out an input or output."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feed = {name: given.pop(name) for name in names[:fed] if name}
    results = [f"y{i}" if wanted else "" for i, wanted in enumerate(outputs)]
    domain = "" if op in DEFAULT_DOMAIN else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "n", domain=domain, **attributes)],
        "main",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in given.items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def theirs(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Without this, an x86 processor that lacks VNNI saturates its sums of 8-bit products.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_agrees(found, expected, tolerance=2e-6):
    """`tolerance` is relative to the largest result. Codes may round a near tie the other way."""
    found = np.asarray(found)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    errors = np.abs(found.astype(float) - expected)
    if expected.dtype.itemsize == 1:
        assert errors.max() <= 1 and errors.mean() < 0.02
    else:
        assert errors.max() <= tolerance * np.abs(expected).max()


def check(*args, device="reference", tolerance=2e-6, **settings):
    model, feed = one_node(*args, **settings)
    f = load(model, device=device, search=0, threads=1)
    for found, expected in zip(f(feed), theirs(model, feed), strict=True):
        assert_agrees(found, expected, tolerance)
    return f, feed


X, VECTOR = normal(2, 3, 16), normal(16)
KEYS, VALUES = normal(2, 5, 16), normal(2, 5, 16)[::-1] + 1
FLAGS = ints([1, 1, 0, 1, 0], [0, 1, 1, 1, 1])


@pytest.mark.parametrize(
    ("extra", "settings"),
    [
        ([], {}),
        ([ints(3, 1)], {"scale": 0.7}),
        ([ints(3, 2, 1, 0)], {}),
        ([FLAGS[:, :3]], {"mask_filter_value": -2.0}),
        ([(normal(2, 3, 3) > 0).astype(np.int32)], {"mask_filter_value": -50.0}),
        ([None, None, normal(1, 2, 3, 3)], {"unidirectional": 1}),
        ([FLAGS, normal(2, 2, 2, 2, 8)], {"unidirectional": 1, "outputs": (1, 1)}),
        ([], {"qkv_hidden_sizes": [12, 12, 24]}),
    ],
)
def test_attention(extra, settings):
    check("Attention", [X, normal(16, 48) / 4, normal(48), *extra], num_heads=2, **settings)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_quantised_attention(dtype):
    operands = [codes(U8, 2, 3, 16), codes(dtype, 16, 48), normal(48), F(0.01)]
    check("QAttention", [*operands, F(0.002)], num_heads=2)
    rest = [abs(normal(48)) / 500, FLAGS, U8(120), codes(dtype, 48), normal(2, 2, 2, 2, 8)]
    check("QAttention", operands + rest, (1, 1), num_heads=2, unidirectional=1)


PAST = normal(2, 2, 2, 8)


@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        ([X, KEYS, VALUES], {"scale": 0.2}),
        ([X, KEYS, normal(2, 5, 8), normal(40), FLAGS, normal(2, 1, 3, 5)], {}),
        ([X, KEYS, VALUES, None, ints(2, 5)], {"mask_filter_value": -3.0}),
        ([X, normal(2, 2, 5, 8), normal(2, 2, 5, 8) + 1, normal(48)], {}),
        ([X, X + 1, -X], {"unidirectional": 1}),
        ([X, X + 1, -X, normal(48), FLAGS, None, PAST, -PAST], {"outputs": (1, 1, 1)}),
        ([X, X + 1, -X, *[None] * 3, PAST, -PAST], {"outputs": (1, 1, 1), "unidirectional": 1}),
    ],
)
def test_multi_head_attention(inputs, settings):
    check("MultiHeadAttention", inputs, fed=8, num_heads=2, **settings)


COS, SIN = np.cos(normal(12, 8)), np.sin(normal(12, 8))
POSITIONS = np.array([[4, 0, 9], [1, 2, 3]])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("x", "positions", "settings"),
    [
        (normal(2, 3, 32), POSITIONS, {}),
        (normal(2, 4, 3, 16), np.array([5]), {}),
        (normal(2, 3, 48), POSITIONS, {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(x, positions, settings, interleaved):
    check("RotaryEmbedding", [x, positions, COS, SIN], fed=2, interleaved=interleaved, **settings)


def grouped(batch, rows, capacity, ends, packed=False):
    """The inputs of a GroupQueryAttention with four heads of 16 in two groups."""
    qkv, past = normal(batch, rows, 128), normal(2, batch, 2, capacity, 16)
    operands = [qkv, None, None] if packed else np.split(qkv, [64, 96], axis=-1)
    return [*operands, *past, ints(*ends) - 1, np.int32(max(ends))]


GROUPS = {"outputs": (1, 1, 1), "fed": 7, "num_heads": 4, "kv_num_heads": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1, "scale": 0.1, "softcap": 1.5},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2},
        {"smooth_softmax": 1},
    ],
)
@pytest.mark.parametrize(
    "inputs",
    [
        grouped(2, 4, 0, [4, 4]),
        grouped(2, 1, 5, [6, 3], packed=True),
        grouped(1, 3, 4, [7]),
        grouped(2, 1, 9, [4, 6]),
    ],
    ids=["prompt", "token", "later prompt", "preallocated"],
)
def test_group_query_attention(inputs, settings):
    tables = [COS, SIN] if "do_rotary" in settings else []
    check("GroupQueryAttention", inputs + tables, **GROUPS, **settings)


def test_group_query_attention_with_positions_a_bias_and_sinks():
    extra = [COS, SIN, np.array([[9], [2]]), normal(2, 1, 1, 6), normal(4)]
    check("GroupQueryAttention", grouped(2, 1, 5, [6, 6]) + extra, do_rotary=1, **GROUPS)


def test_group_query_attention_normalises_each_head():
    """ONNX Runtime does that only on a GPU, so it gets operands that are already normalised."""
    inputs, weights = [*grouped(2, 1, 5, [6, 3]), COS, SIN], X[0, :2]
    settings = {"qk_norm_epsilon": 0.3, "k_norm_epsilon": 0.7, "do_rotary": 1, **GROUPS}
    model, feed = one_node("GroupQueryAttention", [*inputs, *[None] * 5, *weights], **settings)
    for i, epsilon in enumerate([0.3, 0.7]):
        heads = inputs[i].reshape(2, -1, 16)
        heads = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * weights[i]
        inputs[i] = heads.reshape(2, 1, -1)
    expected = theirs(*one_node("GroupQueryAttention", inputs, do_rotary=1, **GROUPS))
    for pair in zip(load(model, device="reference")(feed), expected, strict=True):
        assert_agrees(*pair)


def test_one_program_decodes_as_the_cache_grows():
    graph = """(float[1, 1, 128] qkv, float[1, 2, past, 16] k, float[1, 2, past, 16] v,
                int32[1] last, int64[1, total] mask) => (float[] y, float[] keys, float[] values) {
        size = Shape<start = 1>(mask)
        length = Cast<to = 6>(size)
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
            (qkv, "", "", k, v, last, length, cos, sin)
    }"""
    model = from_text(graph, cos=COS, sin=SIN)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    f = load(model, dims={"past": 11, "total": 12}, search=0, threads=1)
    k, v = normal(2, 1, 2, 2, 16)
    for n, qkv in enumerate(normal(3, 1, 1, 128), 2):
        feed = {"qkv": qkv, "k": k, "v": v, "last": ints(n), "mask": np.ones((1, n + 1), np.int64)}
        _, k, v = expected = theirs(model, feed)
        for pair in zip(f(feed), expected, strict=True):
            assert_agrees(*pair)
    assert [*f._compiled] == [{"past", "total"}]
    with pytest.raises(IndexError):
        f(feed | {"last": ints(5)})


def test_a_padded_prompt_attends_to_its_own_tokens():
    model, feed = one_node("GroupQueryAttention", grouped(2, 4, 0, [2, 4]), **GROUPS)
    found, expected = np.asarray(load(model, device="reference")(feed)[0]), theirs(model, feed)[0]
    assert_agrees(found[0, :2], expected[0, :2])
    assert_agrees(found[1], expected[1])


IDS = ints([4, 0, 2], [1, 1, 3])
TABLES = [normal(5, 16), normal(4, 16)]
IMAGE, FILTERS = normal(1, 4, 6, 5), normal(6, 2, 3, 3)
CONV = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}


@pytest.mark.parametrize(
    ("op", "inputs", "settings"),
    [
        ("LayerNormalization", [X, VECTOR], {}),
        ("LayerNormalization", [X, X[0], X[1]], {"axis": 1, "epsilon": 0.1, "outputs": (1, 1, 1)}),
        ("SimplifiedLayerNormalization", [X, VECTOR], {"opset": 21}),
        ("SimplifiedLayerNormalization", [X, X[0]], {"axis": 1, "epsilon": 0.1, "outputs": (1, 1)}),
        ("SkipLayerNormalization", [X, X[1], VECTOR], {"epsilon": 0.5}),
        ("SkipLayerNormalization", [X, X * X, VECTOR, *X[0, :2]], {"outputs": (1, 1, 1, 1)}),
        ("SkipSimplifiedLayerNormalization", [X, X[:1], VECTOR], {"epsilon": 0.5}),
        ("SkipSimplifiedLayerNormalization", [X, X * X, *X[0, :2]], {"outputs": (1, 1, 1, 1)}),
        ("EmbedLayerNormalization", [IDS, None, *TABLES, None, *X[0, :2]], {"outputs": (1, 1)}),
        (
            "EmbedLayerNormalization",
            [IDS, IDS % 2, *TABLES, normal(2, 16), *X[0, :2], FLAGS[:, :3], IDS[::-1] % 4],
            {"outputs": (1, 1, 1), "epsilon": 0.1},
        ),
        ("Gelu", [X], {}),
        ("BiasGelu", [X, VECTOR], {}),
        ("FastGelu", [X], {}),
        ("FastGelu", [X, VECTOR], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("FusedMatMul", [X, KEYS], {"transB": 1, "alpha": 0.3}),
        ("TransposeMatMul", [X, normal(3, 4)], {"transA": 1}),
        ("FusedMatMul", [normal(3, 2, 4), normal(4, 2, 5)], {"transBatchA": 1, "transBatchB": 1}),
        ("FusedMatMul", [normal(4, 2, 3), normal(2, 4, 5)], {"transBatchA": 1, "transA": 1}),
        ("FusedGemm", [X[0], KEYS[0]], {"transB": 1, "activation": "Relu"}),
        (
            "FusedGemm",
            [X[0], X[1], VECTOR],
            {"transA": 1, "beta": 2.0, "activation": "LeakyRelu", "activation_alpha": 0.2},
        ),
        (
            "FusedGemm",
            [X[0], normal(16, 4)],
            {"activation": "Selu", "activation_alpha": 0.5, "activation_gamma": 2.0},
        ),
        ("FusedConv", [IMAGE, FILTERS], {**CONV, "activation": "Tanh"}),
        (
            "FusedConv",
            [IMAGE, FILTERS, normal(6), normal(1, 6, 3, 5)],
            {**CONV, "activation": "Clip", "activation_params": [-1.0, 2.0]},
        ),
        (
            "FusedConv",
            [IMAGE, FILTERS],
            {**CONV, "activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
        ),
    ],
)
def test_a_float_operator(op, inputs, settings):
    check(op, inputs, **settings)


S, T, COLUMNS = F(0.0213), F(0.0371), abs(normal(6)) / 100


@pytest.mark.parametrize("dtype", [U8, I8])
def test_the_8_bit_products(dtype):
    a, b, zeros = codes(U8, 5, 16), codes(dtype, 16, 6), codes(dtype, 6)
    check("DynamicQuantizeMatMul", [X, b, S])
    check("DynamicQuantizeMatMul", [X, b, COLUMNS, zeros, normal(6)])
    check("MatMulIntegerToFloat", [a, b, S, T])
    check("MatMulIntegerToFloat", [a, b, S, COLUMNS, U8(7), zeros, normal(6)])
    check("QGemm", [a.T, S, U8(7), b.T, COLUMNS, zeros], transA=1, transB=1, alpha=0.5)
    check("QGemm", [a, S, U8(130), b, T, zeros[0], ints(*range(0, 6000, 1000)), F(0.9), U8(99)])


@pytest.mark.parametrize("dtype", [U8, I8])
def test_the_qlinear_operators(dtype):
    x, y, p, q = codes(dtype, 2, 4, 6, 5), codes(dtype, 6, 1), dtype(100), dtype(21)
    check("QLinearAdd", [x, S, p, y, T, q, T, p])
    check("QLinearMul", [x, S, p, y, T, q, F(0.1), p])
    check("QLinearWhere", [IMAGE > 0, x, S, p, y, T, q, T, p])
    check("QLinearConcat", [T, q, x, S, p, x[:, :1], T, q], fed=0, axis=1)
    check("QLinearSigmoid", [x, S, p, F(1 / 256), q])
    check("QLinearLeakyRelu", [x, S, p, T, q], alpha=0.3)
    for opset in (11, 13):
        lowest = dtype(np.iinfo(dtype).min)
        model, feed = one_node("QLinearSoftmax", [x, S, p, F(1 / 256), lowest], axis=2)
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
        assert_agrees(load(model, device="reference")(feed)[0], theirs(model, feed)[0])
    window = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 2]}
    check("NhwcMaxPool", [x], **window)
    for last in (0, 1):
        pooled = [x, S, p, T, q]
        check("QLinearGlobalAveragePool", pooled, channels_last=last)
        check("QLinearAveragePool", pooled, channels_last=last, count_include_pad=last, **window)
        w = codes(I8, 6, 5 if last else 4, 3, 2)
        rest = [w, COLUMNS, np.zeros(6, I8), T * 4, q, ints(*range(6)) * 500]
        check("QLinearConv", [x, S, p, *rest], channels_last=last, **window)


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantised_embeddings(has_segments):
    segments, table, scale, zero = (
        (IDS % 2, codes(U8, 2, 16), T, U8(9)) if has_segments else [None] * 4
    )
    tables = [codes(U8, 5, 16), codes(U8, 4, 16), table, *codes(U8, 2, 16), FLAGS[:, :3]]
    parameters = [S, T, scale, S, T, U8(120), U8(3), zero, U8(50), U8(200)]
    check("QEmbedLayerNormalization", [IDS, segments, *tables, *parameters], (1, 1), epsilon=0.1)


@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_network_that_it_quantised_and_then_optimised(tmp_path, form):
    graph = """(float[1, 4, 6, 5] x) => (float[1, 3] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        b = Sigmoid(a)
        c = Add(a, b)
        d = MaxPool<kernel_shape = [2, 2]>(c)
        e = GlobalAveragePool(d)
        f = Flatten(e)
        y = Gemm(f, u, bias)
    }"""
    source = from_text(graph, w=normal(8, 4, 3, 3), u=normal(8, 3), bias=normal(3))
    del source.opset_import[1:]
    onnx.save(source, tmp_path / "float.onnx")
    samples = iter([{"x": IMAGE}, None])
    reader, form = Mock(get_next=lambda: next(samples)), quantization.QuantFormat[form]
    paths, unsigned = (tmp_path / "float.onnx", tmp_path / "8.onnx"), quantization.QuantType.QUInt8
    quantization.quantize_static(*paths, reader, form, activation_type=unsigned)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(tmp_path / "8.onnx", options)
    fused = onnx.load(tmp_path / "fused.onnx")
    assert "com.microsoft" in {node.domain for node in fused.graph.node}
    found = load(fused, device="reference")(IMAGE)[0]
    assert_agrees(found, theirs(onnx.load(tmp_path / "8.onnx"), {"x": IMAGE})[0], 1 / 255)


@pytest.mark.parametrize("dtype", [I8, np.uint16])
def test_quantising_in_its_domain(dtype):
    check("QuantizeLinear", [X, COLUMNS[:3], codes(dtype, 3)], axis=1, tolerance=0)
    check("DequantizeLinear", [codes(dtype, 4, 6), S, dtype(9)])


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
def test_a_dynamically_quantised_lstm(direction, count):
    weights = [codes(I8, count, 16, 20), codes(I8, count, 5, 20)]
    scales = abs(normal(count, 20)) / 300, np.zeros((count, 20), I8)
    states = [normal(count, 40), None, normal(count, 1, 5), -normal(count, 1, 5), normal(count, 15)]
    inputs = [normal(4, 1, 16), *weights, *states, *scales, *(x[:, 0] for x in scales)]
    check("DynamicQuantizeLSTM", inputs, (1, 1, 1), hidden_size=5, direction=direction)


def nbits(bits, block_size, length, zeros=None, columns=32):
    """The inputs and the attributes of a MatMulNBits."""
    blocks = -(-length // block_size)
    points = {
        "packed": codes(U8, columns, -(-blocks * bits // 8)),
        "float": normal(columns, blocks),
    }
    b, scales = codes(U8, columns, blocks, block_size * bits // 8), normal(columns, blocks) / 9
    inputs = [normal(2, 5, length), b, scales, points.get(zeros), None, normal(columns)]
    return inputs, {"K": length, "N": columns, "bits": bits, "block_size": block_size}


@pytest.mark.parametrize(
    "case",
    [
        (4, 32, 96),
        (4, 16, 40, "packed"),
        (4, 128, 256, "float"),
        (8, 32, 64),
        (8, 64, 130, "packed"),
        (2, 32, 160, "packed"),
    ],
)
def test_a_product_with_blocks_of_few_bits(case):
    inputs, settings = nbits(*case)
    check("MatMulNBits", inputs, **settings)
    # Activations that int8 holds exactly: whole numbers, with 127 in each run of 16.
    inputs[0] = np.clip(np.round(inputs[0] * 40), -127, 127)
    inputs[0][..., ::16] = 127
    expected = theirs(*one_node("MatMulNBits", inputs, **settings))[0]
    model, feed = one_node("MatMulNBits", inputs, accuracy_level=4, **settings)
    assert_agrees(load(model, device="reference")(feed)[0], expected)


@pytest.mark.parametrize("case", [(4, 32, 128), (4, 128, 256, "packed"), (8, 32, 128)])
def test_few_bits_stay_packed_and_use_the_dot_instructions(case):
    inputs, settings = nbits(*case, columns=64)
    model, feed = one_node("MatMulNBits", inputs, accuracy_level=4, **settings)
    f, exact = (
        load(model, search=0, threads=1),
        theirs(*one_node("MatMulNBits", inputs, **settings)),
    )
    (product,) = [x for x in f.report(feed).kernels if "dot_" in x.source]
    sizes = product.buffers.partition("weight uint8[")[2].partition("]")[0].split(" x ")
    assert np.prod([int(n) for n in sizes]) == inputs[1].size
    ours, peer = (np.std(np.asarray(y[0]) - exact[0]) for y in (f(feed), theirs(model, feed)))
    assert 0 < ours < 1.05 * peer


def test_a_product_of_halves_with_4_bits():
    (a, b, scales, *_), settings = nbits(4, 32, 64)
    check("MatMulNBits", [a.astype("f2"), b, scales.astype("f2")], tolerance=2**-10, **settings)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gathering_packed_rows(bits, has_zeros):
    zeros = codes(U8, 5, -(-3 * bits // 8)) if has_zeros else None
    inputs = [codes(U8, 5, 6 * bits), np.array([[4, -1], [0, 7]]), normal(5, 3), zeros]
    check("GatherBlockQuantized", inputs, fed=0, bits=bits, block_size=16)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gathering_4_bit_columns(dtype):
    data, zeros = ((codes(U8, n, 6) % 16).astype(dtype) for n in (40, 3))
    inputs = [data, ints(5, 0, 2), normal(3, 6), zeros]
    check("GatherBlockQuantized", inputs, fed=0, block_size=16, gather_axis=1, quantize_axis=0)


BOXES = F([[0, 0, 9, 7], [2.6, 1, 5, 11], [-9, 3, 4, 30], [40, 40, 50, 50], [-30, -30, -20, -9]])


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("shift", [0, -5])
def test_the_maximum_of_aligned_regions(ratio, shift):
    inputs = [normal(2, 3, 6, 5) + shift, BOXES, np.array([1, 0, 1, 0, 0])]
    sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    check("RoiAlign", inputs, opset=16, mode="max", sampling_ratio=ratio, **sizes)


def test_the_maximum_of_regions_of_whole_pixels():
    regions = np.hstack([F([[1], [0], [1], [0], [0]]), BOXES])
    check("MaxRoiPool", [normal(2, 3, 6, 5) - 1, regions], pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_counts_of_ngrams(mode):
    pool = {"pool_int64s": [0, 2, 1, 1, 2, 0, 1, 0, 1], "ngram_counts": [0, 2, 6]}
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    outputs = {"ngram_indexes": [4, 0, 1, 3, 2], "weights": [0.5, 2.0, 3.0, 0.25, 7.0]}
    tokens = (codes(U8, 4, 12) % 3).astype(np.int32)
    check("TfIdfVectorizer", [tokens], mode=mode, **pool, **lengths, **outputs)


@pytest.mark.parametrize(
    ("op", "inputs", "settings", "message"),
    [
        ("MoE", [X], {}, "com.microsoft.MoE, at node 'n': load the model as it was before"),
        ("Gelu", [X], {"fast": 1}, "Gelu with the attribute fast, at node 'n': export the model"),
        ("Attention", [X, X], {"num_heads": 1, "do_rotary": 1}, "with do_rotary=1, at node 'n'"),
        ("MatMulNBits", [*nbits(4, 32, 32)[0][:4], IDS], nbits(4, 32, 32)[1], "the input g_idx"),
        ("MatMulNBits", *nbits(3, 32, 32), "with bits=3"),
        ("FusedGemm", [X, X], {"activation": "Mish"}, "activation='Mish'"),
        ("MultiHeadAttention", [X], {"num_heads": 1}, "MultiHeadAttention 'n': .* CPU provider"),
        ("RotaryEmbedding", [X, POSITIONS, COS, SIN], {"scale": 2.0}, "'n': scale=2.0 is not"),
        (
            "MultiHeadAttention",
            [X, X, X],
            {"num_heads": 1, "outputs": (1, 0, 0, 1)},
            "'n': output 3 is not supported: export the model",
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(op, inputs, settings, message):
    model, feed = one_node(op, inputs, **settings)
    with pytest.raises(UnsupportedError, match=message):
        load(model, device="reference")(feed)


@pytest.mark.parametrize(
    ("op", "inputs", "settings", "message"),
    [
        ("Attention", [X, normal(16, 48)], {}, "needs the attribute num_heads"),
        ("Attention", [X, normal(16, 48)], {"num_heads": 3}, "cannot split .* 3 heads"),
        ("QuickGelu", [X], {"alpha": 1}, "needs float for the attribute alpha"),
        ("BiasGelu", [X, IDS], {}, "its input bias cannot be int32"),
        ("MatMulNBits", nbits(4, 32, 64)[0], nbits(8, 32, 64)[1], "N=32 rows of 2 blocks do not"),
        ("MatMulNBits", *nbits(4, 24, 48), "block_size must be a power of 2 .* not 24"),
    ],
)
def test_a_faulty_node_is_named(op, inputs, settings, message):
    model, feed = one_node(op, inputs, **settings)
    with pytest.raises(lm.LumoraError, match=f"{op} 'n'.*{message}"):
        load(model, device="reference")(feed)
