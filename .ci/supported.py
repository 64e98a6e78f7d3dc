"""Print docs/supported.md from the tables that the code itself uses."""

import inspect
import textwrap
from collections import defaultdict
from collections.abc import Iterable

import torch

import lumora as lm
from lumora.onnx.operators import support
from lumora.torch.aten.table import TABLE
from lumora.torch.decompositions import decompositions


def listing(names: Iterable[str]) -> str:
    return textwrap.fill(" ".join(f"`{name}`" for name in sorted(set(names))), 100)


def functions() -> list[str]:
    groups = defaultdict(list)
    for name in lm.__all__:
        module = getattr(getattr(lm, name), "__module__", "")
        if inspect.isfunction(getattr(lm, name)) and module.startswith("lumora.ops."):
            groups[module.split(".")[-1].replace("_", " ")].append(name)
    rows = [
        f"| {title.capitalize()} | {' '.join(f'`{name}`' for name in sorted(names))} |"
        for title, names in sorted(groups.items())
    ]
    rows += [
        f"| `lm.{name}` | {' '.join(f'`{x}`' for x in sorted(getattr(lm, name).__all__))} |"
        for name in ("linalg", "random")
    ]
    return [
        "## Functions",
        "The array API standard (2024.12) with its linear algebra extension, and what networks\n"
        "need. See [their conventions](functions.md) and [their errors](accuracy.md).",
        "\n".join(["| Kind | Names |", "|---|---|", *rows]),
        "There are no complex numbers, and so no FFT extension.",
    ]


def aten() -> list[str]:
    def short(name: object) -> str:
        return str(name).split(".")[1]

    translated = {short(name) for name in TABLE if name.startswith("aten.")}
    names = (name[6:] for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::")
    split = (name.partition(".") for name in names)
    overloads = [getattr(getattr(torch.ops.aten, a), b or "default") for a, _, b in split]
    core = [
        op for op in overloads if torch.Tag.core in op.tags and not short(op).startswith("sym_")
    ]
    known = translated | {short(op) for op in core if op in decompositions()}
    # In-place and `out` forms are made functional before Lumora sees them.
    missing = {short(op) for op in core if not op._schema.is_mutable} - known
    return [
        "## PyTorch",
        "[The back end](torch.md) translates these ATen operations. PyTorch's own decompositions\n"
        "turn most others into them.",
        listing(translated),
        "Of Core ATen, these are refused:",
        listing(missing),
    ]


def onnx() -> list[str]:
    titles = {
        "translated": "These [operators](onnx.md) are translated:",
        "expanded": "These are expanded, as ONNX defines them, into the ones above:",
        "refused": "These are refused:",
    }
    parts = ["## ONNX"]
    for kind, title in titles.items():
        parts += [title, listing(name for name, how in support().items() if how == kind)]
    return parts


def page() -> str:
    head = ["# What is supported", "`make docs` generates this page from the code's own tables."]
    return "\n\n".join([*head, *functions(), *aten(), *onnx()]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
