"""Random programs agree with NumPy, on the interpreter and compiled."""

import pytest
from support.autograd import check_gradients
from support.cases import DTYPES
from support.random_graphs import RandomProgram
from support.stepwise import extractions
from support.wide_programs import WideProgram

from lumora.graph.node import ELEMENTWISE, VIEWS

SEEDS = range(40)


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=[pytest.mark.elsewhere] * (x >= 15)) for x in SEEDS]
)
def test_random_program(seed, device):
    RandomProgram(seed).check(device)


@pytest.mark.parametrize("seed", [813659, 826995])
def test_kernels_with_indices_from_data_are_fused(seed):
    RandomProgram(seed).check("cpu")


def test_every_extraction_agrees_with_numpy():
    count = 0
    for program in map(RandomProgram, SEEDS):
        for results in extractions(*program.traced()):
            program.compare(results)
            count += 1
    assert count > len(SEEDS)


def test_rewrites_keep_the_range_of_wide_inputs():
    programs = [*map(WideProgram, range(30))]
    for program in programs:
        for results in extractions(*program.traced()):
            program.compare(results)
    assert sum(program.accurate_share() for program in programs) > len(programs) / 4


@pytest.mark.elsewhere
@pytest.mark.parametrize("seed", range(10))
def test_wide_inputs(seed, device):
    WideProgram(seed).check(device)


def test_gradients_agree_with_pytorch():
    checked = [
        check_gradients(*program.traced(), "reference", program.dynamic)
        for program in map(RandomProgram, SEEDS)
    ]
    assert sum(checked) > len(SEEDS) / 2


def test_the_seeds_draw_everything():
    nodes = []
    for program in map(RandomProgram, SEEDS):
        program.check("reference")
        nodes += program.nodes()
    others = {"reduce", "gather", "scatter", "scan", "arange", "const", "weight"}
    assert {node.op for node in nodes} >= {*ELEMENTWISE, *VIEWS, *others}
    assert {node.attr[0] for node in nodes if node.op == "reduce"} == {"sum", "max", "prod"}
    assert {node.attr for node in nodes if node.op == "scatter"} == {"set", "add"}
    assert {node.dtype for node in nodes} == set(DTYPES)
    computed = [node for node in nodes if node.op in ELEMENTWISE]
    sizes = {size for node in computed for size in node.shape}
    assert sizes >= {0, 1, 67}
    assert any(not isinstance(size, int) for size in sizes)
    assert any(node.shape == () for node in computed)
