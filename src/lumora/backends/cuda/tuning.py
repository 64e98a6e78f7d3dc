"""The CUDA back end's tuning constants, which HIP shares. None of them changes a result.

Tile sizes and costs are the same for all GPUs, and are in `backends/gpu`.
"""

from typing import NamedTuple


class LaunchMode(NamedTuple):
    is_graph: bool  # A CUDA graph of separate kernels, instead of one megakernel.
    prefetch_bytes: int  # How far ahead of the running kernel weights are fetched into L2.
    # A producer starts no copy of weights while more than this many of its bytes are on their way.
    max_in_flight: int = 1 << 20


# The launcher times these on a program's first call. The first is the default, since a long queue
# of weights delays every other load. The distances stay well inside an H100's 50 MB of L2, so that
# a prefetched weight is not evicted before its use.
LAUNCH_MODES = [
    LaunchMode(is_graph=False, prefetch_bytes=0, max_in_flight=16 << 10),
    LaunchMode(is_graph=False, prefetch_bytes=0, max_in_flight=32 << 10),
    LaunchMode(is_graph=False, prefetch_bytes=8 << 20),
    LaunchMode(is_graph=False, prefetch_bytes=0),
    LaunchMode(is_graph=False, prefetch_bytes=20 << 20),
    LaunchMode(is_graph=True, prefetch_bytes=0),
    LaunchMode(is_graph=True, prefetch_bytes=8 << 20),
]
# The median of this many timings ignores a cold first launch, and the odd interruption.
TIMING_ROUNDS = 7
# Each prefetch takes two of a step's words, and the step must fit in shared memory.
MAX_PREFETCHES = 16
# Small host arguments, such as token ids, are sent along with the call's sizes in one copy.
INLINE_ARGUMENT_WORDS = 256
# By default the driver's pool releases its memory at every wait, and each call would map it anew.
POOL_RELEASE_BYTES = 1 << 30
# A weight this large would not stay in L1 anyway, so it is loaded without being cached there.
STREAMED_WEIGHT_BYTES = 1 << 20
