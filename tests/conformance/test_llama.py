"""A small compiled Llama against Transformers. Most of these tests share one set of kernels."""

import numpy as np
import pytest
import torch
from support.tiny_llama import (
    assert_as_alone,
    random_ids,
    reference_greedy,
    reference_logits,
    relative_error,
    run_together,
    save_llama,
    worst_row_error,
)

from lumora.models import load

# For any one position. Both sides compute in float32, which leaves about 1e-6 after two layers.
FLOAT32_ERROR = 1e-5


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("tiny llama"))


def check_logits_and_greedy_tokens(folder, device, logits_lengths, prompt_lengths):
    model = load(folder, device=device)
    for count in logits_lengths:
        ids = random_ids(count, seed=count)
        assert worst_row_error(model.logits(ids), reference_logits(folder, ids)) < FLOAT32_ERROR
    for count in prompt_lengths:
        ids = random_ids(count, seed=count)
        tokens = list(model.generate(ids, max_tokens=8, ignore_eos=True))
        assert len(tokens) == 8 and tokens == reference_greedy(folder, ids, 8)


@pytest.mark.long_when_emulated
def test_logits_at_several_lengths_and_greedy_tokens(tiny, device):
    check_logits_and_greedy_tokens(tiny, device, (1, 2, 40, 259), (7,))


def test_the_edges_of_prefill_chunks_and_of_the_context(tiny):
    check_logits_and_greedy_tokens(tiny, "cpu", (256, 257, 600), (1, 2, 33, 256, 257, 530))


def test_reports(tiny):
    reports = load(tiny).reports()
    assert list(reports) == ["prompt", "decode"]
    assert reports["prompt"].scratch_bytes > reports["decode"].scratch_bytes


@pytest.mark.long_when_emulated
def test_a_batch_gives_each_its_own_logits(tiny, device):
    model = load(tiny, device=device)
    # After their shared first token the texts branch, so their slots are not consecutive.
    texts = [[7, *random_ids(count, seed=count)] for count in (8, 29, 16, 4, 40)]
    _, rows, batch_sizes = run_together(model, texts, [3, 22, 12, 1, 38])
    assert max(batch_sizes) == 5 and [len(x) for x in rows] == [7, 9, 6, 5, 4]
    assert_as_alone(tiny, texts, rows)


@pytest.mark.parametrize(
    ("options", "one_step"),
    [
        pytest.param({"quantize": "q4"}, 1e-2, marks=pytest.mark.slow, id="q4"),
        pytest.param({"activations": "bfloat16"}, 2e-3, id="bfloat16"),
    ],
)
def test_narrow_forms_agree_with_the_interpreter(tmp_path, cuda, options, one_step):
    """An activation may round the other way, which moves its row by up to `one_step`.

    That is rare, so most rows must agree to float32. With no rounding at all, every bfloat16 row
    would be off by over 3e-3.
    """
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    save_llama(tmp_path, dtype=torch.bfloat16, **sizes)
    compiled = load(tmp_path, device=cuda, context=32, **options)
    interpreted = load(tmp_path, device="reference", context=32, **options)
    ids = random_ids(20)
    errors = [*map(relative_error, compiled.logits(ids), interpreted.logits(ids))]
    assert len(errors) == 20 and np.median(errors) < FLOAT32_ERROR and np.max(errors) < one_step
    tokens = list(compiled.generate(ids[:1], max_tokens=3, ignore_eos=True))
    assert len(tokens) == 3
    assert tokens == list(interpreted.generate(ids[:1], max_tokens=3, ignore_eos=True))
