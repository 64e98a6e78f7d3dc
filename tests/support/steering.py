"""Compiling with a given schedule and without given rules, and checking against float64 NumPy."""

from functools import partial

import numpy as np
import pytest
from support import fusion

import lumora as lm
from lumora.compiler.algebra.extract import equivalent_forms
from lumora.compiler.ir import expr as ex
from lumora.compiler.search.candidates import ScheduleSpace
from lumora.graph import trace
from lumora.storage import code_version

ONE_PASS = {"form": "fewest passes", "block1 size": 32}


def steered(formula, *arrays, schedule=ONE_PASS, without=(), dynamic=None):
    """`formula(lm, ...)`, compiled for `arrays` with `schedule` in place of the search's choice."""
    complete, version = ScheduleSpace.__call__, code_version
    compiled = lm.compile(
        lambda *given: formula(lm, *given), search=0, dynamic=dynamic and {"given": dynamic}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScheduleSpace, "__call__", lambda self, _: complete(self, schedule))
        if without:
            fewer_forms = partial(equivalent_forms, without=without)
            patch.setattr("lumora.compiler.pipeline.equivalent_forms", fewer_forms)
        # A steered plan must not be taken for the ordinary one in the cache, nor the reverse.
        patch.setattr(
            "lumora.compiler.backend.code_version", lambda *x: f"{version(*x)}{schedule}{without}"
        )
        compiled.prepare(*arrays)
        if without:  # A report finds its rules when it is first asked for them.
            assert set(compiled.report(*arrays).rules).isdisjoint(without)
    return compiled


def regions(formula, *arrays):
    return [call.region for call in fusion.calls(trace(partial(formula, lm), *arrays))]


def first_form(region, without=()):
    return next(iter(equivalent_forms(region, without).values()))


def passes(region, length):
    """How many sweeps over an axis of that length must wait for one another."""
    depths = {}
    for x in ex.walk(region.values):
        sweeps = x.op in ex.REDUCTIONS and x.attr[0].extent == length
        depths[x] = sweeps + max((depths[arg] for arg in x.args), default=0)
    return depths[region.values[0]]


def in_float64(formula, *arrays):
    with np.errstate(all="ignore"):
        return formula(np, *(x if x.dtype.kind in "biu" else x.astype(np.float64) for x in arrays))


def assert_close(actual, expected, epsilon=2.0**-23):
    """Within 32 roundings of the largest result, with NaN and infinity in the same places."""
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    actual = np.asarray(actual).astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=32 * epsilon * size, strict=True)
