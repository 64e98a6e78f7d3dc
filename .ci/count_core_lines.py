"""Print the size of the core and of the whole package, in lines of code.

The core is every file that a CPU compile runs between tracing and printing, each counted whole.
"""

import ast
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "lumora"
CPU = "backend block_skipping features machine policy printer targets tuning"
CORE = {
    "graph": ["graph/*"],
    "compiler": ["compiler/**/*"],
    "runtime": ["runtime/*"],
    "records and cache": [
        *("records/database.py", "records/store.py", "storage/cache.py"),
        *("storage/ownership.py", "storage/records_file.py"),
    ],
    "CPU back end": ["backends/printing.py", *(f"backends/cpu/{name}.py" for name in CPU.split())],
}
COMMENT_MARKS = {".py": "#", ".egg": ";"}


def docstring_lines(source: str) -> set[int]:
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
    docstrings = [
        node.body[0]
        for node in ast.walk(ast.parse(source))
        if isinstance(node, documented) and ast.get_docstring(node) is not None
    ]
    return {line for text in docstrings for line in range(text.lineno, text.end_lineno + 1)}


def code_lines(path: Path) -> int:
    """Count the lines that are neither blank, nor comments, nor docstrings."""
    source = path.read_text(encoding="utf-8")
    prose = docstring_lines(source) if path.suffix == ".py" else set()
    lines = (line.strip() for n, line in enumerate(source.split("\n"), 1) if n not in prose)
    return sum(1 for line in lines if line and not line.startswith(COMMENT_MARKS[path.suffix]))


def count(patterns: list[str]) -> int:
    found = [list(PACKAGE.glob(pattern)) for pattern in patterns]
    assert all(found), f"one of {patterns} matches no file"
    return sum(
        code_lines(path) for paths in found for path in paths if path.suffix in COMMENT_MARKS
    )


def main() -> None:
    sizes = {part: count(patterns) for part, patterns in CORE.items()}
    sizes |= {"core": sum(sizes.values()), "package, without C": count(["**/*"])}
    for part, lines in sizes.items():
        print(f"{part:<20}{lines:>7,}")


if __name__ == "__main__":
    main()
