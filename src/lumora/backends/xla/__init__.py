"""Whatever runs StableHLO through PJRT: TPUs, Tenstorrent's cards, or the host."""

from lumora.backends.xla.backend import XlaBackend

__all__ = ["XlaBackend"]
