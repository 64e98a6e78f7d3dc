"""The dialect table: each architecture's wavefront, and its instruction for matrices."""

from typing import NamedTuple

from lumora.backends.gpu.hardware import RESERVED_BYTES, Gpu, Mma
from lumora.graph.dtypes import HALVES

_SHARED_BYTES = 64 << 10
# Thread t has column t % 16 of the totals. In a wavefront of 64 it has rows 4 * (t // 16) + i, and
# a quarter of each operand's depth. In one of 32 it has rows 2 * i + t // 16, and all of the depth.
MFMA = Mma("wave_mma", HALVES, 1, 256, row_digits=((4, 0), (4, 16)), fragment=4)
WMMA = Mma("wave_mma", HALVES, 1, 256, row_digits=((2, 16), (8, 0)), fragment=16)


class Architecture(NamedTuple):
    wavefront: int
    mmas: tuple[Mma, ...] = ()

    @property
    def flags(self) -> tuple[str, ...]:
        return (f"-DWAVEFRONT={self.wavefront}",)

    def gpu(self, units: int) -> Gpu:
        room = _SHARED_BYTES - RESERVED_BYTES
        return Gpu(units, room, self.mmas, self.wavefront, copies_ahead=False)


# Any other runs with no matrix instruction.
ARCHITECTURES = {
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950"), Architecture(64, (MFMA,))),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1102", "gfx1151"), Architecture(32, (WMMA,))),
}
