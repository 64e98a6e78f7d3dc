"""How much is drafted, given step times that the tests state."""

import pytest

from lumora.models.engine.draft_policy import CompileBudget, StepCosts
from lumora.models.engine.drafter import Drafter

LIKELY = [0.9**n for n in range(1, 8)]


def after_steps(seconds, chances, steps=200):
    """The rows of each check, and the mean time of a token, if a step takes `seconds(rows)`."""
    costs, checked, total, tokens = StepCosts(1), [], 0.0, 0.0
    for _ in range(steps):
        (rows,) = costs.choose([chances]) if costs.has_baseline(100) else (0,)
        if rows:
            costs.record_check(seconds(rows), rows)
            checked.append(rows)
        else:
            costs.record_plain(seconds(0), 100)
        total, tokens = total + seconds(rows), tokens + 1 + sum(chances[:rows])
    return checked, total / tokens


@pytest.mark.parametrize(
    ("seconds", "best"),
    [(lambda n: 1 + 0.03 * n, 7), (lambda n: 1.1 + 3 * (n > 3) - 0.1 * (not n), 3)],
)
def test_it_finds_the_rows_that_give_most_tokens_a_second(seconds, best):
    assert after_steps(seconds, LIKELY)[0][-20:] == [best] * 20


@pytest.mark.parametrize("chances", [LIKELY, [0.3, 0.15]])
def test_it_backs_off_where_rows_cost_as_much_as_steps_and_tries_again_later(chances):
    checked, seconds = after_steps(lambda n: 1 + n, chances, 1000)
    assert seconds < 1.02 and len(checked) < 10
    assert len(after_steps(lambda n: 1 + n, chances, 1100)[0]) > len(checked)


def test_a_batch_spends_its_rows_on_the_likeliest_tokens():
    assert StepCosts(3).choose([[0.05], LIKELY, []]) == [0, 7, 0]
    assert StepCosts(30).choose([[1.0] * 7] * 30).count(0) >= 28
    assert not any(StepCosts(32).choose([LIKELY] * 32))


def test_a_plain_step_at_another_depth_is_no_baseline():
    costs = StepCosts(1)
    for _ in range(2):
        costs.record_plain(1.0, 100)
    assert costs.has_baseline(200) and not costs.has_baseline(4000)


def test_compiling_waits_for_a_long_run_that_repays_it():
    chat, quote = CompileBudget(2.0), CompileBudget(2.0)
    assert not any(chat.is_repaid(step % 10, 500, 0.01) for step in range(1000))
    assert 100 <= next(x for x in range(1000) if quote.is_repaid(x, 500, 0.01)) <= 102
    assert not quote.is_repaid(200, 5, 0.01)


def test_a_lookup_that_keeps_failing_stops_drafting():
    drafter, text = Drafter(10_000, 10_000), [1, 2, 3, 1, 2]
    drafter.read(text)
    assert drafter.propose(text, StepCosts(1)).tokens == [3]
    for new in range(100, 140):
        text += [new, 1, 2]
        drafter.read(text)
    assert not drafter.propose(text, StepCosts(1)).tokens
