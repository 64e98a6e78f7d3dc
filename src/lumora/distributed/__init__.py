"""Data, tensor and pipeline parallelism over MPI. A `Mesh` of ranks is a device for `lm.compile`.

`program.py` runs the passes that turn one graph into each rank's work:

1. `propagation.py` finds a sharding for every node from the user's `marks.py`, as GSPMD does.
2. `partition.py` builds one rank's graph, with the collectives that it needs.
3. `stage_boundaries.py` and `stage_assignment.py` divide that graph among the pipeline stages.
4. `schedule.py` and `segments.py` cut it at its communication, into graphs that compile as usual.

At run time, `executor.py` alternates those programs with the MPI calls of `collectives.py`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lumora.distributed.marks import split, stage

if TYPE_CHECKING:
    from lumora.distributed.mesh import Mesh
    from lumora.distributed.trainer import Trainer

__all__ = ["Mesh", "Trainer", "split", "stage"]


def __getattr__(name: str) -> Any:
    # These are imported on first use: a model that only marks its splits needs neither.
    if name not in ("Mesh", "Trainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.lower()}"), name)
