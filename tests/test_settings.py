"""In CI, nothing but the want of a GPU lets a test go unrun."""

import shutil
from pathlib import Path

pytest_plugins = ["pytester"]
TESTS = """
import pytest

def test_passes(): pass
def test_skips(): pytest.skip("no reason")
def test_lacks_a_package(): pytest.importorskip("no_such_package")

@pytest.mark.xfail
def test_is_expected_to_fail(): assert False
"""


def test_skips_and_expected_failures_fail(pytester, monkeypatch):
    monkeypatch.setenv("CI", "true")
    shutil.copy(Path(__file__).with_name("conftest.py"), pytester.path)
    pytester.makepyfile(TESTS)
    pytester.runpytest_subprocess().assert_outcomes(passed=1, failed=3)
