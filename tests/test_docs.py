import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.ranks import MPIEXEC

from lumora.onnx.table import TABLE

ROOT = Path(__file__).parent.parent


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/training.md"])
def test_the_examples_run(page):
    exec(examples(page), {})


def test_the_examples_for_a_mesh_run():
    command = [MPIEXEC, "-n", "2", sys.executable, "-c", examples("docs/scaling.md")]
    subprocess.run(command, check=True, timeout=300, stdin=subprocess.DEVNULL)


def test_the_list_of_what_is_supported_is_current():
    """ONNX's part follows the installed release of it, and so is left out."""
    generated = runpy.run_path(str(ROOT / ".ci/supported.py"))["page"]()
    written = (ROOT / "docs/supported.md").read_text("utf-8")
    assert written.partition("## ONNX")[0] == generated.partition("## ONNX")[0], "run make docs"
    assert all(f"`{name}`" in written for name in TABLE)


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
