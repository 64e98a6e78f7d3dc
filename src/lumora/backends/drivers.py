"""Failures that every accelerator's driver reports in the same words."""

import os

from lumora.errors import LumoraError

OUT_OF_MEMORY = "the GPU is out of memory: free some, or use smaller sizes"


def check_not_forked(library: str, opened_by: int) -> None:
    """A driver's threads and connections exist only in the process that opened it."""
    if os.getpid() != opened_by:
        raise LumoraError(f"{library} cannot be used after a fork: start processes with 'spawn'")
