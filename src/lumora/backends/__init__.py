"""Devices. A package that adds one needs only the names here."""

from lumora.backends.cpu import CpuBackend
from lumora.backends.order import runs_in_order
from lumora.kernel import loops
from lumora.kernel.schedule import Dot, Target
from lumora.plan.backend import Backend

__all__ = ["Backend", "CpuBackend", "Dot", "Target", "loops", "runs_in_order"]
