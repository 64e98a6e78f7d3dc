import numpy as np
import pytest
import torch
from support.tiny_architectures import POSITIONS, save_random, tiny_config
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import lumora as lm
from lumora import models
from lumora.errors import LumoraError
from lumora.formats import Archive

SOURCES = [list(range(5, 150, 4)), [9, 8, 7], list(range(3, 90))]


@pytest.fixture(
    scope="module",
    params=[
        ("t5", "reference"),
        *(pytest.param((x, "cpu"), marks=pytest.mark.slow) for x in ("t5", "bart")),
    ],
    ids="-".join,
)
def saved(request, tmp_path_factory):
    name, device = request.param
    folder = tmp_path_factory.mktemp(name)
    settings = {"decoder_start_token_id": 1, "max_position_embeddings": POSITIONS}
    config = tiny_config(name, **settings, num_hidden_layers=1)
    if name == "bart":
        config.forced_eos_token_id = None
    return save_random(AutoModelForSeq2SeqLM, config, folder), models.load(folder, device=device)


def expected_logits(reference, source, target):
    with torch.no_grad():
        return (
            reference(torch.tensor([source]), decoder_input_ids=torch.tensor([target]))
            .logits[0]
            .numpy()
        )


def test_greedy_tokens_are_those_of_transformers(saved):
    reference, model = saved
    for source in SOURCES:
        expected = reference.generate(
            torch.tensor([source]), max_new_tokens=9, eos_token_id=None, use_cache=False
        )
        assert (
            list(model.generate(source, max_tokens=9, ignore_eos=True)) == expected[0, 1:].tolist()
        )


def test_a_batch_whose_sources_do_not_all_fit_gives_each_its_own_logits(saved):
    reference, model = saved
    sources = [*SOURCES, SOURCES[2][::-1], SOURCES[0]]
    sequences, target = [model.sequence(x) for x in sources], [1]
    for token in range(20, 24):
        while model.engine.has_work:
            model.engine.step()
        for source, sequence in zip(sources, sequences, strict=True):
            np.testing.assert_allclose(
                sequence.logits, expected_logits(reference, source, target)[-1], atol=1e-4
            )
            sequence.append(token)
        target.append(token)
    assert model.engine.preemptions
    for sequence in sequences:
        sequence.close()
    assert model.engine.pages().used == 0


def test_an_exported_file_and_its_graph_give_the_same_logits(saved, tmp_path):
    reference, model = saved
    source, target = SOURCES[0], [1, 7, 30, 31, 9]
    expected = expected_logits(reference, source, target)
    lm.export(model, tmp_path / "model.lumora")
    again = models.load(tmp_path / "model.lumora", device="reference")
    np.testing.assert_allclose(again.logits(source, decoder_ids=target), expected, atol=1e-4)
    graph = Archive(tmp_path / "model.lumora").function(device="reference")
    np.testing.assert_allclose(
        graph(ids=np.int32(target), source=np.int32(source)), expected, atol=1e-4
    )


def test_a_source_past_the_encoders_limit_is_refused(saved):
    with pytest.raises(LumoraError, match=f"the encoder takes {POSITIONS}"):
        saved[1].generate([5] * (POSITIONS + 1))


@pytest.mark.slow
def test_flan_t5_gives_the_greedy_text_of_transformers():
    name = "google/flan-t5-small"
    model, reference = models.load(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    for text in (
        "Translate to German: The house is wonderful.",
        "Summarise: " + "It rained all day. " * 40,
    ):
        ids = AutoTokenizer.from_pretrained(name)(text).input_ids
        assert model.tokenizer.encode(text) == ids
        expected = reference.generate(torch.tensor([ids]), max_new_tokens=40)[0, 1:].tolist()
        assert list(model.generate(ids, max_tokens=40)) == [x for x in expected if x != 1]
