"""Buffers share memory only when their lifetimes allow it."""

from collections import namedtuple
from itertools import combinations

import numpy as np
import pytest

from lumora.compiler.ir.plan import ALIGNMENT
from lumora.compiler.planning.arena import place_in_arena
from lumora.compiler.planning.lifetimes import Lifetime
from lumora.compiler.planning.steps import Storage

Life = namedtuple("Life", "nbytes first last")


def place(lives):
    lifetimes = {Storage(life.nbytes): Lifetime(life.first, life.last) for life in lives}
    arena = place_in_arena(lifetimes)
    return [arena.offsets[storage] for storage in lifetimes], arena.nbytes


@pytest.mark.parametrize("seed", range(10))
def test_live_buffers_never_overlap(seed):
    rng = np.random.default_rng(seed)
    drawn = rng.integers(0, (1000, 30, 6), (60, 3)).tolist()
    lives = [Life(nbytes, first, first + length) for nbytes, first, length in drawn]
    offsets, size = place(lives)
    placed = list(zip(lives, offsets, strict=True))
    assert all(start % ALIGNMENT == 0 and start + life.nbytes <= size for life, start in placed)
    for (a, a_start), (b, b_start) in combinations(placed, 2):
        if a.first <= b.last and b.first <= a.last:
            assert max(a_start, b_start) >= min(a_start + a.nbytes, b_start + b.nbytes)


def test_a_chain_alternates_between_two_buffers():
    assert place([Life(768, i, i + 1) for i in range(6)]) == ([0, 768] * 3, 1536)


def test_a_gap_is_filled_only_by_what_fits():
    lives = [Life(512, 0, 0), Life(256, 0, 2), Life(513, 1, 1), Life(400, 1, 1)]
    assert place(lives) == ([0, 512, 768, 0], 1536)


def test_nothing_takes_no_memory():
    assert place([]) == ([], 0)
