"""The tree search, on a space whose true times are known."""

from lumora.compiler.choices import Chooser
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
    assert space.calls <= 3 * SHORTLIST


def test_another_machines_winner_is_taken_unless_it_seems_much_worse():
    space = space_of("a", (0, 10, 100))
    own, near, far = (space({"a": x}) for x in (0, 10, 100))
    assert prefer_transferred(own, [far, near], MODEL) is near
    assert prefer_transferred(own, [far], MODEL) is own
