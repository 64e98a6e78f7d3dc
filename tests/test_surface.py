import runpy
from pathlib import Path

TESTS = Path(__file__).parent


def test_the_public_surface_is_the_one_on_record():
    found = runpy.run_path(str(TESTS.parent / ".ci/surface.py"))["listing"]().splitlines()
    recorded = (TESTS / "fixtures/surface.txt").read_text("utf-8").splitlines()
    assert not set(recorded) - set(found), "users may rely on these"
    assert not set(found) - set(recorded), "make these private, or run make docs"
