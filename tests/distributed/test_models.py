"""Library models come with their splits."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from support.ranks import MPIEXEC, on_ranks
from support.tiny_decoders import HYBRID_CONFIGS, TINY_CONFIGS, save_family
from support.tiny_llama import save_llama

from lumora import models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = [3, 141, 59, 26, 53, 58, 97, 93, 23, 84]
GENERATE = [sys.executable, "-m", "lumora", "generate"]


def generate(*arguments, launcher=(), given=""):
    command = [*launcher, *GENERATE, *map(str, arguments)]
    return subprocess.run(command, input=given, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


def test_every_family_agrees_with_transformers(llama, tmp_path):
    kinds = [*TINY_CONFIGS, *HYBRID_CONFIGS]
    folders = [llama, *(save_family(tmp_path / kind, kind) for kind in kinds)]
    ranks = on_ranks(4, "language_models", folders, (1, 2, 2), "reference", IDS, 4, {})
    for folder, *found in zip(folders, *ranks, strict=True):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        with torch.no_grad():
            logits = theirs(torch.tensor([IDS + found[0]["greedy"]])).logits[0]
        for rank in found:
            assert rank["greedy"] == logits[len(IDS) - 1 : -1].argmax(-1).tolist(), folder
            np.testing.assert_allclose(rank["logits"], logits[-1], atol=1e-4, err_msg=folder)
            assert rank["sampled"] == found[0]["sampled"]


@pytest.mark.slow
def test_ranks_speculate_alike_whatever_their_clocks_say(llama):
    expected = models.load(llama, device="reference").generate(IDS, max_tokens=20, ignore_eos=True)
    expected = list(expected)
    for tokens, has_checked in on_ranks(2, "speculation", llama, (1, 2, 1), IDS, 20):
        assert tokens == expected and has_checked


def test_what_does_not_divide_stays_whole_and_says_so(llama):
    (rank,), *_ = on_ranks(3, "language_models", [llama], (1, 3, 1), "reference", IDS, 4, {})
    expected = models.load(llama, device="reference").generate(IDS, max_tokens=4, ignore_eos=True)
    assert rank["greedy"] == list(expected)
    assert rank["warned"][0] == (
        "attention cannot be split among 3 tensor ranks, so it is replicated: "
        "its size is 2; these numbers of ranks would work: 2"
    )


def test_quantised_weights_are_split_by_blocks(tmp_path):
    folder = save_llama(tmp_path, hidden_size=64, intermediate_size=128, vocab_size=260)
    options = {"quantize": "q4"}
    whole = models.load(folder, device="reference", **options)
    for (rank,) in on_ranks(
        2, "language_models", [folder], (1, 2, 1), "reference", IDS, 3, options
    ):
        np.testing.assert_allclose(
            rank["logits"], whole.next_logits(IDS + rank["greedy"]), atol=1e-4
        )
        assert not rank["warned"]


def test_the_command_starts_ranks_or_runs_under_mpiexec(llama):
    arguments = llama, "-", "--max-tokens", 6, "--json", "--device", "reference"
    expected = json.loads(generate(*arguments, given="a : b\n").stdout)["tokens"]
    assert len(expected) == 6
    arguments += "--tensor-parallel", 2, "--pipeline-parallel", 2
    # To mpiexec, a colon starts another program, so the command must not pass it on as an argument.
    for launcher, stop in [((), ":"), ((MPIEXEC, "-n", "4"), "zz")]:
        done = generate(*arguments, "--stop", stop, launcher=launcher, given="a : b\n")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["tokens"] == expected


def test_a_mistake_of_all_ranks_is_one_line(llama):
    done = generate(llama, "hello", "--tensor-parallel", 2, "--context", 100_000)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith("lumora: a context of 100000 is more than")


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "share"), [((1, 3, 1), 0.45), ((1, 1, 2), 0.67)])
def test_smollm2(shape, share):
    whole = models.load(SMOL)
    ids = whole.tokenizer.encode_chat([{"role": "user", "content": "Why is the sky blue?"}])
    expected = list(whole.generate(ids, max_tokens=48, ignore_eos=True))
    for (rank,) in on_ranks(max(shape), "language_models", [SMOL], shape, "cpu", ids, 48, {}):
        assert rank["greedy"] == expected
        assert rank["held"] < share * 2 * 134_515_008
