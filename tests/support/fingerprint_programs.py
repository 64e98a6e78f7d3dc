"""The programs that `fingerprints.py` records. Each function compiles some, and yields its name."""

from support import kernels
from support.kernels import normal
from support.random_graphs import RandomProgram

import lumora as lm
from lumora import models, nn, rl, train

CPUS = ["avx2", "avx512", "neon"]
GPUS = ["cuda-emulator", "hip-emulator-32", "hip-emulator-64", "webgpu"]


def causal_attention(q, k, v):
    return nn.attention(q, k, v, causal=True)


def attention_gradient(*qkv):
    return train.grad(lambda qkv: causal_attention(*qkv).sum())(qkv)


def half_product(a, b):
    return a.astype(lm.float32) @ b.astype(lm.float32).mT


def functions():
    qkv = [normal(1, 2, 600, 64) for _ in range(3)]
    halves = normal(256, 512).astype(lm.float16), normal(384, 512).astype(lm.float16)
    return {
        "attention": (causal_attention, qkv),
        "attention_gradient": (attention_gradient, qkv),
        "half_product": (half_product, halves),
        "weighted_mean": (
            lambda p, v: (p / p.sum(axis=-1, keepdims=True)) @ v,
            [qkv[0].mT, qkv[1]],
        ),
        "long_sum": (lambda x: (x * x).sum(axis=1), [normal(3, 100_000)]),
        "transpose": (lambda x: x.T * 2, [normal(200, 328)]),
        "recurrence": (
            lambda x: lm.scan(lambda h, row: (lm.tanh(h + row), h), x[0], x),
            [normal(9, 40)],
        ),
    }


def hand_written(device, folder, note):
    for case in kernels.ALL:
        function, inputs, *_ = case()
        lm.compile(function, device=device, threads=2).prepare(*inputs)
        yield case.__name__
    for name, (function, inputs) in functions().items():
        lm.compile(function, device=device, threads=2).prepare(*inputs)
        yield name


def random_programs(device, folder, note):
    for program in map(RandomProgram, range(12 if device == "cpu" else 3)):
        lm.compile(program, device=device, dynamic=program.dynamic).prepare(program.inputs)
        yield f"seed{program.seed}"


def training(device, folder, note):
    key = lm.random.key(0)
    networks = {
        "cnn": ([nn.Conv2d(3, 16, 3), nn.GroupNorm(2, 16), lm.relu], (8, 3, 32, 32)),
        "lstm": ([nn.LSTM(8, 16), lambda pair: pair[0]], (4, 6, 8)),
        "gru": ([nn.GRU(8, 16), lambda pair: pair[0]], (4, 6, 8)),
        "transformer": (
            [nn.LayerNorm(64), nn.MultiheadAttention(64, 4, causal=True), nn.Linear(64, 256)],
            (4, 256, 64),
        ),
    }
    for name, (layers, shape) in networks.items():
        network = nn.Sequential(*layers)

        def loss(params, x, network=network):
            return (network(params, x) ** 2).mean()

        train.Trainer(loss, network.init(key), train.AdamW(0.05), device=device).step(
            normal(*shape)
        )
        yield name
    gradient = train.grad(lambda w, x: lm.tanh(lm.tanh(x @ w) @ w.T).sum())
    lm.compile(gradient, device=device, memory=6 << 20).prepare(normal(64, 2048), normal(256, 64))
    yield "memory_limit"
    episodes = rl.start(rl.CartPole(), key, 4)

    def rollout(episodes, key):
        return rl.rollout(rl.CartPole(), lambda x, _: lm.argmax(x[:2]), episodes, key, 8)[1]

    lm.compile(rollout, device=device).prepare(episodes, key)
    yield "rollout"


def llama(device, folder, note):
    from support.tiny_llama import save_llama

    saved = save_llama(folder / "llama")
    for quantize in (None, "q4"):
        models.load(saved, device=device, quantize=quantize).reports()
        yield f"llama_{quantize}"


def library(device, folder, note):
    from support import tiny_families
    from support.tiny_decoders import TINY_CONFIGS, save_family
    from support.tiny_gguf import save_gguf
    from support.tiny_smolvlm import save_smolvlm

    for family in TINY_CONFIGS:
        models.load(save_family(folder / family, family), device=device).reports()
        yield family
    (folder / "smolvlm").mkdir()
    models.load(save_smolvlm(folder / "smolvlm"), device=device).reports()
    yield "smolvlm"
    save_gguf(folder / "tiny.gguf", types=("Q8_0", "Q4_0"))
    models.load(folder / "tiny.gguf", device=device).reports()
    yield "gguf"
    for name in ("bert", "resnet", "diffusion"):
        getattr(tiny_families, f"save_{name}")(folder / name)
        models.load(folder / name, device=device).report()
        yield name


def pytorch(device, folder, note):
    import torch
    from support.architectures import build

    for name in ("Bert", "Llama", "Gemma2", "T5", "Swin", "ConvNext"):
        model, inputs = build(name)
        with torch.no_grad():
            torch.compile(model, backend="lumora", options={"device": device})(**inputs)
        yield name
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True)
    compiled = torch.compile(layer, backend="lumora", options={"device": device})
    compiled(torch.zeros(2, 9, 32)).sum().backward()
    yield "backward"


def onnx_operators(device, folder, note):
    """The first of ONNX's own node tests for each kind of layer."""
    from onnx.backend.test.case.node import collect_testcases

    cases = {case.name: case for case in collect_testcases(None)}
    kinds = "attention_4d_causal attention_4d_gqa basic_conv convtranspose lstm gru simple_rnn "
    kinds += "layer_normalization_3d group_normalization batchnorm maxpool_2d averagepool_2d "
    kinds += "resize_upsample gridsample qlinearconv matmulinteger loop11 top_k gemm sce_mean"
    for kind in kinds.split():
        case = cases[min(name for name in cases if name.startswith(f"test_{kind}"))]
        lm.onnx.Backend.prepare(case.model, device, search=0).run(case.data_sets[0][0])
        yield kind


def exported(suffix, folder, note):
    for name, (function, inputs) in functions().items():
        lm.export(lm.compile(function), folder / f"{name}.{suffix}", *inputs)
        note((folder / f"{name}.{suffix}").read_text("latin-1"))
        yield name


# Each group's programs, where they are compiled, and whether other schedules are recorded too.
GROUPS = {
    "kernels": (hand_written, [*CPUS, *GPUS, "xla"], True),
    "random": (random_programs, ["avx2", "cuda-emulator", "webgpu", "xla"], False),
    "training": (training, ["avx2", "cuda-emulator"], False),
    "llama": (llama, [*CPUS, *GPUS, "xla"], False),
    "library": (library, ["avx2"], False),
    "pytorch": (pytorch, ["avx2"], False),
    "onnx": (onnx_operators, ["avx2"], False),
    "exported": (exported, ["onnx", "mlir"], False),
}
