"""Finds the nodes of an FX graph that Lumora cannot run, and describes them for the user."""

import operator
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from lumora.torch.aten.table import TABLE, op_name
from lumora.torch.symbols import tensor_operations
from lumora.torch.tensors import DTYPES


def find_unsupported(nodes: Iterable[Node]) -> dict[Node, str]:
    """Each such node with its reason, which is empty if it only unpacks another's results."""
    found: dict[Node, str] = {}
    for node in tensor_operations(nodes):
        if node.target is not operator.getitem and (reason := _reason(node)):
            found[node] = reason
        elif node.target is operator.getitem and node.args[0] in found:
            found[node] = ""
    return found


def _reason(node: Node) -> str:
    name = op_name(node)
    if name not in TABLE:
        return name
    if refusal := TABLE[name].refusal(node):
        return f"{name} {refusal}"
    examples = tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    for x in filter(torch.is_tensor, examples):
        if x.dtype not in DTYPES:
            return f"{name} of {x.dtype}"
        if x.layout != torch.strided:
            return f"{name} of a {x.layout} tensor"
        if x.device.type not in ("cpu", "cuda"):
            return f"{name} on the device {x.device.type}"
    return ""


def describe_unsupported(reasons: dict[Node, str]) -> str:
    """Lists each reason once, with the source line of the first node that has it."""
    lines = {reason: source_line(node) for node, reason in reversed(reasons.items()) if reason}
    return ", ".join(f"{why} ({line})" if line else why for why, line in sorted(lines.items()))


def source_line(node: Node) -> str:
    """The node's innermost line outside PyTorch itself, as `model.py:41`. It may have none."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    for path, line in reversed(frames):
        if not Path(path).is_relative_to(Path(torch.__file__).parent):
            return f"{Path(path).name}:{line}"
    return ""
