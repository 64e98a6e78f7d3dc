"""Keys and values that float16 cannot hold. Expected values are Transformers'."""

import gguf
import numpy as np
import pytest
import torch
from support.tiny_gguf import logits_of, save_gguf
from support.tiny_llama import (
    random_ids,
    reference_logits,
    reference_model,
    relative_error,
    save_llama,
)

import lumora as lm
from lumora.formats.archive import Archive
from lumora.models import load

IDS = random_ids(12)
LARGE = 2.0**18
RARE = 256  # `random_ids` never gives it.
Q8_ERROR = 0.05  # What 8-bit weights cost these tiny models, with any cache.


def save_changed(folder, change, **settings):
    """`change` is given the first layer's attention, and the embeddings."""
    model = reference_model(save_llama(folder, **settings))
    with torch.no_grad():
        change(model.model.layers[0].self_attn, model.model.embed_tokens.weight)
    model.save_pretrained(folder)
    return folder


def large_values(attention, embeddings):
    attention.v_proj.weight *= LARGE


def overflow_at_the_rare_token(attention, embeddings):
    """One channel of its key overflows. Queries are so small there that it barely matters.

    They are negative too, so an infinite key would just hide the token, and give no NaN.
    """
    embeddings[:, 0] = 0
    embeddings[RARE, 0] = 1
    slowest_pair = [3, 7]  # Of rope's channels, in a head of 8.
    attention.k_proj.weight[3, 0] = LARGE
    for head in (0, 1):
        rows = [8 * head + channel for channel in slowest_pair]
        attention.q_proj.weight[rows] = 0
        attention.q_proj.bias[rows] = torch.tensor([-1 / LARGE, 0])


@pytest.fixture(scope="module")
def rare_key(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rare key")
    return save_changed(folder, overflow_at_the_rare_token, attention_bias=True)


def test_the_default_with_quantize_and_its_exported_file(tmp_path):
    folder, path = save_changed(tmp_path / "model", large_values), tmp_path / "model.lumora"
    model, expected = load(folder, quantize="q8", device="reference"), reference_logits(folder, IDS)
    lm.export(model, path)
    assert relative_error(model.next_logits(IDS), expected[-1]) < Q8_ERROR
    assert relative_error(lm.load(path, device="reference").logits(IDS), expected) < Q8_ERROR
    graph = Archive(path).function(device="reference")
    assert relative_error(graph.run({"ids": np.int32(IDS)})["logits"], expected) < Q8_ERROR


def test_the_default_for_a_gguf_file(tmp_path):
    reference = save_gguf(path := tmp_path / "model.gguf", "llama3", ("Q8_0",))
    (bias,) = (x for x in gguf.GGUFReader(path, "r+").tensors if x.name == "blk.0.attn_v.bias")
    bias.data[...] *= LARGE
    reference.model.layers[0].self_attn.v_proj.bias.data *= LARGE
    assert abs(bias.data).max() > 65504
    ids = [x % 96 for x in IDS]
    logits = load(path, device="reference").logits(ids)
    assert relative_error(logits, logits_of(reference, ids)) < Q8_ERROR


def test_an_overflow_in_a_batch_spoils_neither_its_sequence_nor_the_others(rare_key):
    model = load(rare_key, kv_cache="float16", device="reference")
    narrow, texts = model.cost(1, 11).bytes, [[*IDS[:4], RARE], IDS[:5]]
    sequences = [model.sequence(ids[:-1]) for ids in texts]
    while model.engine.has_work:
        model.engine.step()
    assert model.cost(1, 11).bytes == narrow  # Nothing has overflowed yet.
    for sequence, ids in zip(sequences, texts, strict=True):
        sequence.append(ids[-1])
    while model.engine.has_work:
        model.engine.step()
    assert model.cost(1, 11).bytes > narrow
    overflowed, other = (reference_logits(rare_key, ids)[-1] for ids in texts)
    assert relative_error(sequences[0].logits, overflowed) < 1e-5
    assert relative_error(sequences[1].logits, other) < 2e-3  # It had finished with float16.
    later = [*texts[0], *IDS]
    assert relative_error(model.next_logits(later), reference_logits(rare_key, later)[-1]) < 1e-5


def test_an_overflow_in_a_later_chunk_of_all_logits(rare_key):
    ids = [*random_ids(258), RARE, 1]
    logits = load(rare_key, kv_cache="float16", device="reference").logits(ids)
    expected = reference_logits(rare_key, ids)
    assert relative_error(logits[:256], expected[:256]) < 2e-3
    assert relative_error(logits[256:], expected[256:]) < 1e-5


@pytest.mark.slow
def test_compiled_kernels_pass_an_overflow_on_to_the_logits(rare_key, device):
    ids = [*IDS[:4], RARE, *IDS[4:]]
    model = load(rare_key, quantize="q8", device=device, context=32, search=0)
    assert relative_error(model.next_logits(ids), reference_logits(rare_key, ids)[-1]) < Q8_ERROR
    assert model._network.cache_dtype == lm.float32
