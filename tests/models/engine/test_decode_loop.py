"""Several tokens in a launch, on a device with its own memory."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.distributions import assert_drawn_from, expected_distribution
from support.stand_in_gpu import pretend_own_memory, watch_launches
from support.tiny_decoders import TINY_CONFIGS, save_family
from support.tiny_llama import (
    VOCABULARY,
    edit_json,
    random_ids,
    reference_greedy,
    reference_logits,
    reference_model,
)
from support.tiny_smolvlm import save_smolvlm

import lumora as lm
from lumora import LumoraError
from lumora.backends.cuda.emulator import EmulatedDevice
from lumora.graph import check_indices
from lumora.models import Sampler, load
from lumora.models.engine.decode_loop import MAX_TOKENS_PER_LAUNCH

IDS = random_ids(7)
FILTERED = {"temperature": 1.5, "top_k": 40, "top_p": 0.9}


@pytest.fixture
def load_there(monkeypatch):
    pretend_own_memory(monkeypatch)
    return lambda folder, **options: load(folder, **{"device": "reference"} | options)


def tokens(model, count, ids=IDS, **settings):
    return list(model.generate(ids, max_tokens=count, ignore_eos=True, **settings))


def run_all(model, sequences, counts):
    answers = [[] for _ in sequences]
    while model.engine.has_work:
        model.engine.step()
        for sequence, answer, count in zip(sequences, answers, counts, strict=True):
            while sequence.is_ready and len(answer) < count:
                is_drawn = sequence.is_sampled_on_device
                answer.append(sequence.token if is_drawn else int(sequence.logits.argmax()))
                sequence.append(answer[-1]) if len(answer) < count else sequence.close()
    return answers


@pytest.mark.parametrize("kind", TINY_CONFIGS)
def test_every_family_decodes_in_a_loop_that_cannot_fail(load_there, monkeypatch, tmp_path, kind):
    model = load_there(folder := save_family(tmp_path, kind))
    launches = watch_launches(monkeypatch, model)
    assert tokens(model, 20) == reference_greedy(folder, IDS, 20)
    assert launches == [[16], [3]]
    # Otherwise the old cache would be kept, in case a call has to be undone.
    assert check_indices(model.reports()["generate"].graph.results).in_range is None


def test_an_answer_about_an_image_is_decoded_in_the_loop(tmp_path, monkeypatch):
    def answer(model):
        ids = [1, model.image_token_id, 2]
        return tokens(model, 6, ids, images=[Image.new("RGB", (30, 19), "red")])

    expected = answer(load(save_smolvlm(tmp_path), device="reference"))
    pretend_own_memory(monkeypatch)
    launches = watch_launches(monkeypatch, model := load(tmp_path, device="reference"))
    assert answer(model) == expected and launches == [[5]]
    assert check_indices(model.reports()["generate"].graph.results).in_range is None


@pytest.mark.parametrize("settings", [{"temperature": 1.5}, FILTERED], ids=str)
def test_a_seed_repeats_whatever_the_launches_and_the_batch(load_there, tiny, settings):
    model, answers = load_there(tiny), []
    for count in (1, 3, MAX_TOKENS_PER_LAUNCH):
        model.engine.tokens_per_launch = count
        answers.append(tokens(model, 20, seed=1, **settings))
    # A neighbour that needs its logits sends the whole batch another way.
    for other in (Sampler(0.5, top_p=0.3), None):
        pairs = (random_ids(12, seed=1), other), (IDS, Sampler(seed=1, **settings))
        sequences = [model.sequence(ids, sampler=x, ignore_eos=True) for ids, x in pairs]
        answers.append(run_all(model, sequences, [9, 20])[1])
    assert answers == [answers[0]] * 5
    assert tokens(model, 20, seed=2, **settings) != answers[0]


def test_seeds_draw_from_the_models_distribution(load_there, tiny):
    model = load_there(tiny, device="cpu", context=16)
    drawn = [tokens(model, 1, seed=seed, **FILTERED)[0] for seed in range(2000)]
    assert_drawn_from(drawn, expected_distribution(reference_logits(tiny, IDS)[-1], **FILTERED))


def test_no_setting_compiles_anything(load_there, tiny, monkeypatch):
    model = load_there(tiny)
    tokens(model, 2)
    monkeypatch.setattr("lumora.runtime.compiled.build_program", lambda *_: pytest.fail("compiled"))
    for settings in ({"temperature": 0.1}, {"temperature": 2, "min_p": 0.1}, FILTERED):
        model.reset()
        assert len(tokens(model, 3, **settings)) == 3


def test_after_prepare_no_mix_of_sequences_compiles_anything(load_there, tiny, monkeypatch):
    model = load_there(tiny)
    model.engine.prepare()
    monkeypatch.setattr("lumora.runtime.compiled.build_program", lambda *_: pytest.fail("compiled"))
    masked, *others = (model.sequence(IDS, sampler=x) for x in (Sampler(), Sampler(), None))
    masked.constrain(np.packbits(np.arange(VOCABULARY) == 9, bitorder="little"))
    first, *rest = run_all(model, [masked, *others], [4, 4, 2])
    assert first == [9, *reference_greedy(tiny, [*IDS, 9], 3)]
    assert rest == [reference_greedy(tiny, IDS, count) for count in (4, 2)]


@pytest.mark.parametrize("settings", [{"typical_p": 0.5}, {"repetition_penalty": 1.5}], ids=str)
def test_other_settings_keep_the_host_sampler(tiny, monkeypatch, settings):
    expected = tokens(load(tiny, device="reference"), 8, temperature=1, seed=3, **settings)
    pretend_own_memory(monkeypatch)
    assert tokens(load(tiny, device="reference"), 8, temperature=1, seed=3, **settings) == expected


def test_a_launch_ends_at_an_end_token_or_the_end_of_the_context(load_there, folder, monkeypatch):
    expected = reference_greedy(folder, IDS, 14)
    end = next(i for i in range(4, 12) if expected[i] not in expected[:i])
    edit_json(folder / "generation_config.json", eos_token_id=expected[end])
    model = load_there(folder, context=20)
    launches = watch_launches(monkeypatch, model)
    assert list(model.generate(IDS)) == expected[:end]
    assert launches == [[end]]
    model.reset()
    assert tokens(model, None) == expected


def test_tokens_decoded_past_a_stop_leave_the_cache_right(load_there, tiny):
    model = load_there(tiny, context=64)
    answer = model.generate(IDS, ignore_eos=True)
    taken = [next(answer) for _ in range(4)]
    answer.close()
    for ids, reused in [([*IDS, *taken, 1, 2], 11), (IDS + reference_greedy(tiny, IDS, 12), 18)]:
        sequence = model.sequence(ids)
        model.engine.run_until_ready(sequence)
        assert sequence.reused == reused
        np.testing.assert_allclose(sequence.logits, reference_logits(tiny, ids)[-1], atol=1e-4)


def test_the_latest_of_two_answers_that_begin_alike_is_cached(load_there, tiny):
    model = load_there(tiny)
    tokens(model, 5)
    sequence = model.sequence(IDS + tokens(model, 30))
    model.engine.run_until_ready(sequence)
    assert sequence.computed == 1


def test_a_mask_replaces_the_tokens_that_were_drawn_ahead(load_there, tiny, monkeypatch):
    model = load_there(tiny)
    launches, ids = watch_launches(monkeypatch, model), list(IDS)
    sequence = model.sequence(IDS, sampler=Sampler(), ignore_eos=True)
    for turn in range(8):
        logits = reference_logits(tiny, ids)[-1]
        if turn in (0, 3, 4):
            allowed = np.arange(VOCABULARY) % 7 == (logits.argmax() + 1) % 7
            sequence.constrain(np.packbits(allowed, bitorder="little"))
            logits = np.where(allowed, logits, -np.inf)
        model.engine.run_until_ready(sequence)
        ids.append(sequence.token)
        assert ids[-1] == logits.argmax()
        sequence.append(ids[-1])
    assert launches == [[16], [16]]


def test_a_prompt_waits_for_one_launch_and_then_for_single_tokens(load_there, tiny, monkeypatch):
    model = load_there(tiny, cache_tokens=1000)
    launches, answer = watch_launches(monkeypatch, model), []
    short = model.sequence(IDS, sampler=Sampler(), ignore_eos=True)
    model.engine.step()
    long = model.sequence(random_ids(590, seed=1))
    while not long.is_ready:
        while short.is_ready:
            answer.append(short.token)
            short.append(answer[-1])
        model.engine.step()
    assert launches == [[1], [1]]


@pytest.mark.parametrize("kv_cache", ["float32", "float16"])
def test_a_nan_within_a_launch_is_an_error_after_the_tokens_before_it(load_there, folder, kv_cache):
    expected = reference_greedy(folder, IDS, 12)
    last = next(i for i in range(3, 12) if expected[i] not in IDS + expected[:i])
    damaged = reference_model(folder)
    damaged.model.embed_tokens.weight.data[expected[last]] = torch.nan
    damaged.save_pretrained(folder)
    model, seen = load_there(folder, context=32, kv_cache=kv_cache), []
    with pytest.raises(LumoraError, match="the model gave a logit of nan"):
        seen.extend(model.generate(IDS, ignore_eos=True))
    assert seen == expected[: last + 1]
    assert model._network.cache_dtype == lm.float32 and model.engine.pages()[:2] == (0, 0)
    # The slots that hold NaN are now reserved for tokens to come.
    assert tokens(model, 16, [5, 6, 7]) == reference_greedy(folder, [5, 6, 7], 16)


def test_after_a_failed_launch_each_sequence_runs_alone(load_there, tiny, monkeypatch):
    def fail(requests, windows):
        raise MemoryError

    model = load_there(tiny)
    monkeypatch.setattr(model.engine._steps, "generate", lambda *_: fail)
    assert tokens(model, 4) == reference_greedy(tiny, IDS, 4)


@pytest.mark.parametrize("count", [0, 17, 1.5])
def test_a_bad_number_of_tokens_is_refused(load_there, tiny, count):
    with pytest.raises(LumoraError, match="tokens_per_launch must be"):
        load_there(tiny).engine.tokens_per_launch = count


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_never_reads_a_slot_that_another_wrote(load_there, tiny, seed):
    """The programs are stood in for by a record of which prefix each slot was computed for."""
    model, random = load_there(tiny, context=64), np.random.default_rng(seed)
    steps, written, open_ = model.engine._steps, {}, []

    def following(prefix):
        return hash(tuple(prefix)) // 7 % 2

    def step(tokens, slots):
        old = slots[: len(slots) - len(tokens)]
        prefix = written[old[-1]] if len(old) else ()
        assert [written[x] for x in old] == [prefix[: n + 1] for n in range(len(old))]
        for token, slot in zip(tokens, slots[len(old) :], strict=True):
            written[slot] = prefix = (*prefix, int(token))
        return [following(prefix)]

    def generate(requests, windows):
        drawn = [[x.token] for x in requests]
        for (_, position, slots, *_), row in zip(requests, drawn, strict=True):
            for end in range(position + 1, len(slots) + 1):
                row += step(row[-1:], slots[:end])
                if random.random() < 0.1:  # As at an end token.
                    break
        return [row[1:] for row in drawn]

    steps.last, steps.draw, steps.generate = step, lambda x, _: x, lambda *_: generate
    for _ in range(600):
        ids = random.integers(2, size=random.integers(1, 30)).tolist()
        open_.append((model.sequence(ids, sampler=Sampler()), ids))
        while len(open_) > random.integers(12):
            model.engine.step()
            for sequence, ids in list(open_):
                while sequence.is_ready and len(ids) < 64 and random.random() < 0.95:
                    assert sequence.token == following(ids)
                    ids.append(sequence.token ^ (random.random() < 0.05))
                    sequence.append(ids[-1])
                if random.random() < 0.1 or len(ids) == 64:
                    sequence.close()
                    open_.remove((sequence, ids))
    for sequence, _ in open_:
        sequence.close()
    pages = model.engine.pages()
    assert model.engine.preemptions and (pages.used, pages.cached + pages.empty) == (0, 18)


@pytest.mark.parametrize(
    "where", ["reference", pytest.param("cuda-emulator", marks=pytest.mark.slow)]
)
def test_windows_of_a_batch_slide_within_a_launch(load_there, tmp_path, where):
    model = load_there(folder := save_family(tmp_path, "gemma3_text"), device=where, search=0)
    prompts = [random_ids(count, seed=count) for count in (2, 12)]  # The window has 7.
    sequences = [
        model.sequence(x, sampler=Sampler(), max_tokens=9, ignore_eos=True) for x in prompts
    ]
    assert run_all(model, sequences, [9, 9]) == [reference_greedy(folder, x, 9) for x in prompts]


@pytest.mark.slow
def test_a_device_gives_the_interpreters_tokens(tiny, device, monkeypatch):
    pretend_own_memory(monkeypatch)
    models = [load(tiny, device=x, context=32, search=0) for x in (device, "reference")]
    assert tokens(models[0], 5) == reference_greedy(tiny, IDS, 5)
    answers = []
    for model in models:
        samplers = Sampler(seed=1, **FILTERED), Sampler(0.8, seed=2)
        sequences = [model.sequence(IDS[:4], sampler=x, max_tokens=5) for x in samplers]
        answers.append(run_all(model, sequences, [5, 5]))
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.parametrize(("per_launch", "launches"), [(1, 6), (MAX_TOKENS_PER_LAUNCH, 1)])
def test_a_launch_downloads_only_its_tokens(tiny, monkeypatch, per_launch, launches):
    model = load(tiny, device="cuda-emulator", context=32, search=0)
    model.engine.tokens_per_launch = per_launch
    expected = tokens(model, 7, temperature=1.0, seed=1)
    model.reset()
    answer = model.generate(IDS, max_tokens=7, temperature=1.0, seed=1, ignore_eos=True)
    first, downloads, download = next(answer), [], EmulatedDevice.download

    def counted(device, address, array):
        downloads.append((array.dtype, array.nbytes))
        download(device, address, array)

    monkeypatch.setattr(EmulatedDevice, "download", counted)
    assert [first, *answer] == expected
    assert downloads == [(np.int32, 64)] * launches


@pytest.mark.parametrize("is_constrained", [False, True])
def test_appended_tokens_replace_those_that_were_drawn_ahead(load_there, tiny, is_constrained):
    model, drawn = load_there(tiny), reference_greedy(tiny, IDS, 2)
    model.engine.tokens_per_launch = 3
    sequence = model.sequence(IDS, sampler=Sampler(), ignore_eos=True)
    model.engine.run_until_ready(sequence)
    sequence.append(sequence.token)
    model.engine.run_until_ready(sequence)
    if is_constrained:
        sequence.constrain(np.packbits(np.ones(VOCABULARY, bool)))
    # More tokens than the device has run ahead, and the first is not the one that it drew.
    forced = [(drawn[1] + 1) % VOCABULARY, *random_ids(3, seed=2)]
    for token in forced:
        sequence.append(token)
    (answer,) = run_all(model, [sequence], [8])
    assert answer == reference_greedy(tiny, [*IDS, drawn[0], *forced], 8)
