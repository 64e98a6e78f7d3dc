"""Speculation changes no token and no logit, whatever is drafted."""

import json
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from support.drafts import draft_from, draft_with, make_drafts_free, watch_sequences
from support.stand_in_gpu import pretend_own_memory
from support.tiny_architectures import POSITIONS, save_random, tiny_config
from support.tiny_decoders import save_family
from support.tiny_llama import (
    assert_as_alone,
    random_ids,
    reference_greedy,
    reference_model,
    save_llama,
)
from transformers import AutoModelForSeq2SeqLM

from lumora import LumoraError
from lumora.models import load
from lumora.models.engine.draft_policy import CompileBudget

HYBRID, SLIDING, BAD = "qwen3_5_text", "gemma3_text", 256
PROMPT = random_ids(9)
slow = partial(pytest.param, marks=pytest.mark.slow)


def answer(model, ids=PROMPT, count=24, **settings):
    return list(model.generate(ids, max_tokens=count, ignore_eos=True, **settings))


def follow(model, sequences, texts):
    """Each sequence's logits as it is given its text, and whether a step had several drafts."""
    rows, had_several = [[] for _ in texts], False
    while model.engine.has_work:
        advanced = model.engine.step()
        had_several |= sum(bool(x._tentative) for x in advanced) > 1
        for sequence, text, logits in zip(sequences, texts, rows, strict=True):
            while sequence.is_ready and not sequence._is_closed:
                logits.append(sequence.logits)
                if len(sequence) < len(text):
                    sequence.append(text[len(sequence)])
                else:
                    sequence.close()
    return rows, had_several


@pytest.mark.parametrize(
    ("kind", "device", "options"),
    [
        slow("qwen3", "reference", {}),
        (SLIDING, "reference", {}),
        (HYBRID, "reference", {}),
        slow("gpt2", "reference", {}),
        slow("mixtral", "reference", {}),
        slow("qwen3_next", "reference", {}),
        slow("mistral", "reference", {"from_transformers": True}),
        slow(SLIDING, "cpu", {}),
        slow(HYBRID, "cpu", {}),
    ],
)
def test_logits_are_those_of_transformers_alone_and_in_a_batch(
    tmp_path, monkeypatch, kind, device, options
):
    model = load(save_family(tmp_path, kind), device=device, **options)
    texts = [random_ids(count, seed=count) for count in (50, 24, 20)]
    draft_from(monkeypatch, texts)
    starts = zip(texts, (1, 9, 4), (True, True, False), strict=True)
    sequences = [model.sequence(ids[:count], speculate=on) for ids, count, on in starts]
    rows, had_several = follow(model, sequences, texts)
    assert_as_alone(tmp_path, texts, rows)
    assert had_several and all(x.accepted for x in sequences[:2])
    assert any(x.accepted < x.drafted for x in sequences)
    assert [x.computed for x in sequences] == [50, 24, 20]

    texts = [texts[0] + random_ids(30)]  # The next turn resumes after the accepted tokens.
    draft_from(monkeypatch, texts)
    alone = model.sequence(texts[0][:52], speculate=True)
    assert_as_alone(tmp_path, texts, follow(model, [alone], texts)[0])
    assert alone.reused == 50 and 0 < alone.accepted < alone.drafted


@pytest.mark.parametrize("on_device", [False, True])
def test_a_seed_gives_the_same_tokens(tiny, monkeypatch, on_device):
    if on_device:
        pretend_own_memory(monkeypatch)
    model = load(tiny, device="reference")
    model.engine.tokens_per_launch = 1
    sequences = watch_sequences(monkeypatch, model)
    for settings in ({"top_k": 40}, {"repetition_penalty": 1.5}):
        settings |= {"temperature": 1.0, "seed": 3}
        expected = answer(model, speculate=False, **settings)
        draft_from(monkeypatch, [PROMPT + expected])
        assert answer(model, speculate=True, **settings) == expected
        assert 0 < sequences[-1].accepted < sequences[-1].drafted and not sequences[-2].drafted
        assert answer(model, **settings) == expected
        assert bool(sequences[-1].drafted) != on_device


def test_a_lookup_is_compiled_for_only_once_a_text_repeats(tiny, monkeypatch):
    make_drafts_free(monkeypatch)
    model = load(tiny, device="reference")
    monkeypatch.setattr(model.engine.speculator, "_budget", budget := CompileBudget(0))
    budget._unpaid = 0
    texts = [random_ids(40)]
    follow(model, [model.sequence(texts[0][:20], speculate=None)], texts)
    assert "check" not in model.reports()
    texts = [texts[0] * 2]
    rows, _ = follow(model, [sequence := model.sequence(texts[0][:41], speculate=None)], texts)
    assert_as_alone(tiny, texts, rows)
    assert "check" in model.reports() and sequence.accepted >= 18


def test_a_draft_ends_with_the_context(tiny, monkeypatch):
    model, expected = load(tiny, device="reference", context=20), reference_greedy(tiny, PROMPT, 20)
    draft_from(monkeypatch, [PROMPT + expected], wrong=0)
    assert answer(model, count=None, speculate=True) == expected[:12]


def test_a_drafted_token_that_gives_nan_fails_nothing(folder, monkeypatch):
    damaged = reference_model(folder)
    damaged.model.embed_tokens.weight.data[BAD] = torch.nan
    damaged.save_pretrained(folder)
    model = load(folder, device="reference")
    draft_with(monkeypatch, lambda _: [1, BAD])
    assert answer(model, count=8, speculate=True) == reference_greedy(folder, PROMPT, 8)
    assert "check" in model.reports()


def test_a_program_that_does_not_compile_turns_speculation_off(tiny, monkeypatch):
    model = load(tiny, device="reference")
    monkeypatch.setattr(model.engine._steps, "_checked_logits", lambda tokens, slots: 1 / 0)
    draft_with(monkeypatch, lambda _: [1])
    with pytest.warns(RuntimeWarning, match="speculation is off"):
        assert answer(model, count=8, speculate=True) == reference_greedy(tiny, PROMPT, 8)


@pytest.mark.parametrize("kind", ["qwen2", slow(HYBRID), slow("mistral")])
def test_a_draft_model_that_is_often_right(tmp_path, monkeypatch, kind):
    make_drafts_free(monkeypatch)
    folder = save_family(tmp_path, kind)
    model = load(folder, device="reference")
    draft = load(folder, device="reference", quantize="q4", context=40)
    sequences, drafts = (watch_sequences(monkeypatch, x) for x in (model, draft))
    assert answer(model, count=40, draft=draft) == reference_greedy(folder, PROMPT, 40)
    assert 0 < sequences[0].accepted < sequences[0].drafted
    assert drafts[0].computed <= 40 and draft.engine.pages().used == 0
    answer(model, count=20, draft=load(folder, device="reference"))
    assert sequences[1].accepted == sequences[1].drafted > 10


@pytest.mark.slow
def test_a_draft_model_that_is_wrong_is_soon_left_alone(tiny, tmp_path, monkeypatch):
    make_drafts_free(monkeypatch)
    monkeypatch.setattr("lumora.models.engine.draft_policy.StepCosts.price", lambda *_: 0.4)
    model, other = load(tiny, device="reference"), save_family(tmp_path, "gpt2")
    draft = model.load_draft(other)
    steps, last = [], draft.engine._steps.last
    draft.engine._steps.last = lambda *x: (steps.append(1), last(*x))[1]
    assert answer(model, count=80, draft=str(other)) == reference_greedy(tiny, PROMPT, 80)
    assert 0 < len(steps) < 20


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, folder, tmp_path):
    model = load(tiny, device="reference")
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    bare = save_llama(tmp_path / "bare", vocab_size=300)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (bare / name).unlink()
    for settings, message in [
        ({"draft": folder}, "its token 64 is 'b', not 'a'"),
        ({"draft": bare}, "it has 300 tokens, not 259"),
        ({"draft": model}, "cannot draft for itself"),
        ({"draft": 3}, "a language model or its name"),
        ({"draft": tiny, "speculate": False}, "needs speculation"),
        ({"speculate": "no"}, "True, False or None"),
    ]:
        with pytest.raises(LumoraError, match=message):
            model.generate(PROMPT, **settings)


def test_a_suspended_generator_gives_up_its_draft(tiny, monkeypatch):
    model, other = load(tiny, device="reference", context=40), random_ids(30, seed=1)
    expected = reference_greedy(tiny, PROMPT, 30)
    draft_from(monkeypatch, [PROMPT + expected], wrong=0)
    with closing(model.generate(PROMPT, max_tokens=30, ignore_eos=True, speculate=True)) as tokens:
        for count, token in enumerate(tokens):
            assert token == expected[count]
            if count % 5 == 4:
                model.next_logits(other)
    assert model.engine.preemptions and count == 29


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_decoder(tmp_path, monkeypatch, kind):
    settings = {"decoder_start_token_id": 1, "max_position_embeddings": POSITIONS}
    config = tiny_config(kind, **settings, num_hidden_layers=1)
    reference = save_random(AutoModelForSeq2SeqLM, config, tmp_path)
    model = load(tmp_path, device="reference", cache_tokens=4 * POSITIONS)
    make_drafts_free(monkeypatch)
    sources = [list(range(5, 45)), list(range(50, 70))]
    texts = [[1, *x[:12], 3, *x[12:]] for x in sources]  # They quote their sources.
    sequences = [model.sequence(x, speculate=True) for x in sources]
    rows, had_several = follow(model, sequences, texts)
    for source, text, logits in zip(sources, texts, rows, strict=True):
        expected = reference(torch.tensor([source]), decoder_input_ids=torch.tensor([text]))
        np.testing.assert_allclose(logits, expected.logits[0].detach(), atol=1e-4)
    assert had_several and all(x.accepted for x in sequences)
    draft, seen = load(tmp_path, device="reference"), watch_sequences(monkeypatch, model)
    assert answer(model, sources[0], draft=draft) == answer(model, sources[0], speculate=False)
    assert seen[0].accepted
