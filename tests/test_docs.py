import re
from pathlib import Path

import pytest

import lumora as lm

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_the_listed_functions_exist():
    table = (ROOT / "docs/python.md").read_text("utf-8").partition("| Kind | Names |")[2]
    spans = re.findall(r"`([a-z0-9_ ]+)`", table.partition("\n\n")[0])
    names = {name for span in spans for name in span.split()}
    assert len(names) > 70
    assert names <= set(lm.__all__)
