"""A program gives the same results on a mesh as NumPy and PyTorch do in one process."""

import re
import time

import numpy as np
import pytest
import torch
from support.mesh_programs import normal
from support.ranks import launch, on_ranks

import lumora as lm
from lumora import train
from lumora.distributed import split, stage


def test_random_programs_with_random_marks():
    for failed, sent in on_ranks(4, "random_programs", 0, 80, "reference"):
        assert failed == []
        assert {axis for each in sent for axis in each} == {"data", "tensor", "pipeline"}


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "device"), [(3, "cpu"), (4, "cpu"), (2, "cuda-emulator")])
def test_random_programs_compiled(ranks, device):
    assert [x[0] for x in on_ranks(ranks, "random_programs", 0, 60, device)] == [[]] * ranks


def test_two_marks_split_a_model_and_its_gradients():
    """The emulator's memory is the host's, so any MPI can stand in for one that knows CUDA."""
    first, second = (torch.tensor(normal(*x), requires_grad=True) for x in ((16, 64), (64, 16)))
    expected = torch.tanh(torch.tensor(normal(5, 16)) @ first) @ second
    (expected**2).sum().backward()
    cases = [("cpu", False), ("cuda-emulator", False), ("cuda-emulator", True)]
    first_rank, second_rank = on_ranks(2, "perceptrons", cases)
    assert len(first_rank) == len(second_rank) == len(cases)
    for result, gradients, usage, kernels in first_rank + second_rank:
        np.testing.assert_allclose(result, expected.detach(), atol=2e-5)
        for found, weight in zip(gradients, (first, second), strict=True):
            assert np.linalg.norm(found - weight.grad.numpy()) < 1e-5 * weight.grad.norm()
        assert usage[:4] == [4 * 16 * 64, 0, {"tensor": 4 * 5 * 16}, {"tensor": 1}]
        assert kernels > 0


def test_marks_do_nothing_without_a_mesh():
    def square(x):
        return lm.sum(stage(split(x, data=0, tensor=None), 1) ** 2)

    x = normal(3, 2)
    assert np.array_equal(split({"x": x}, tensor=-1)["x"], x)
    assert np.array_equal(lm.compile(lm.vmap(train.grad(square)))(x), 2 * x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: split(x, tensor=2), r"shape \(3, 2\) has no axis 2"),
        (lambda x: split(x, model=0), "takes data and tensor, not model"),
        (lambda x: stage(x, 0), "1 or more"),
    ],
)
def test_a_bad_mark(mistake, message):
    with pytest.raises(lm.LumoraError, match=message):
        mistake(normal(3, 2))


def test_ranks_leave_a_loop_together():
    assert on_ranks(2, "early_exit") == [["IndexError", [[16, 32, 48, 64], 3]]] * 2


def test_a_mistake_is_raised_on_every_rank(tmp_path):
    expected = [
        "needs 3 ranks, but the job has 2: start it with `mpiexec -n 3`",
        "among 2 data ranks: its size is 9; these numbers of ranks would work: 3, 9",
        "outside",
        "a batch cannot be split",
        "it is a folder",
        "no such file",
        "'*.wieght' matches no parameter",
    ]
    for messages, still_works, steps in on_ranks(2, "mistakes", tmp_path):
        assert all(part in message for part, message in zip(expected, messages, strict=True))
        assert (still_works, steps) == (True, 1)


@pytest.mark.parametrize("place", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_one_ranks_bad_index_changes_no_state_on_any(place):
    shapes = [(2, 1, 1), (1, 2, 1), (1, 1, 2)]
    assert on_ranks(2, "failed_calls", shapes, place) == [[[], [], []]] * 2


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("SIGKILL", "BAD TERMINATION"),
        ("SIGSTOP", "lumora: rank 1 has not answered for 3 s"),
        ("exit", "lumora: rank 1 has ended, while the others have work for it"),
        ("NO_SUCH_SIGNAL", "lumora: rank 1 has ended"),
    ],
)
def test_the_job_ends_when_a_rank_does(how, message):
    done = launch(3, "failing", how, environment={"LUMORA_RANK_TIMEOUT": "3"})
    assert done.returncode != 0
    assert message in done.stdout + done.stderr
    assert time.time() - float(re.search(r"^at (\S+)", done.stderr, re.MULTILINE)[1]) < 30
