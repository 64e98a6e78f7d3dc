"""Lumora imports only egglog's core, and leaves the whole package usable beside it."""

import subprocess
import sys

PROGRAM = """
import sys
from lumora.compiler.algebra.egglog_core import bindings

bindings().EGraph()
assert "egglog" not in sys.modules
import egglog.bindings

assert egglog.EGraph().extract(egglog.i64(2) + 3).value == 5
assert egglog.bindings.EGraph is bindings().EGraph
"""


def test_the_whole_package_can_be_imported_afterwards():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
