"""Measures what a GPU can do at most."""

from lumora.backends.cuda.device import HEADERS
from lumora.backends.gpu.hardware import THREADS, VECTOR_BYTES
from lumora.compiler.backend import Backend, Limits
from lumora.compiler.ir.plan import KernelRun, Plan
from lumora.graph import dtypes

_VECTORS, _ROUNDS, _CHAINS = 1024, 8192, 16  # For each thread.


def limits(backend: Backend) -> Limits:
    tiles = backend.target.workers
    nbytes, flops = (tiles * THREADS * n for n in (_VECTORS * VECTOR_BYTES, _ROUNDS * _CHAINS * 2))
    memory = [backend.empty((n,), dtypes.uint8) for n in (4 * tiles * THREADS, nbytes)]
    plan = Plan([KernelRun(0, [(0, 0), (1, 0)], [0, 1, 2])], 0, 3)
    binary = backend.build([(HEADERS / "probe.cu").read_text(encoding="utf-8")])
    launch = backend.load(plan, binary, 0, memory)

    def best_seconds(*sizes: int) -> float:
        return (
            min(backend.seconds(lambda: [launch([], sizes) for _ in range(4)]) for _ in range(3))
            / 4
        )

    reading, multiplying = best_seconds(tiles, _VECTORS, 0), best_seconds(tiles, 0, _ROUNDS)
    return Limits(nbytes / reading, flops / multiplying, tiles)
