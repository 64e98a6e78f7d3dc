"""The tree search, on a space whose true times are known."""

from itertools import pairwise
from string import ascii_lowercase

import pytest

from lumora.compiler.choices import Chooser, Kind
from lumora.compiler.search.candidates import Candidate
from lumora.compiler.search.cost_model import CostModel
from lumora.compiler.search.greedy import prefer_transferred
from lumora.compiler.search.tree_search import SHORTLIST, TreeSearch

MODEL = CostModel({"work": 1.0})


def space_of(names, options=(0, 1, 2)):
    def space(schedule):
        space.calls += 1
        choose = Chooser(schedule)
        work = 100 + sum(choose(name, options) for name in names)
        return Candidate(choose, {"work": work})

    space.calls = 0
    return space


def test_measurements_lead_it_where_the_model_would_not():
    space = space_of("abcd")
    tree = TreeSearch(space, space({}), 1.0, ())
    for _ in range(30):  # Of 81 choices. The model thinks the fastest one the slowest.
        branch = tree.propose(MODEL)
        tree.report(branch, 0.8 ** sum(branch.candidate.taken.values()))
    assert tree.root.best == 0.8**8


def found_within(trials, space, seconds, seed):
    tree = TreeSearch(space, space({}), seconds(space({}).taken), (), seed)
    for _ in range(trials):
        branch = tree.propose(MODEL)
        tree.report(branch, seconds(branch.candidate.taken))
    return tree.root.best


@pytest.mark.parametrize("seed", range(5))
def test_it_finds_changes_that_pay_only_together(seed):
    """Each change alone is a loss, so a search by single changes would not come back to it."""

    def work(taken):
        if taken["axis"] == "rows":
            return 100 + 30 * (taken["tile"] + taken["pack"])
        return 200 - 75 * (taken["tile"] + taken["pack"])

    def space(schedule):
        choose = Chooser(schedule)
        choose("axis", ["rows", "columns"], Kind.VECTOR_AXIS)
        choose("tile", [0, 1])
        choose("pack", [False, True])
        for i in range(3):
            choose(f"other {i}", [f"{i} a", f"{i} b", f"{i} c"])
        return Candidate(choose, {"work": work(choose.taken)})

    assert found_within(12, space, work, seed) == 50


@pytest.mark.parametrize("seed", range(5))
def test_it_changes_all_like_decisions_at_once(seed):
    """As with layouts: neighbours that differ need a conversion."""

    def seconds(taken):
        layouts = list(taken.values())
        return 10 - 0.2 * sum(layouts) + sum(a != b for a, b in pairwise(layouts))

    assert found_within(20, space_of(ascii_lowercase[:20], (0, 1)), seconds, seed) == 6


def test_it_proposes_nothing_twice_and_then_stops():
    space = space_of("ab")
    known = space({"a": 2, "b": 2}).key
    tree, keys = TreeSearch(space, space({}), 1.0, [known]), []
    while branch := tree.propose(MODEL):
        keys.append(branch.candidate.key)
        tree.report(branch, 1.0)
    assert len(set(keys)) == len(keys) == 9 - 2
    assert known not in keys


def test_a_proposal_prices_few_choices():
    space = space_of([f"decision {i}" for i in range(50)])
    tree = TreeSearch(space, space({}), 1.0, ())
    tree.report(tree.propose(MODEL), 0.5)
    space.calls = 0
    assert tree.propose(MODEL).parent is not tree.root
    assert space.calls <= 2 + 2 * SHORTLIST


def test_another_machines_winner_is_taken_unless_it_seems_much_worse():
    space = space_of("a", (0, 10, 100))
    own, near, far = (space({"a": x}) for x in (0, 10, 100))
    assert prefer_transferred(own, [far, near], MODEL) is near
    assert prefer_transferred(own, [far], MODEL) is own
