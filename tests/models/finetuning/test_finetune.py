"""Training against PEFT, and what a run leaves behind when it stops."""

import signal

import numpy as np
import peft
import pytest
import torch
from support.adapters import peft_logits, peft_model, write_chats
from support.tiny_llama import random_ids, reference_logits, relative_error, save_llama

import lumora as lm
from lumora import train
from lumora.models import finetune, load
from lumora.models.finetuning import batches
from lumora.models.finetuning.examples import TokenizedExample
from lumora.models.finetuning.objective import Objective

SETTINGS = {"steps": 5, "learning_rate": 0.02, "held_out": 0.25, "device": "reference"}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("small"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("data") / "chats.jsonl")


@pytest.fixture(scope="module")
def run(small, data):
    return lambda output, **settings: finetune(small, data, output, **SETTINGS | settings)


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished"))


def test_the_loss_and_its_gradients_are_pefts(tmp_path):
    folder = save_llama(tmp_path, dtype=torch.bfloat16, attention_bias=True)
    theirs = peft_model(folder, r=3, lora_alpha=5, target_modules="all-linear")
    factors = {name: x.numpy() for name, x in peft.get_peft_model_state_dict(theirs).items()}
    examples = [
        TokenizedExample(np.array(random_ids(n, n)), np.arange(n) % 3 != 0) for n in (6, 11)
    ]
    ids, labels = torch.zeros((2, 11), dtype=int), torch.full((2, 11), -100)
    for row, (tokens, is_learned) in enumerate(examples):
        ids[row, : len(tokens)] = torch.tensor(tokens)
        labels[row, : len(tokens)] = torch.tensor(np.where(is_learned, tokens, -100))
    expected = theirs(ids, labels=labels).loss
    expected.backward()

    network = load(folder, device="reference")._network
    modules = list(network.config.projections())
    objective = Objective(network.config, network.weights, modules, 3, 5, 16)
    loss, gradients = train.value_and_grad(objective.loss)(
        factors, *map(lm.asarray, batches.batch_of(examples, 3))
    )
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    wanted = {n.replace(".default", ""): x for n, x in theirs.named_parameters() if x.requires_grad}
    assert gradients.keys() == wanted.keys()
    for name, x in wanted.items():
        assert relative_error(np.asarray(gradients[name]), x.grad.numpy()) < 1e-4


def test_the_held_out_loss_falls_and_peft_reads_the_adapter(small, finished):
    assert (finished.steps, finished.examples, finished.held_out) == (5, 9, 3)
    assert finished.loss_after < finished.loss_before - 1
    ids = random_ids(9)
    expected = peft_logits(small, finished.adapter, ids)
    model = load(small, adapter=finished.adapter, device="reference")
    assert relative_error(model.logits(ids), expected) < 1e-5
    assert relative_error(reference_logits(small, ids), expected) > 0.1


@pytest.mark.slow
def test_one_compiled_loss_serves_every_length(small):
    network = load(small, device="reference")._network
    objective = Objective(network.config, network.weights, [], 1, 1, 16)
    compiled = lm.compile(objective.loss, dynamic=objective.dynamic(2))
    for ids in (random_ids(2), random_ids(17)):
        batch = batches.batch_of([TokenizedExample(np.array(ids), np.ones(len(ids), bool))], 2)
        logits = torch.tensor(reference_logits(small, ids))
        expected = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:]))
        assert float(compiled({}, *batch)) == pytest.approx(expected.item(), rel=1e-5)


def test_a_run_resumes_exactly_after_ctrl_c_and_after_a_crash(run, finished, tmp_path):
    seen = []

    def progress(step, steps, loss):
        seen.append(step)
        if step == 2:
            signal.raise_signal(signal.SIGINT)
        if len(seen) == 4:
            raise SystemError

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, progress=progress)
    with pytest.raises(SystemError):
        run(tmp_path, progress=progress, resume=True, checkpoint_seconds=0)
    resumed = run(tmp_path, progress=progress, resume=True)
    assert seen == [1, 2, 3, 4, 4, 5] and resumed[1:] == finished[1:]
    assert (tmp_path / WEIGHTS).read_bytes() == (finished.adapter / WEIGHTS).read_bytes()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({}, "already holds an adapter"),
        ({"resume": True, "rank": 2}, "rank = 8, not 2"),
        ({"resume": True, "held_out": 0.5}, "other examples"),
    ],
)
def test_an_adapter_is_not_overwritten(run, finished, settings, phrase):
    before = {path: path.read_bytes() for path in finished.adapter.iterdir()}
    with pytest.raises(lm.LumoraError, match=phrase):
        run(finished.adapter, **settings)
    assert {path: path.read_bytes() for path in finished.adapter.iterdir()} == before


def test_a_loss_that_is_not_finite_stops_the_run(run, tmp_path):
    with pytest.raises(lm.LumoraError, match=r"step 2 is nan \(nothing was saved\)"):
        run(tmp_path, learning_rate=1e30, held_out=0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"rank": 0}, "rank must"),
        ({"alpha": 0}, "alpha must"),
        ({"learning_rate": float("nan")}, "learning_rate must"),
        ({"targets": "q_proj,lm_head"}, "not 'lm_head'"),
        ({"targets": []}, "targets must"),
        ({"epochs": 2}, "give one of them"),
        ({"held_out": 1}, "held_out must"),
        ({"held_out": "absent.jsonl"}, "cannot read absent.jsonl"),
        ({"max_length": 601}, "600 positions"),
        ({"resume": True}, "no checkpoint"),
    ],
)
def test_bad_settings(run, tmp_path, settings, phrase):
    with pytest.raises(lm.LumoraError, match=phrase):
        run(tmp_path, **settings)


def test_each_epoch_has_every_example_once_in_a_new_order():
    groups = batches.shuffled([TokenizedExample([0] * n, None) for n in range(43)], 4, seed=0)
    first, second = ([len(x.ids) for _ in range(11) for x in next(groups)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(43)) and first != second
