"""Turns a failure of `torch.export` on a module into a short error, with its place and remedy."""

import re
import traceback
from collections.abc import Mapping
from pathlib import Path

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from lumora.errors import LumoraError

_FIXED_SIZE = re.compile(r"\[(\d+)\]\.size\(\)\[(\d+)\][^\n]*?constant \((\d+)\)")
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parent)
MAX_REASON_CHARACTERS = 500  # PyTorch's messages can run to pages.


def explain(error: Exception, examples: Mapping[str, torch.Tensor]) -> LumoraError:
    """`examples` are the traced function's positional tensors, by the user's names for them."""
    if fixed := _FIXED_SIZE.search(str(error)):
        name, axis, size = [*examples][int(fixed[1])], fixed[2], fixed[3]
        remedy = "leave it out of dims, or change the code that needs this size"
        if axis == "0" and len(examples) > 1:
            remedy += '. If only some inputs have the batch, name one, as batch="INPUT:AXIS"'
        return LumoraError(f"the model works only where {name}:{axis} is {size}: {remedy}")
    inputs = ", ".join(
        f"{name}: {str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
        for name, x in examples.items()
    )
    if isinstance(error, GuardOnDataDependentSymNode):
        reason = "a branch or a size depends on the values in a tensor"
        remedy = "use torch.where or a mask in its place"
    else:
        reason = str(error).strip().partition("\n")[0][:MAX_REASON_CHARACTERS] or repr(error)
        remedy = "check that the model runs on this example, and uses only PyTorch's operations"
    if any(name.partition(".")[0] == name.partition(".")[2] for name in examples):
        remedy = "if the dict holds keyword arguments, pass it as **inputs"
    if not examples:
        inputs, remedy = "no tensor", 'give example tensors, as from return_tensors="pt"'
    problem = f"PyTorch cannot export this model, given {inputs}"
    return LumoraError(f"{problem}: {reason}{_model_line(error)}: {remedy}")


def _model_line(error: Exception) -> str:
    """The innermost line of the traceback that is the model's own."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not any(map(path.is_relative_to, _LIBRARIES)):
            return f" ({path.name}:{frame.lineno})"
    return ""
