"""Any device that runs StableHLO through PJRT, such as a TPU, a Tenstorrent card or the host."""

from lumora.backends.xla.backend import XlaBackend

__all__ = ["XlaBackend"]
