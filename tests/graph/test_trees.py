"""Nested containers come back as they went in."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import pytest

import lumora as lm
from lumora.graph import trees


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True)
class Layer:
    weight: object
    bias: object = None


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: (a, [b, ()], None),
        lambda a, b: {"z": a, "a": {3: b}},
        lambda a, b: OrderedDict(z=a, a=b),
        lambda a, b: Pair([a], Layer(b)),
    ],
)
def test_round_trip(build):
    leaves, structure = trees.flatten(build(1, 2))
    rebuilt = trees.unflatten(structure, "xy")
    assert leaves == [1, 2]
    assert rebuilt == build("x", "y")
    assert trees.flatten(rebuilt)[1] == structure


def test_structures_tell_containers_apart():
    containers = [(1, 2), [1, 2], Pair(1, 2), Layer(1, 2), {"a": 1, "b": 2}, {"a": 1, "c": 2}, 1]
    assert len({trees.flatten(x)[1] for x in containers}) == len(containers)


def test_a_cycle_is_refused():
    (cycle := []).append(cycle)
    with pytest.raises(lm.LumoraError, match="over 100 deep"):
        lm.compile(lambda x: 1)(cycle)
    with pytest.raises(lm.LumoraError, match="over 100 deep"):
        lm.compile(lambda: cycle)()
