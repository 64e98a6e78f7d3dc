"""The Python code on a page of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    return "\n".join(blocks)
