"""The generation loop and its cache."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.tiny_llama import (
    VOCABULARY,
    edit_json,
    random_ids,
    reference_greedy,
    reference_model,
    reference_tokenizer,
    save_llama,
)

import lumora as lm
from lumora.models import load
from lumora.models.architectures.llama import Llama
from lumora.storage.mapping import mapped_file


@pytest.fixture
def model(tiny):
    return load(tiny, device="reference")


@pytest.fixture
def steps(model, monkeypatch):
    """The number of tokens and the length of each step that `model` takes."""
    taken, step = [], model.engine._steps.last

    def watched(tokens, slots):
        taken.append((len(tokens), len(slots)))
        return step(tokens, slots)

    monkeypatch.setattr(model.engine._steps, "last", watched)
    return taken


def greedy(model, ids, count=6):
    return list(model.generate(ids, max_tokens=count, ignore_eos=True))


def test_a_prompt_goes_in_chunks_and_tokens_come_as_they_are_made(model, steps):
    tokens = model.generate(random_ids(520), max_tokens=2, ignore_eos=True)
    next(tokens)
    assert steps == [(256, 256), (256, 512), (8, 520)]
    assert len(list(tokens)) == 1
    assert steps[3:] == [(1, 521)]


def test_a_cached_prefix_is_reused_until_reset(tiny, model, steps):
    first = random_ids(20)
    longer = first + greedy(model, first) + random_ids(5, seed=1)
    branch = [*first[:10], 7, 7, 7]
    for ids, new in [(longer, 6), (branch, 3), (branch, 1), (branch[:4], 1)]:
        steps.clear()
        assert greedy(model, ids) == reference_greedy(tiny, ids, 6)
        assert steps[0] == (new, len(ids))
    model.reset()
    steps.clear()
    greedy(model, branch, 1)
    assert steps == [(13, 13)]


def test_no_length_is_traced_after_loading(tiny, monkeypatch):
    traces, decoder = [], Llama.hidden_states
    monkeypatch.setattr(Llama, "hidden_states", lambda *args: traces.append(args) or decoder(*args))
    model = load(tiny, device="reference")
    assert len(traces) == 2
    for count in (1, 2, 17, 300):
        greedy(model, random_ids(count, seed=count), 2)
    assert len(traces) == 2


@pytest.mark.parametrize(("search", "each"), [(None, None), (0, 0), (30, 15)])
def test_search_time_is_shared_by_the_two_programs(tiny, monkeypatch, search, each):
    given, compile_ = [], lm.compile
    monkeypatch.setattr(lm, "compile", lambda f, **kw: given.append(kw) or compile_(f, **kw))
    load(tiny, device="reference", search=search)
    assert [options["search"] for options in given] == [each]


def test_interleaved_calls_do_not_disturb_each_other(tiny, model):
    prompts = [random_ids(9, seed=1), random_ids(14, seed=2)]
    generators = [model.generate(ids, max_tokens=6, ignore_eos=True) for ids in prompts]
    turns = []
    for pair in zip(*generators, strict=True):
        turns.append(pair)
        model.logits([1, 2, 3])
    assert np.transpose(turns).tolist() == [reference_greedy(tiny, ids, 6) for ids in prompts]


def test_threads_share_a_model(tiny, model):
    prompts = [random_ids(10, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: greedy(model, ids), prompts))
    assert results == [reference_greedy(tiny, ids, 6) for ids in prompts]


def test_an_interrupted_step_leaves_the_cache_sound(tiny, model, monkeypatch):
    first, step = random_ids(12), model.engine._steps.last
    greedy(model, first)

    def interrupted(tokens, slots):
        step(tokens, slots)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.engine._steps, "last", interrupted)
        greedy(model, [*first[:3], 9, 9, 9, 9])
    assert greedy(model, first) == reference_greedy(tiny, first, 6)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_any_listed_end_token_stops(folder, file):
    ids = random_ids(10)
    expected = reference_greedy(folder, ids, 8)
    end = expected[4]
    if file == "tokenizer_config.json":
        edit_json(folder / file, eos_token=reference_tokenizer(folder).convert_ids_to_tokens(end))
    else:
        edit_json(folder / file, eos_token_id=[258, end])
    model = load(folder, device="reference")
    assert list(model.generate(ids)) == list(itertools.takewhile(lambda x: x != end, expected))
    assert greedy(model, ids, 8) == expected


@pytest.mark.parametrize(("context", "prompt"), [(12, 8), (12, 12), (1, 1)])
def test_generation_ends_with_the_context(tiny, context, prompt):
    model, ids = load(tiny, device="reference", context=context), random_ids(prompt)
    assert greedy(model, ids, 99) == reference_greedy(tiny, ids, context - prompt + 1)


def test_seeds(model):
    def sample(seed):
        return list(model.generate([1], max_tokens=8, temperature=2, seed=seed, ignore_eos=True))

    assert sample(1) == sample(1) != sample(2)
    assert sample(None) != sample(None)


def test_ids_come_in_any_sequence_and_are_left_unchanged(model):
    ids = [5, 6, 7]
    expected = greedy(model, ids)
    assert ids == [5, 6, 7]
    for given in (range(5, 8), np.array(ids, np.uint8), torch.tensor(ids), iter(ids)):
        assert greedy(model, given) == expected
    assert greedy(model, ids, 0) == []


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([], "the prompt is empty"),
        ("hello", "tokenizer.encode"),
        (5, "not int"),
        (np.array(5), "not int"),
        ([[1, 2]], "holds a list"),
        ([1.0], "holds a float"),
        ([1, -1], "id -1 is outside the vocabulary"),
        ([VOCABULARY], r"id 259 is outside the vocabulary \(0 to 258\)"),
        ([1] * 601, "601 tokens, but the context holds 600: shorten the prompt$"),
    ],
)
def test_bad_ids_are_refused_by_the_call(model, ids, message):
    for method in (model.logits, model.generate):
        with pytest.raises(lm.LumoraError, match=message):
            method(ids)


@pytest.mark.parametrize(
    "setting", [{"quantize": "q5"}, {"context": 0}, {"context": 601}, {"search": -1}], ids=str
)
def test_bad_load_settings_are_refused_by_name(tiny, setting):
    with pytest.raises(lm.LumoraError, match=next(iter(setting))):
        load(tiny, device="reference", **setting)


def test_a_checkpoint_with_no_tokenizer_works_on_ids(folder):
    (folder / "tokenizer.json").unlink()
    model = load(folder, device="reference")
    assert greedy(model, [1, 2]) == reference_greedy(folder, [1, 2], 6)
    with pytest.raises(lm.LumoraError, match=r"tokenizer\.json is missing"):
        model.tokenizer.encode("hello")


def test_weights_are_views_of_the_file(tmp_path):
    model = load(save_llama(tmp_path, dtype=torch.bfloat16), device="reference")
    for weight in model._network.weights.values():
        assert mapped_file(weight).path == (tmp_path / "model.safetensors").resolve()
        assert (weight.dtype.name, weight.flags.writeable) == ("bfloat16", False)


def test_cost_counts_what_pytorch_counts(tiny, model):
    from torch.utils.flop_counter import FlopCounterMode

    reference = reference_model(tiny)
    reference.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        reference(torch.tensor([[1]]))
    counts = counter.get_flop_counts()
    layers_and_head = [name for name in counts if name[-1].isdigit() or name.endswith("lm_head")]
    assert model.cost(1, 1).flops == sum(sum(counts[name].values()) for name in layers_and_head)
    weights = sum(x.nbytes for name, x in reference.named_parameters() if "embed" not in name)
    assert model.cost(1, 10).bytes == weights + 2 * 2 * (2 * 10 * 8) * 4
    # Of the last layer and the head, a token that is not the last needs only keys and values.
    total = {name.partition(".")[2]: sum(x.values()) for name, x in counts.items()}
    cached = sum(total[f"model.layers.1.self_attn.{x}_proj"] for x in "kv")
    pair = 2 * 2 * 32  # A query's score and weighted value, in all heads.
    skipped = total["model.layers.1"] + total["lm_head"] - cached - pair
    each = [model.cost(1, n).flops - (skipped + n * pair) * (n < 9) for n in range(5, 10)]
    assert model.cost(5, 9).flops == sum(each)
