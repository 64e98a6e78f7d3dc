"""The code in docs/how-it-works.md runs, and the rules that it explains are those that it finds."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "how-it-works.md"


def test_the_page_runs():
    text, names = PAGE.read_text(encoding="utf-8"), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, PAGE, "exec"), names)
    assert all(f"| `{rule}` |" in text for rule in names["report"].rules)
