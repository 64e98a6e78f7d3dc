"""The back ends, one folder for each kind of device. A plug-in device needs only these names."""

from lumora.backends.cpu import CpuBackend
from lumora.backends.sequential import runs_in_order
from lumora.compiler.backend import Backend
from lumora.compiler.ir import loops
from lumora.compiler.target import Dot, Target

__all__ = ["Backend", "CpuBackend", "Dot", "Target", "loops", "runs_in_order"]
