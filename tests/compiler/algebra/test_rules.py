"""Each rule: where it is needed, where it must not fire, and that the numbers stay right."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
from support.cases import sample
from support.spellings import OF_SCORES, logsumexp, normalised, peak, softmax, total, weights
from support.steering import assert_close, first_form, in_float64, passes, regions, steered

import lumora as lm
from lumora.compiler.algebra import heuristics
from lumora.compiler.algebra.saturate import rule_names, saturate

ROWS, LENGTH = 6, 70
S, V, KEEP = sample((ROWS, LENGTH)), sample((LENGTH, 3), seed=1), sample((ROWS, LENGTH), lm.bool)


def rolled(x):
    return x[::-1]


def safe_norm(xp, s, v, keep):
    return peak(abs(s)) * xp.sqrt(total((s / peak(abs(s))) * (s / peak(abs(s)))))


def over_term(xp, s, v, keep):
    return total(weights(xp, s) / (2 + v[:, 0] * v[:, 0]))


def times_root(xp, s, v, keep):
    return (weights(xp, s) * xp.sqrt(total(weights(xp, s)))) @ v


def through_half(xp, x):
    return xp.astype(xp.astype(x, xp.float16), x.dtype)


def rounded_softmax(xp, s, v, keep):
    return (through_half(xp, softmax(xp, s)) if xp is lm else softmax(xp, s)) @ v


def rounded_otherwise(xp, s, v, keep):
    return through_half(xp, normalised(s)) @ v


def guarded(xp, s, fallback):
    return xp.where(xp.isinf(peak(s)), fallback, xp.log(total(weights(xp, s))) + peak(s))


class Rule(NamedTuple):
    """The rule is needed for `fires`. `look_alike` looks alike, but must not match."""

    fires: Callable
    look_alike: Callable
    epsilon: float = 2.0**-23


FLOAT16 = 2.0**-15  # The program rounds to float16: `assert_close` then allows one such rounding.


def of_scores(formula):
    return lambda xp, s, v, keep: formula(xp, s)


def of_exponent(exponent):
    return of_scores(lambda xp, s: total(xp.exp(exponent(xp, s))))


PLAIN = OF_SCORES["plain"]
RULES = {
    "commute-add": Rule(
        of_exponent(lambda xp, s: -peak(s) + s), of_scores(lambda xp, s: total(s * s * s))
    ),
    "commute-mul": Rule(
        OF_SCORES["transposed product"], of_scores(lambda xp, s: total(s + abs(s)))
    ),
    "double-negation": Rule(OF_SCORES["min for max"], of_exponent(lambda xp, s: -abs(-s))),
    "flip-select": Rule(
        OF_SCORES["softmax zeroed"], lambda xp, s, v, keep: xp.where(keep, 1, softmax(xp, s)) @ v
    ),
    "scale-maximum": Rule(
        OF_SCORES["scale on both"], of_exponent(lambda xp, s: s * -0.3 - peak(s) * -0.3)
    ),
    "divide-maximum": Rule(
        OF_SCORES["divisor on both"], of_exponent(lambda xp, s: s / -3 - peak(s) / -3)
    ),
    "hoist-factor": Rule(times_root, of_scores(lambda xp, s: total(s * (1 / peak(s))))),
    "hoist-divisor": Rule(PLAIN, of_scores(lambda xp, s: total(s / peak(s)))),
    "float-factor": Rule(times_root, lambda xp, s, v, keep: (s * (1 / peak(s))) @ v),
    "float-divisor": Rule(PLAIN, lambda xp, s, v, keep: (s / peak(s)) @ v),
    "float-past-select": Rule(
        OF_SCORES["softmax selected"], lambda xp, s, v, keep: xp.where(keep, normalised(s), 1) @ v
    ),
    "seed-shift": Rule(PLAIN, of_exponent(lambda xp, s: s - peak(rolled(s)))),
    "seed-opposite-shift": Rule(
        OF_SCORES["negative scale"], of_exponent(lambda xp, s: -(peak(s) + s))
    ),
    "seed-scale": Rule(safe_norm, of_scores(lambda xp, s: total(s / peak(s)))),
    "shift-negated": Rule(
        OF_SCORES["negated difference"], of_exponent(lambda xp, s: -abs(s - peak(s)))
    ),
    "shift-times-constant": Rule(
        PLAIN, of_scores(lambda xp, s: total(xp.exp2((s - peak(s)) * abs(s))))
    ),
    "shift-over-constant": Rule(
        OF_SCORES["negative divisor"], of_exponent(lambda xp, s: (s - peak(s)) / abs(s))
    ),
    "exponential-of-shift": Rule(PLAIN, of_exponent(lambda xp, s: (s - peak(s)) * -0.5)),
    "scale-times-term": Rule(PLAIN, of_scores(lambda xp, s: total(weights(xp, s) * (s - peak(s))))),
    "scale-over-term": Rule(
        over_term, of_scores(lambda xp, s: total(weights(xp, s) / (s + peak(s))))
    ),
    "scales-multiply": Rule(safe_norm, of_scores(lambda xp, s: total(weights(xp, s) * xp.exp(s)))),
    "scale-selected": Rule(
        OF_SCORES["weights selected"],
        of_scores(lambda xp, s: total(xp.where(s > peak(s) - 1, weights(xp, s), 0))),
    ),
    "repair": Rule(PLAIN, of_scores(lambda xp, s: total(weights(xp, s) + 1))),
    "round-early": Rule(rounded_softmax, rounded_otherwise, FLOAT16),
    "scale-rounded": Rule(rounded_softmax, rounded_otherwise, FLOAT16),
    "select-addend": Rule(
        OF_SCORES["less logsumexp"], of_exponent(lambda xp, s: s - guarded(xp, s, 0))
    ),
    "subtract-in-turn": Rule(
        OF_SCORES["less its parts"], of_exponent(lambda xp, s: rolled(s) - logsumexp(xp, s))
    ),
    "split-logarithm": Rule(
        OF_SCORES["log softmax"], of_exponent(lambda xp, s: s - peak(s) - xp.log(total(abs(s))))
    ),
}


def extreme_scores():
    rising = np.linspace(-1e4, 1e4, LENGTH, dtype=np.float32)
    late, hole, unknown = S.copy(), S.copy(), S.copy()
    late[:, :40], hole[1], unknown[2, 50], unknown[3, 5] = -np.inf, -np.inf, np.nan, np.inf
    return {
        "ordinary": S,
        "steep": np.stack([rising, rising[::-1]] * (ROWS // 2)),
        "huge": S * np.float32(1e30),
        "tiny": S * np.float32(1e-30),
        "zero": S * 0,
        "first block masked": late,
        "row masked": hole,
        "not numbers": unknown,
    }


@cache
def compiled(formula):
    return steered(formula, S, V, KEEP)


def test_the_table_covers_every_rule():
    assert sorted(RULES) == sorted(rule_names())


@pytest.mark.parametrize("name", RULES)
def test_is_needed(name):
    (region,) = regions(RULES[name].fires, S, V, KEEP)
    assert passes(first_form(region).region, LENGTH) == 1
    assert passes(first_form(region, without=[name]).region, LENGTH) > 1


@pytest.mark.parametrize("name", RULES)
def test_does_not_fire_on_a_look_alike(monkeypatch, name):
    monkeypatch.setattr(heuristics, "is_worth_rewriting", lambda _: True)
    egraphs = [saturate(region.values[0]) for region in regions(RULES[name].look_alike, S, V, KEEP)]
    assert {egraph.is_saturated for egraph in egraphs} == {True}
    assert all(name not in egraph.fired for egraph in egraphs)


@pytest.mark.parametrize("name", RULES)
def test_keeps_the_numbers(name):
    """It compiles the form with the fewest passes, which `test_is_needed` shows to use the rule."""
    formula, keep = RULES[name].fires, KEEP.copy()
    keep[:, [0, -1]] = True  # Or steep rows would keep only terms too small for float32.
    keep[1], keep[4] = False, True
    for kind, s in extreme_scores().items():
        print(kind)
        expected = in_float64(formula, s, V, keep)
        assert_close(compiled(formula)(s, V, keep), expected, RULES[name].epsilon)


def test_the_report_names_exactly_the_rules_that_were_needed():
    (region,) = regions(PLAIN, S, V, KEEP)
    needed = [
        name
        for name in sorted(rule_names())
        if passes(first_form(region, without=[name]).region, LENGTH) > 1
    ]
    assert "float-divisor" in needed
    assert compiled(PLAIN).report(S, V, KEEP).rules == needed


def test_a_guard_against_overflow_stays_in_its_sum():
    def formula(xp, x):
        return total(x / peak(x))

    x = np.full((2, LENGTH), 3e38, np.float32)
    assert_close(steered(formula, x)(x), in_float64(formula, x))


@pytest.mark.parametrize(
    "formula",
    [
        lambda xp, s, v, keep: xp.where(keep, softmax(xp, xp.where(keep, s, -xp.inf)), 0) @ v,
        lambda xp, s, v, keep: xp.where(keep, weights(xp, xp.where(keep, s, -xp.inf)), 0) @ v,
    ],
)
def test_a_row_that_selects_nothing_is_zero(formula):
    keep = KEEP.copy()
    keep[2] = False
    function = steered(formula, S, V, keep)
    assert "repair" in function.report(S, V, keep).rules
    assert_close(function(S, V, keep), in_float64(formula, S, V, keep))


def test_two_selects_that_together_select_nothing():
    def formula(xp, s, v, first, second):
        p = softmax(xp, xp.where(first & second, s, -xp.inf))
        return xp.where(first, xp.where(second, p, 0), 0) @ v

    arrays = S, V, KEEP, ~KEEP
    assert_close(steered(formula, *arrays)(*arrays), in_float64(formula, *arrays))


def test_an_empty_sum_is_zero_whatever_left_it():
    def formula(xp, x):
        return normalised(x[1:]) @ x[1:]

    x = abs(S[0])
    function = steered(formula, x, dynamic=[{0: lm.Dim("n", LENGTH, buckets=())}])
    assert "hoist-divisor" in function.report(x).rules
    for length in (1, LENGTH):
        assert_close(function(x[:length]), in_float64(formula, x[:length]))
