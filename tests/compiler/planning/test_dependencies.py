"""Waits, against the bytes that each tile touches when its index maps are evaluated."""

from itertools import groupby, product

import numpy as np
import pytest
from support import plans, schedules
from support.kernels import normal
from support.plans import ROWS, WIDTH, A, B

import lumora as lm
from lumora.compiler import compilation
from lumora.compiler.ir.expr import LoadedIndex
from lumora.compiler.ir.plan import MAX_BANDS, PlanLoop, Wait
from lumora.compiler.ir.tiles import stages
from lumora.compiler.planning.dependencies import BufferUse, TileRange, find_waits
from lumora.compiler.planning.link import link_plan
from lumora.graph import index as ix

ROWS_OF_4 = {((64, 8), 0): TileRange(4, 0, 3)}


def writes(*cells, footprint=ROWS_OF_4):
    return BufferUse(cells, True, footprint)


def reads(*cells, footprint=ROWS_OF_4):
    return BufferUse(cells, False, footprint)


def waits_of(*runs):
    return find_waits(runs, band_sizes=[2] * len(runs))


def test_a_reader_waits_for_the_bands_that_it_reaches():
    halo = {((64, 8), 0): TileRange(16, -1, 16)}
    assert waits_of([writes(0)], [reads(0, footprint=halo)]) == [[], [Wait(1, 16, -1, 16, 8)]]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (ROWS_OF_4, {}),
        (ROWS_OF_4, {((64, 8), 1): TileRange(4, 0, 3)}),
        (ROWS_OF_4, {((8, 64), 0): TileRange(4, 0, 3)}),
        ({((64, 8), 0): TileRange(4, 0, 4)}, ROWS_OF_4),
    ],
    ids=["everywhere", "by columns", "reshaped", "overlapping writers"],
)
def test_other_readers_wait_for_the_whole(written, read):
    assert waits_of([writes(0, footprint=written)], [reads(0, footprint=read)])[1] == [Wait(1)]


def test_reused_memory_waits_for_all_of_its_readers():
    found = waits_of([writes(0, 1)], [reads(0, 1)], [reads(0, 1)], [writes(1, 2)], [writes(3)])
    assert found[3:] == [[Wait(1), Wait(2), Wait(3)], []]


def test_only_a_wait_for_the_whole_implies_another():
    last = [reads(0, 1, footprint={})]
    assert waits_of([writes(0)], [reads(0, footprint={}), writes(1)], last)[2] == [Wait(1)]
    assert waits_of([writes(0)], [reads(0), writes(1)], last)[2] == [Wait(1), Wait(2)]


@pytest.fixture
def planned(monkeypatch):
    """Gives the stretches of a function's plan, and its tile programs by kernel."""
    made = []

    def record(steps, programs, *rest):
        made.append((link_plan(steps, programs, *rest), programs))
        return made[-1][0]

    def plan(function):
        function.prepare(normal(ROWS, WIDTH))
        return [*stretches(made[-1][0].steps)], made[-1][1]

    monkeypatch.setattr(compilation, "link_plan", record)
    return plan


def stretches(steps):
    for kind, group in groupby(steps, type):
        if kind is PlanLoop:
            yield from (stretch for loop in group for stretch in stretches(loop.body))
        else:
            yield [*group]


def positions(access, loops, values):
    """The elements that an access reaches as `loops`, pairs of variable and count, run."""
    used = set().union(*map(ix.free, access.at))
    for var, count in reversed(loops):
        used |= ix.free(count) if var in used else set()
    loops = [(var, count) for var, count in loops if var in used]
    points = np.indices([var.high + 1 for var, _ in loops]).reshape(len(loops), -1 if loops else 1)
    known = values | {var: row for (var, _), row in zip(loops, points, strict=True)}

    def evaluate(index):
        return np.broadcast_to(ix.evaluate(index, known.__getitem__, np.minimum), points.shape[1:])

    shape = ix.concrete(access.buffer.shape, values)
    if any(isinstance(atom, LoadedIndex) for index in access.at for atom in ix.atoms(index)):
        return np.arange(np.prod(shape))
    inside = np.ones(points.shape[1], bool)
    for index, count in [
        *((var.index, n) for var, n in loops),
        *zip(access.at, shape, strict=True),
    ]:
        inside &= (evaluate(index) >= 0) & (evaluate(index) < evaluate(count))
    return evaluate(access.buffer.offset(access.at))[inside]


def tiles(run, program, rows):
    """Each tile's slowest coordinate, and the (slot, word) pairs that it touches and writes."""
    sizes = {
        var: rows if var.name == "rows" else 0 for var in program.sizes
    }  # Or a loop's counter.
    places = dict(zip(program.buffers, run.operands, strict=True))
    counts = ix.concrete(tuple(count for _, count in program.grid), sizes)
    for coordinates in product(*map(range, counts)):
        values = sizes | dict(zip(dict(program.grid), coordinates, strict=True))
        touched, written = set(), set()
        for stage, sweeps in stages(program.body):
            loops = [(sweep.block, sweep.count) for sweep in sweeps]
            loops += [(axis, axis.extent) for axis in (*stage.axes, *stage.reduced)]
            for access in {a for a in stage.accesses if a.buffer.scope in ("data", "state")}:
                slot, offset = places[access.buffer]
                at = offset + positions(access, loops, values) * access.buffer.dtype.itemsize
                words = {(slot, word) for word in np.unique(at // 4).tolist()}
                touched |= words
                written |= words if access == stage.target else set()
        yield (coordinates or (0,))[0], touched, written


def count_races(runs, programs, rows):
    """Pairs of tiles of two runs that conflict in memory, and that the waits do not order."""
    every_tile, bands, races = [], [], 0  # A set of tiles is an integer, with a bit for each.
    for i, run in enumerate(runs):
        bands.append({})
        earlier = [*every_tile]
        # An empty run still waits.
        for c, touched, written in [*tiles(run, programs[run.kernel], rows)] or [(0, set(), set())]:
            before = 0
            for wait in run.waits:
                theirs = bands[i - wait.back]
                first, last = 0, max(theirs)
                if wait.width:
                    ends = ((wait.step * c + end) // wait.width for end in (wait.first, wait.last))
                    first, last = np.clip([*ends], first, last)
                for band in range(first, last + 1):
                    before |= theirs[band]
            for number, (other_touched, other_written) in enumerate(earlier):
                if not before >> number & 1:
                    races += bool(written & other_touched or touched & other_written)
            band = c // run.band_size if run.band_size else 0
            assert band < MAX_BANDS
            bands[i][band] = bands[i].get(band, 0) | before | 1 << len(every_tile)
            every_tile.append((touched, written))
    return races


@pytest.mark.parametrize("program", plans.PROGRAMS)
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.slow), True])
def test_tiles_that_conflict_are_ordered(monkeypatch, planned, program, dynamic):
    plans.small_tiles(monkeypatch)
    found, programs = planned(plans.compiled(program, 2, dynamic))
    for runs, rows in product(found, [1, 37] if dynamic else [ROWS]):
        assert count_races(runs, programs, rows) == 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("program", [plans.layers, plans.neighbours, plans.attention])
def test_they_are_ordered_with_any_schedule(monkeypatch, planned, program, seed):
    schedules.force(monkeypatch, schedules.at_random(seed))
    (runs,), programs = planned(plans.compiled(program, 2))
    assert count_races(runs, programs, 21) == 0


def test_a_scatter_into_a_state_is_ordered(monkeypatch, planned):
    plans.small_tiles(monkeypatch)
    state = lm.State(normal(ROWS, WIDTH))

    def step(x):
        before = state.value @ A
        state.value = state.value.at[lm.argmax(x, axis=0)].set(x[:WIDTH] @ B)
        return state.value @ B + before

    (runs,), programs = planned(lm.compile(step, threads=2))
    assert count_races(runs, programs, ROWS) == 0


def test_a_run_relies_on_the_wait_of_one_that_may_be_empty(monkeypatch, planned):
    plans.small_tiles(monkeypatch)
    (runs,), programs = planned(plans.compiled(plans.sometimes_empty, 2))
    hasty = [
        run if [*tiles(run, programs[run.kernel], 1)] else run._replace(waits=[]) for run in runs
    ]
    assert count_races(hasty, programs, 1) > 0


def test_layers_wait_by_bands_and_for_the_memory_that_they_reuse(monkeypatch, planned):
    plans.small_tiles(monkeypatch)
    (runs,), programs = planned(plans.compiled(plans.layers, 2))
    assert all(run.waits[0].back == 1 for run in runs[1:])
    assert runs[1].waits[0].width == 4 * runs[0].band_size == 8
    assert len({run.operands[0] for run in runs}) < len(runs)
    for keeps in (lambda wait: wait.width, lambda wait: not wait.width):
        fewer = [run._replace(waits=[*filter(keeps, run.waits)]) for run in runs]
        assert count_races(fewer, programs, 37) > 0
