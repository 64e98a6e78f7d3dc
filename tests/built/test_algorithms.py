"""A built folder uses the laws' algorithms, and runs the program as written if a check fails."""

import numpy as np
from support.law_programs import distance, inputs, preferring_laws

import lumora as lm
from lumora.built.programs import plan_programs
from lumora.compiler.backend import open_backend
from lumora.formats.archive import Archive


def test_a_failed_check_is_repeated_as_written_and_changes_no_state_twice(tmp_path):
    total = lm.State(np.zeros(20, np.float32))

    def add_product(a, b, v):
        total.value = total.value + a @ b @ v
        return total.value

    a, b, v = inputs([(20, 30), (30, 25), (25,)])
    lm.export(lm.compile(add_product), tmp_path / "chain.lumora", a, b, v)
    with preferring_laws():
        (program,) = plan_programs(Archive(tmp_path / "chain.lumora"), open_backend("cpu", 1), 0)
        lm.built.build(tmp_path / "chain.lumora", tmp_path / "chain")
    assert [bucket.has_checks for bucket in program.buckets] == [True, False]

    chain, expected = lm.built.load(tmp_path / "chain"), a.astype(float) @ b @ v
    assert distance(chain(a, b, v), expected) < 1e-5
    # Here `b @ v` overflows, and `a @ b` does not.
    found = chain(a * np.float32(1e-25), b * np.float32(1e25), v * np.float32(1e20))
    assert distance(found, expected * (1 + 1e20)) < 1e-5
    assert distance(chain(-a * np.float32(5e19), b, v), expected * 5e19) < 1e-5
