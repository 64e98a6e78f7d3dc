"""Prefix reuse for recurrent states and sliding windows, which resume only from snapshots."""

from collections import Counter

import numpy as np
import pytest
import torch
from support.drafts import draft_with
from support.stand_in_gpu import pretend_own_memory
from support.tiny_decoders import save_family
from support.tiny_llama import assert_as_alone, random_ids, reference_model, run_together

import lumora as lm
from lumora.models import Sampler, load
from lumora.models.engine.slots import PROMPT_TAIL

HYBRID, SLIDING, WINDOW = "qwen3_5_text", "gemma3_text", 7


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {
        kind: save_family(tmp_path_factory.mktemp(kind), kind, max_position_embeddings=8192)
        for kind in (HYBRID, SLIDING, "mistral")
    }


@pytest.fixture(params=[HYBRID, SLIDING])
def kind(request):
    return request.param


def turn(model, prompt, answer=(), owner=None):
    """Runs a prompt, and then `answer`. Gives how much was reused, and the prompt's logits."""
    sequence = model.sequence(prompt, owner=owner)
    model.engine.run_until_ready(sequence)
    logits = sequence.logits
    for token in answer:
        sequence.append(token)
        model.engine.run_until_ready(sequence)
    sequence.close()
    assert sequence.reused + sequence.computed == len(prompt) + len(answer)
    return sequence.reused, logits


def test_a_second_turn_and_an_edited_one_give_the_logits_of_a_fresh_run(saved, kind):
    model, first, answer = load(saved[kind], device="reference"), random_ids(30), [1, 2, 3, 4]
    turn(model, first, answer)
    prompts = {
        "second": first + answer + random_ids(20, seed=1),
        "edited": first + answer + random_ids(20, seed=2),
        "without the opening of the answer": first[:-3] + random_ids(20, seed=3),
        "repeated": first,
        "edited at the start": [first[0] ^ 1, *first[1:]],
    }
    reused, rows = zip(*(turn(model, x) for x in prompts.values()), strict=True)
    before_end = [30 - PROMPT_TAIL] * 2 if kind == HYBRID else [27, 29]
    assert list(reused) == [34, 34, *before_end, 0]
    assert_as_alone(saved[kind], prompts.values(), [[x] for x in rows])
    for prompt, logits in zip(prompts.values(), rows, strict=True):
        model.reset()
        fresh = turn(model, prompt)
        assert fresh[0] == 0
        np.testing.assert_allclose(logits, fresh[1], atol=1e-4, rtol=0)


def test_a_state_that_overflows_a_float16_cache_is_not_advanced_twice(saved, tmp_path):
    theirs = reference_model(saved[HYBRID])
    attention = theirs.model.layers[1].self_attn
    with torch.no_grad():
        attention.v_proj.weight *= 2**14
        attention.o_proj.weight /= 2**14
    theirs.save_pretrained(tmp_path)
    model, ids = load(tmp_path, device="reference", kv_cache="float16"), random_ids(40)
    _, rows, _ = run_together(model, [ids], [1])
    assert model._network.cache_dtype == lm.float32
    assert_as_alone(tmp_path, [ids], [rows[0][-1:]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda-emulator", marks=pytest.mark.slow)])
def test_compiled_steps_read_only_the_window(saved, device):
    model, ids = load(saved["mistral"], device=device, context=600, search=0), random_ids(30)
    keys, step = [], model.engine._steps.last

    def watched(tokens, slots, source, window):
        keys.append(len(window))
        return step(tokens, slots, source, window)

    model.engine._steps.last = watched
    assert_as_alone(saved["mistral"], [ids], run_together(model, [ids], [20])[1])
    assert keys == [20] + [WINDOW] * 10


def test_sliding_layers_take_the_same_memory_in_any_context(saved):
    def cache_bytes(kind):
        models = (load(saved[kind], device="reference", context=x) for x in (1024, 8192))
        return [x.engine.cache_bytes for x in models]

    position = 2 * (2 * 8) * 4  # In one layer.
    short, long = cache_bytes("mistral")
    assert short == long < 2 * 512 * position
    assert np.diff(cache_bytes(SLIDING)) == (8192 - 1024) * position


def chained(states, row):
    """The slots that a row reads and writes, where it may continue the row before it."""
    before, after, *offset = states[row]
    return states[row - 1][1] if any(offset) else before, after


class Recorder:
    """Stands in for the programs, with a record of which prefix each slot was computed for."""

    def __init__(self, model, fails=lambda: False):
        self.keys, self.windows, self.states, self.fails = {}, {}, {}, fails
        self.events, steps = Counter(), model.engine._steps
        steps.last, steps.batch = self.last, self.batch
        steps._check, steps._batch_can_check = self.check, True
        steps.draw, steps.generate = self.draw, lambda *_: self.generate

    @staticmethod
    def logit(prefix):
        return hash(tuple(prefix)) % 2**20

    def last(self, tokens, slots, source=None, window=None, states=None):
        logits = self.run(tokens, slots, window, states)
        if len(tokens) > 1 and self.fails():
            self.events["failed prompt"] += 1
            raise MemoryError
        return logits

    def batch(self, tokens, slots, positions, source=None, _=None, window=None, states=None):
        logits = []
        for row, (token, end) in enumerate(zip(tokens, positions + 1, strict=True)):
            seen = None if window is None else window[row, : min(end, WINDOW)]
            pair = None if states is None else chained(states, row)
            logits.append(self.run([token], slots[row, :end], seen, pair))
        if self.fails():  # After all has been written.
            self.events["failed batch"] += 1
            raise MemoryError
        return np.array(logits)

    def check(self, tokens, slots, source=None, window=None, states=None):
        logits = []
        for row, later in enumerate(reversed(range(len(tokens)))):
            seen = None if window is None else window[: len(window) - later][-WINDOW:]
            pair = None if states is None else chained(states, row)
            logits.append(self.run([tokens[row]], slots[: len(slots) - later], seen, pair))
        if self.fails():
            self.events["failed batch"] += 1
            raise MemoryError
        return np.array(logits)

    def draw(self, logits, _):
        return [int(x) % 2 for x in logits.ravel()]

    def generate(self, requests, windows):
        drawn = [[x.token] for x in requests]
        for (_, position, slots, *_), window, row in zip(requests, windows, drawn, strict=True):
            for end in range(position + 1, len(slots) + 1):
                seen = window[: len(window) - (len(slots) - end)]
                row += self.draw(self.run(row[-1:], slots[:end], seen[-WINDOW:], None), None)
                if row[-4:] == [1] * 4:  # As at an end token.
                    break
        if self.fails():
            self.events["failed batch"] += 1
            raise MemoryError
        return [row[1:] for row in drawn]

    def run(self, tokens, slots, window, states):
        start = len(slots) - len(tokens)
        past = self.keys[slots[start - 1]] if start else ()
        whole = (*past, *map(int, tokens))
        assert len(past) == start
        self.keys.update((slots[n], whole[: n + 1]) for n in range(start, len(whole)))
        if window is not None:
            first = len(whole) - len(window)
            assert first == max(start - WINDOW + 1, 0)
            self.windows.update(
                (window[n - first], whole[: n + 1]) for n in range(start, len(whole))
            )
            assert all(self.windows[x] == whole[: n + 1] for n, x in enumerate(window, first))
        if states is not None:
            before, after = states
            assert (self.states[before] if before else ()) == past
            self.states[after] = whole
        return np.array([self.logit(whole)], np.float32)


def test_a_shared_prefix_gets_a_snapshot_where_prompts_part(saved, kind):
    model, shared = load(saved[kind], device="reference"), random_ids(100)
    Recorder(model)
    prompts = [[*shared, seed, *random_ids(700, seed)] for seed in range(3)]
    assert [turn(model, x)[0] for x in prompts] == [0, 0, 100]
    assert turn(model, prompts[0], owner="another")[0] == 0


def test_a_long_prompt_and_a_long_answer_flush_no_turn(saved, kind):
    model, chat = load(saved[kind], device="reference"), random_ids(40)
    Recorder(model)
    turn(model, chat, random_ids(600, seed=1))
    turn(model, long := random_ids(6000, seed=2))
    assert turn(model, [*chat[:-2], 256, 256])[0] == 40 - PROMPT_TAIL
    if kind == HYBRID:  # The last few chunks have each left a state.
        assert turn(model, [*long[:5700], 256])[0] == 22 * 256
    assert turn(model, [*long, 256])[0] == 6000


def test_those_that_arrive_together_share_all_but_the_tail(saved):
    model, ids = load(saved[HYBRID], device="reference"), random_ids(600)
    Recorder(model)
    sequences = [model.sequence(ids) for _ in range(30)]
    while model.engine.has_work:
        for sequence in (x for x in model.engine.step() if x.is_ready):
            assert sequence.logits == Recorder.logit(ids)
            sequence.close()
    assert [x.computed for x in sequences] == [600] + [PROMPT_TAIL] * 29


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(1, 9))]
)
@pytest.mark.parametrize("has_drafts", [False, True])
@pytest.mark.parametrize("case", [HYBRID, SLIDING, "in a loop"])
def test_random_traffic_always_continues_from_its_own_prefix(
    saved, monkeypatch, case, has_drafts, seed
):
    def guess(text):
        """All right, all wrong or partly right."""
        whole, wrong = list(text), random.choice([0, 0.3, 1])
        for _ in range(random.integers(8)):
            whole.append(Recorder.logit(whole) % 2 ^ int(random.random() < wrong))
        return whole[len(text) :]

    draft_with(monkeypatch, guess)
    if is_loop := case == "in a loop":
        pretend_own_memory(monkeypatch)
    monkeypatch.setattr("lumora.models.engine.steps.PREFILL_CHUNK", 16)
    folder, random = saved[SLIDING if is_loop else case], np.random.default_rng(seed)
    model = load(folder, device="reference", context=256)
    recorder, engine = Recorder(model, lambda: random.random() < 0.05), model.engine
    running, texts, reused, accepted, rejected = {}, [[]], 0, 0, 0
    for _ in range(400):
        earlier = texts[-random.integers(1, min(len(texts), 8) + 1)]
        kept = len(earlier) - random.choice([0, 3, random.integers(len(earlier) + 1)])
        ids = earlier[: kept % 150] + random.integers(2, size=random.integers(1, 30)).tolist()
        sampler = Sampler() if is_loop else None
        owner, speculate = random.random() < 0.2, has_drafts and random.random() < 0.8
        running[model.sequence(ids, owner=owner, sampler=sampler, speculate=speculate)] = ids
        if random.random() < 0.01:
            engine.clear()
        while len(running) > random.integers(24):
            engine.step()
            for sequence, ids in list(running.items()):
                if sequence._error or random.random() < 0.03 or len(ids) == 256:
                    assert isinstance(sequence._error, MemoryError | None)
                    sequence.close()
                    texts.append(running.pop(sequence))
                    reused, accepted = reused + sequence.reused, accepted + sequence.accepted
                    rejected += sequence.drafted - sequence.accepted
                elif sequence.is_ready and random.random() < 0.9:
                    expected = Recorder.logit(ids)
                    assert (
                        sequence.token == expected % 2 if is_loop else sequence.logits == expected
                    )
                    ids.append(expected % 2 ^ (random.random() < 0.05))
                    sequence.append(ids[-1])
    for sequence in running:
        sequence.close()
    assert engine.pages().used == 0 and all(x.free == x.count - 1 for x in engine._slots._pools)
    assert engine.preemptions and reused and len(recorder.events) == 2
    assert min(accepted, rejected) > 100 or not has_drafts


def test_logits_under_preemption_are_those_of_each_text_alone(saved, kind):
    model, shared = load(saved[kind], device="reference", context=32), random_ids(10)
    texts = [shared + random_ids(14, seed) for seed in range(1, 5)]
    _, rows, _ = run_together(model, texts, [11, 12, 3, 13])
    assert model.engine.preemptions
    assert_as_alone(saved[kind], texts, rows)
