"""`einsum` and `tensordot` against NumPy, on small whole numbers, whose sums are exact."""

import numpy as np
import pytest
from support.cases import assert_matches, check_eagerly, like_numpy, name_of, sample

import lumora as lm
from lumora.graph import trace


def small(shapes, dtype=lm.float32):
    return [np.asarray(sample(s, lm.int8, seed) // 32, dtype) for seed, s in enumerate(shapes)]


def einsum(equation, *shapes, dtype=lm.float32):
    arrays = small(shapes, dtype)
    return like_numpy(f"{equation} {shapes}", lambda xp, *xs: xp.einsum(equation, *xs), *arrays)


def tensordot(axes, *shapes):
    return like_numpy(f"{axes}", lambda xp, a, b: xp.tensordot(a, b, axes=axes), *small(shapes))


CASES = [
    einsum("ij,jk", (3, 3), (3, 3)),
    einsum("ba", (2, 3)),
    einsum("aB", (2, 3)),
    einsum("ii", (4, 4)),
    einsum("iji->ji", (3, 2, 3)),
    einsum("iij,jkk->ik", (2, 2, 3), (3, 4, 4)),
    einsum("i,j", (2,), (3,)),
    einsum(",i->", (), (3,)),
    einsum("", ()),
    einsum("...ij, ...jk -> ...ik", (2, 1, 3, 4), (5, 4, 2)),
    einsum("i...j,j...", (3, 2, 4), (4, 5, 1)),
    einsum("ij,ij->i", (3, 1), (1, 4)),
    einsum("ij,jk->ki", (1, 0), (0, 3)),
    einsum("bhqd,bhkd->bhqk", (2, 2, 3, 3), (2, 2, 3, 3), dtype=lm.int8),
    einsum("ij,jk,kl,lm->im", (2, 5), (5, 3), (3, 4), (4, 1), dtype=lm.int32),
    einsum("ab,bc,cd,de,ef,fa,g->g", *[(2, 2)] * 6, (3,)),
    einsum("i,i,i,->i", (3,), (1,), (3,), ()),
    tensordot(0, (2,), (3, 2)),
    tensordot(2, (2, 3, 4), (3, 4, 1)),
    tensordot(([2, 0], [0, -1]), (3, 2, 3), (3, 5, 3)),
]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_eagerly(case):
    check_eagerly(case)


def test_halves_are_rounded_only_at_the_end():
    x = np.full(2, 300, np.float16)
    assert_matches(lm.einsum("i,i,j->j", x, x, np.float16([0.25])), np.float16([45000]))


def test_a_chain_starts_at_its_thin_end():
    square, vector = lm.zeros((50, 50)), lm.zeros(50)
    graph = trace(lambda *xs: lm.einsum("ij,jk,kl,l", *xs), square, square, square, vector)
    assert [node.shape for node in graph.leaves("mul")] == [(50, 50)] * 3
