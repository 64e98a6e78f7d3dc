"""The array API's `device`. Only compiled functions move tensors to a GPU."""

from typing import Any

from lumora.graph import primitives, recording
from lumora.graph.device_array import CUDA
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor


def device_of(x: Tensor) -> str:
    return "cuda" if x.__dlpack_device__()[0] == CUDA else "cpu"


def check_device(name: str, device: Any) -> None:
    """A new tensor is on the host, or in a trace on the device that is compiled for."""
    is_traced = recording.current.get() is not None
    if device is not None and device != "cpu" and not (is_traced and device == "cuda"):
        advice = "give the device to lm.compile, which moves what it needs"
        check(False, f"{name}: cannot put a tensor on {device!r}: {advice}")


def on_device(name: str, x: Tensor, device: Any) -> Tensor:
    if device is None or device == device_of(x):
        return x
    check_device(name, device)
    return Tensor(primitives.weight(x.node.attr.array)) if device == "cpu" else x


def to_device(x: Tensor, device: Any, /, *, stream: Any = None) -> Tensor:
    check(stream is None, "to_device: cannot take a stream")
    return on_device("to_device", x, device)
