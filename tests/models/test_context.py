"""The default context, and what a long one costs while it is not used."""

import tracemalloc

import pytest
from support.tiny_llama import edit_json, random_ids, reference_greedy

import lumora as lm
from lumora.models import load

POSITION_BYTES = 2 * 2 * (2 * 8) * 4  # Layers, key and value, heads and their size, float32.
LIMIT = 200_000


@pytest.fixture
def context_with(folder, monkeypatch):
    """The context on a machine whose memory is that many times a full float32 cache."""
    edit_json(folder / "config.json", max_position_embeddings=LIMIT)

    def context(caches, path=folder, **options):
        monkeypatch.setattr(
            lm, "device_memory", lambda _: caches and caches * LIMIT * POSITION_BYTES
        )
        return load(path, device="reference", **options).context

    return context


def test_the_default_is_the_models_own_as_far_as_memory_allows(context_with, tiny):
    found = [context_with(x) for x in (3, 2.5, 2, 1, 0.01, None)]
    assert found == [LIMIT, 131072, 131072, 65536, 8192, 8192]
    assert context_with(1.5, kv_cache="float16") == LIMIT
    assert context_with(0.01, context=LIMIT) == LIMIT
    assert context_with(0.01, tiny) == 600


def test_a_stated_budget_takes_the_place_of_more_memory(context_with, monkeypatch):
    monkeypatch.setenv("LUMORA_MEMORY", str(LIMIT * POSITION_BYTES))
    assert [context_with(3), context_with(0.5)] == [65536, 32768]
    monkeypatch.setenv("LUMORA_MEMORY", "lots")
    with pytest.raises(lm.LumoraError, match="LUMORA_MEMORY must be a whole number of bytes"):
        context_with(3)


def test_a_window_leaves_room_for_a_longer_context(context_with, folder):
    edit_json(folder / "config.json", model_type="mistral", architectures=None, sliding_window=64)
    assert context_with(0.1) == LIMIT


def test_a_file_keeps_its_context_if_that_fits(context_with, folder, tmp_path):
    lm.export(load(folder, context=20_000, device="reference"), path := tmp_path / "model.lumora")
    assert (context_with(3, path), context_with(0.01, path)) == (20_000, 8192)


def test_no_table_is_filled_for_positions_that_are_not_used(folder):
    edit_json(folder / "config.json", max_position_embeddings=2**22)
    ids = random_ids(5)

    def peak(context):
        tracemalloc.start()
        load(folder, context=context, device="reference")
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    # Twice, since a table that the whole process shares may happen to grow during one load.
    assert min(peak(2**22), peak(2**22)) < peak(2**14) + 2**20
    model = load(folder, context=2**14, device="reference")
    assert list(model.generate(ids, max_tokens=3)) == reference_greedy(folder, ids, 3)
