"""Runs that the first release began and Ctrl-C stopped, and a file that it exported."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.adapters import chat, peft_logits
from support.record_finetuning_run import SETTINGS
from support.tiny_llama import edit_json, reference_tokenizer, relative_error

from lumora import LumoraError, models

FIXTURE = Path(__file__).parents[2] / "fixtures" / "finetuning-v1"


def resume(tmp_path, name, data=None, **options):
    run = tmp_path / name
    if not run.exists():
        shutil.copytree(FIXTURE / name, run)
        edit_json(run / "training.json", model=str(FIXTURE / "model"))
    data = data or FIXTURE / f"{name}.jsonl"
    return models.finetune(FIXTURE / "model", data, run, resume=True, **SETTINGS | options)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [("plain", []), ("lossy", ['without "system" or another key', "spelled a control token"])],
)
def test_a_run_ends_as_it_would_have_in_that_release(tmp_path, name, phrases):
    notes, steps = [], []
    result = resume(tmp_path, name, note=notes.append, progress=lambda n, *_: steps.append(n))
    assert steps == [3, 4]
    assert result[1:] == pytest.approx(json.loads((FIXTURE / f"{name}-finished.json").read_text()))
    expected = load_file(FIXTURE / f"{name}-finished.safetensors")
    factors = load_file(result.adapter / "adapter_model.safetensors")
    assert factors.keys() == expected.keys()
    for key, factor in factors.items():
        assert relative_error(factor, expected[key]) < 1e-5
    told = [note for note in notes if "start again in another folder" in note]
    assert all(phrase in note for phrase, note in zip(phrases, told, strict=True))
    assert resume(tmp_path, name, note=notes.append) == result


def test_other_data_and_a_later_version_are_refused(tmp_path):
    data = tmp_path / "data"
    data.write_text((FIXTURE / "plain.jsonl").read_text().replace("abc", "abd"))
    with pytest.raises(LumoraError, match="other examples"):
        resume(tmp_path, "plain", data)
    edit_json(tmp_path / "plain" / "training.json", version=3)
    with pytest.raises(LumoraError, match="a newer Lumora"):
        resume(tmp_path, "plain")


def test_an_exported_model_keeps_its_adapter_and_its_tokenizer():
    model = models.load(FIXTURE / "adapted.lumora", device="reference")
    messages = chat("naïve")["messages"]
    tokenizer = reference_tokenizer(FIXTURE / "model")
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert model.tokenizer.encode_chat(messages) == ids
    expected = peft_logits(FIXTURE / "model", FIXTURE / "plain", ids)
    assert relative_error(np.asarray(model.logits(ids)), expected) < 1e-5
