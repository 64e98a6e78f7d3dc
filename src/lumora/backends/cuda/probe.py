"""Measures a GPU's memory bandwidth and float32 throughput with the kernel in `probe.cu`."""

from lumora.backends.cuda.device import SOURCES
from lumora.backends.gpu.hardware import THREADS, VECTOR_BYTES
from lumora.compiler.backend import Backend, Limits
from lumora.compiler.ir.plan import KernelRun, Plan
from lumora.graph import dtypes

# Each thread reads this many vectors, which together overflow L2, or does this many rounds of
# independent multiply-adds. The number of chains is fixed by `probe.cu`.
_VECTORS, _ROUNDS, _CHAINS = 1024, 8192, 16
_LAUNCHES, _TRIALS = 4, 3  # A trial queues several launches, to hide the host's latency.


def measure_limits(backend: Backend) -> Limits:
    tiles = backend.target.workers
    threads = tiles * THREADS
    nbytes, flops = threads * _VECTORS * VECTOR_BYTES, threads * _ROUNDS * _CHAINS * 2
    memory = [backend.empty((threads,), dtypes.float32), backend.empty((nbytes,), dtypes.uint8)]
    run = KernelRun(0, operands=[(0, 0), (1, 0)], sizes=[0, 1, 2])
    binary = backend.build([(SOURCES / "probe.cu").read_text(encoding="utf-8")])
    launch = backend.load(Plan([run], arena_bytes=0, size_count=3), binary, 0, memory)

    def best_seconds(vectors: int, rounds: int) -> float:
        def trial() -> object:
            return [launch([], [tiles, vectors, rounds]) for _ in range(_LAUNCHES)]

        return min(backend.seconds(trial) for _ in range(_TRIALS)) / _LAUNCHES

    return Limits(nbytes / best_seconds(_VECTORS, 0), flops / best_seconds(0, _ROUNDS), tiles)
