"""Many sequences on one model: each gets the logits that it would get alone."""

import numpy as np
import pytest
import torch
from support.tiny_decoders import TINY_CONFIGS, save_family
from support.tiny_llama import (
    assert_as_alone,
    random_ids,
    reference_greedy,
    reference_model,
    run_together,
)

from lumora import LumoraError
from lumora.models import load
from lumora.models.engine.pages import PageTable, PageTree

BAD = 256  # A token that `random_ids` never gives.


def finish(model):
    while model.engine.has_work:
        model.engine.step()


@pytest.mark.parametrize("kind", TINY_CONFIGS)
def test_every_family_runs_in_a_batch(tmp_path, kind):
    model = load(folder := save_family(tmp_path, kind), device="reference")
    texts = [random_ids(count, seed=count) for count in (14, 5, 11)]
    _, rows, widths = run_together(model, texts, [11, 2, 9])
    assert max(widths) == 3
    assert_as_alone(folder, texts, rows)


def test_the_youngest_give_way_when_pages_run_out(tiny):
    model = load(tiny, device="reference", context=48)
    texts = [random_ids(40, seed) for seed in range(4)]
    sequences, rows, _ = run_together(model, texts, [4] * 4)
    assert model.engine.preemptions and sequences[0].computed == 40 < sequences[-1].computed
    assert_as_alone(tiny, texts, rows)
    assert model.engine.pages().used == 0


def test_a_prefix_is_computed_once_even_by_those_that_arrive_together(tiny):
    model, shared = load(tiny, device="reference"), random_ids(101)
    texts = [[*shared, seed, *random_ids(7, seed)] for seed in range(3)]
    sequences, rows, _ = run_together(model, texts, [105] * 3)
    assert [(x.reused, x.computed) for x in sequences] == [(0, 109), (101, 8), (101, 8)]
    assert_as_alone(tiny, texts, rows)


def test_owners_share_no_prefix_even_when_they_arrive_together(tiny):
    model, ids = load(tiny, device="reference"), random_ids(9)
    sequences = [model.sequence(ids, owner=owner) for owner in ("a", "b", "a", None)]
    finish(model)
    assert [(x.reused, x.computed) for x in sequences] == [(0, 9), (0, 9), (8, 1), (0, 9)]


@pytest.mark.parametrize("kv_cache", ["float32", "float16"])
def test_a_sequence_that_gives_nan_leaves_nothing_behind(folder, kv_cache):
    damaged, shared = reference_model(folder), random_ids(6)
    damaged.model.embed_tokens.weight.data[BAD] = torch.nan
    damaged.save_pretrained(folder)
    model = load(folder, device="reference", context=32, kv_cache=kv_cache)
    # Within a chunk, the NaN spreads to the positions before it.
    assert np.isnan(model.next_logits([*shared, BAD, 1])).all()
    assert model.engine.pages()[:2] == (0, 0)
    # These get the same slots, and the shorter is padded in their batch.
    texts = [[*shared, 1, 2, 3, 4], [*shared, 2, BAD], [5, 6, 7, 8]]
    sequences, rows, widths = run_together(model, texts, [7, 7, 1])
    assert max(widths) == 3 and np.isnan(rows[1][-1]).all()
    assert_as_alone(folder, texts[::2], rows[::2])
    assert sequences[2].computed == 4  # It shared nothing, and so lost nothing.


def test_an_error_fails_only_the_sequence_that_caused_it(tiny):
    model = load(tiny, device="reference", context=32)
    steps, texts = model.engine._steps, [[1, 2, 3, BAD], [1, 2, 3, 4], [5, 6]]

    def failing(program):
        def step(tokens, *slots):
            if BAD in tokens:
                raise MemoryError
            return program(tokens, *slots)

        return step

    steps.last, steps.batch = failing(steps.last), failing(steps.batch)
    sequences = [model.sequence(ids[:-1]) for ids in texts]
    finish(model)
    for sequence, ids in zip(sequences, texts, strict=True):
        sequence.append(ids[-1])
    finish(model)
    with pytest.raises(LumoraError, match="failed on this prompt: MemoryError"):
        sequences[0].logits  # noqa: B018
    assert_as_alone(tiny, texts[1:], [[x.logits] for x in sequences[1:]])
    with pytest.raises(MemoryError):
        model.next_logits([7, 8, 9, BAD])
    after = model.sequence([7, 8, 9])
    finish(model)
    assert after.reused == 0


def test_a_device_that_fails_every_step_is_not_blamed_on_a_prompt(tiny):
    model = load(tiny, device="reference")

    def lost(tokens, slots):
        raise LumoraError("the device is lost")

    model.engine._steps.last = lost
    model.sequence([1, 2])
    with pytest.raises(LumoraError, match="the device is lost"):
        model.engine.step()
    assert model.engine.pages()[:2] == (0, 0)


def test_a_long_prompt_does_not_hold_up_those_that_decode(tiny):
    model = load(tiny, device="reference", cache_tokens=1000)
    short = model.sequence([1, 2])
    model.engine.step()
    long, turns = model.sequence(random_ids(590)), []
    while not long.is_ready:
        if short.is_ready:
            short.append(3)
        turns += ["long" if x is long else "short" for x in model.engine.step()]
    assert turns[-5:] == ["long", "short", "long", "short", "long"]


@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_never_reads_a_slot_that_another_wrote(tiny, seed):
    """The steps are stood in for by a record of which prefix each slot was computed for."""
    model, random = load(tiny, device="reference", context=64), np.random.default_rng(seed)
    steps, written, open_ = model.engine._steps, {}, []

    def step(tokens, slots):
        old = slots[: len(slots) - len(tokens)]
        prefix = written[old[-1]] if len(old) else ()
        assert [written[x] for x in old] == [prefix[: n + 1] for n in range(len(old))]
        for token, slot in zip(tokens, slots[len(old) :], strict=True):
            written[slot] = prefix = (*prefix, token)
        return np.array([hash(prefix) % 2**20], np.float32)

    def batch(tokens, slots, positions):
        rows = zip(tokens, slots, positions, strict=True)
        return np.array([step([token], row[: end + 1]) for token, row, end in rows])

    steps.last, steps.batch = step, batch
    for _ in range(1000):
        ids = random.integers(2, size=random.integers(1, 50)).tolist()
        open_.append((model.sequence(ids), ids))
        while len(open_) > random.integers(12):
            model.engine.step()
            for sequence, ids in list(open_):
                if random.random() < 0.1 or len(ids) == 64:
                    sequence.close()
                    open_.remove((sequence, ids))
                elif sequence.is_ready:
                    assert sequence.logits == hash(tuple(ids)) % 2**20
                    ids.append(int(random.integers(2)))
                    sequence.append(ids[-1])
    for sequence, _ in open_:
        sequence.close()
    pages = model.engine.pages()
    assert model.engine.preemptions and (pages.used, pages.cached + pages.empty) == (0, 18)


def test_the_prefix_that_is_longest_unused_goes_first():
    pages = PageTree(3, 2)

    def cached(*tokens):
        table = PageTable(8)
        count = sum(pages.follow(table, x) or not pages.extend(table, x) for x in tokens)
        pages.release(table)
        return count

    assert [cached(x, x) for x in (1, 2, 3, 1, 4, 1, 2)] == [0, 0, 0, 2, 0, 2, 0]


@pytest.mark.parametrize(
    ("length", "token", "message"),
    [(8, 1, "already fills the context of 8 tokens"), (5, -1, "token must be a whole number")],
)
def test_a_token_that_cannot_be_appended_harms_no_other_sequence(tiny, length, token, message):
    model = load(tiny, device="reference", context=8)
    sequence = model.sequence(random_ids(length))
    model.engine.run_until_ready(sequence)
    with pytest.raises(LumoraError, match=message):
        sequence.append(token)
    assert len(sequence) == length
    assert list(model.generate([1, 2], max_tokens=3)) == reference_greedy(tiny, [1, 2], 3)
