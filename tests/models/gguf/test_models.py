"""Whole GGUF files, against Transformers with the same dequantised weights."""

import gguf
import numpy as np
import pytest
from support.files import alter
from support.tiny_gguf import CASES, WIDE, logits_of, save_gguf
from support.tiny_llama import relative_error

from lumora import LumoraError
from lumora.models import load
from lumora.models.gguf.header import GgufHeader
from lumora.storage import cache_folder

IDS = np.random.default_rng(0).integers(96, size=12).tolist()
MIXED = ("Q5_0", "Q8_0", "Q4_0", "Q5_1", "F16")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.gguf"


@pytest.mark.parametrize("case", CASES)
def test_each_architecture_in_floats(case, path):
    expected = logits_of(save_gguf(path, case, ("F32", "F16", "BF16")), IDS)
    assert relative_error(load(path, device="reference").logits(IDS), expected) < 1e-5


@pytest.mark.parametrize("case", ["llama", "qwen3moe", "gpt2"])
def test_quantised_architectures(case, path, fine_rounding):
    expected = logits_of(save_gguf(path, case, MIXED), IDS)
    model = load(path, device="reference", kv_cache="float32")
    assert relative_error(model.logits(IDS), expected) < 2e-4
    assert model.bytes_per_weight < 1.5


@pytest.mark.parametrize(
    "settings", [{}, {"attention_factor": 0.7, "beta_fast": 2.0, "beta_slow": 0.5}], ids=str
)
def test_yarn(path, settings):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16} | settings
    stated = {"type": "yarn", "factor": 4.0, "original_context_length": 16}
    stated |= {f"yarn_{key.replace('attention', 'attn')}": x for key, x in settings.items()}
    metadata = {f"qwen2.rope.scaling.{key}": x for key, x in stated.items()}
    theirs = save_gguf(path, "qwen2", metadata=metadata, sizes={"rope_parameters": rope})
    assert relative_error(load(path, device="reference").logits(IDS), logits_of(theirs, IDS)) < 1e-5


def test_every_k_type_in_one_file(path, fine_rounding):
    # The embedding, the head and the stacked experts take the two narrowest.
    types = ("Q3_K", "Q4_1", "Q4_K", "Q5_K", "Q6_K", "Q2_K", "Q2_K", "Q2_K", "Q3_K")
    expected = logits_of(save_gguf(path, "qwen3moe", types, sizes=WIDE), IDS[:4])
    assert {x.kind for x in GgufHeader([path]).tensors.values()} == {"F32", *types}
    model = load(path, device="reference", kv_cache="float32")
    assert relative_error(model.logits(IDS[:4]), expected) < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama", "qwen3moe"])
def test_compiled_files_choose_the_same_tokens(case, path):
    reference = save_gguf(path, case, MIXED)
    tokens = list(load(path).generate(IDS, max_tokens=8))
    logits = logits_of(reference, IDS + tokens)[len(IDS) - 1 : -1]
    assert (logits.max(axis=1) - logits[range(8), tokens]).max() < 0.02


def test_floats_can_be_quantised_and_nothing_else(path):
    expected = logits_of(save_gguf(path), IDS)
    model = load(path, device="reference", quantize="q8")
    assert 1e-4 < relative_error(model.logits(IDS), expected) < 0.03
    save_gguf(path, types=MIXED)
    for option in ({"quantize": "q4"}, {"activations": "bfloat16"}):
        with pytest.raises(LumoraError, match=f"quantised already: leave {next(iter(option))} out"):
            load(path, **option)


def test_a_warm_start_does_not_parse_the_file_and_a_damaged_cache_is_rebuilt(path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(path.parent / "cache"))
    save_gguf(path, types=MIXED)
    first = load(path, device="reference").logits(IDS[:2])
    with monkeypatch.context() as patch:
        patch.delattr(gguf, "GGUFReader")
        np.testing.assert_array_equal(load(path, device="reference").logits(IDS[:2]), first)
    [planes] = (cache_folder() / "quantized").iterdir()
    whole = planes.read_bytes()
    alter(planes)
    np.testing.assert_array_equal(load(path, device="reference").logits(IDS[:2]), first)
    assert planes.read_bytes() == whole
    for file in cache_folder().glob("*/*"):
        start = file.read_bytes()[:20]
        file.unlink()
        file.write_bytes(start)
    np.testing.assert_array_equal(load(path, device="reference").logits(IDS[:2]), first)


def test_an_opened_file_keeps_its_tensors_when_another_takes_its_path(path):
    def first_byte(header):
        return header.raw("output_norm.weight")[0]

    save_gguf(path)
    old = GgufHeader([path])
    content, offset = bytearray(path.read_bytes()), old.tensors["output_norm.weight"].offset
    before = content[offset]
    content[offset] ^= 1
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)
    assert (first_byte(old), first_byte(GgufHeader([path]))) == (before, before ^ 1)


def tensor(name, kind, nbytes):
    return [(name, np.zeros((2, nbytes), np.uint8), gguf.GGMLQuantizationType[kind])]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": tensor("blk.9.ffn_up.weight", "IQ3_S", 110)}, "as IQ3_S, which is not"),
        ({"extra": tensor("blk.0.ffn_other.weight", "Q8_0", 34)}, "blk.0.ffn_other.weight is not"),
        ({"metadata": {"general.architecture": "mamba"}}, "architecture mamba.*torch.compile"),
        ({"metadata": {"general.type": "adapter"}}, 'general.type = "adapter" is not'),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, '"longrope" is not implemented'),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "dimension_count = 8 is not"),
        ({"metadata": {"llama.attention.clamp_kqv": 8.0}}, "clamp_kqv is not implemented"),
        ({"metadata": {"llama.block_count": 3}}, "lacks the tensor.*layers.2"),
        ({"metadata": {"llama.feed_forward_length": 32}}, r"ffn_gate.weight has the shape \(96"),
        ({"metadata": {"tokenizer.ggml.model": "rwkv"}}, '"rwkv" is not implemented'),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message, path):
    save_gguf(path, **changes)
    with pytest.raises(LumoraError, match=message):
        load(path, device="reference")


@pytest.mark.parametrize("kept", [0, 6, 20, 300, 1500, -100])
def test_a_file_cut_short_is_refused(kept, path):
    save_gguf(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(LumoraError, match="damaged or cut short"):
        load(path, device="reference")
