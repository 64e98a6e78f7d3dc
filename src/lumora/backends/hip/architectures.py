"""AMD's GPU architectures: the wavefront size and the matrix instruction of each."""

from typing import NamedTuple

from lumora.backends.gpu.hardware import RESERVED_BYTES, Gpu, Mma
from lumora.graph.dtypes import HALVES

_SHARED_BYTES = 64 << 10
# Thread t holds column t % 16 of the accumulator. In a wavefront of 64 it holds rows
# 4 * (t // 16) + i, and a quarter of each operand's K axis. In one of 32 it holds rows
# 2 * i + t // 16, and the whole K axis.
MFMA = Mma("wave_mma", HALVES, 1, 256, row_digits=((4, 0), (4, 16)), fragment=4)
WMMA = Mma("wave_mma", HALVES, 1, 256, row_digits=((2, 16), (8, 0)), fragment=16)


class AmdArchitecture(NamedTuple):
    wavefront: int
    mmas: tuple[Mma, ...] = ()

    @property
    def flags(self) -> tuple[str, ...]:
        return (f"-DWAVEFRONT={self.wavefront}",)

    def gpu(self, units: int) -> Gpu:
        shared_bytes = _SHARED_BYTES - RESERVED_BYTES
        return Gpu(units, shared_bytes, self.mmas, self.wavefront, has_async_copies=False)


# An architecture that is not listed works too, but without matrix instructions.
ARCHITECTURES = {
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950"), AmdArchitecture(64, (MFMA,))),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1151"), AmdArchitecture(32, (WMMA,))),
}
