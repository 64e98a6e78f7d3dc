"""The tuning constants of the preferences that devices share. The others are with each device.

These values were fitted on CPUs. A device overrides what differs: see `backends/gpu/tuning.py`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # Whether a tile stores the padded footprint of its windows itself: see `tiling/halos.py`.
    stores_halos: bool = True
    # Whether a tile is long enough to sweep a whole matrix, for sums along both of its axes.
    crosses_sums: bool = True
    # As many operations take as long as moving one element to or from memory. A device with a
    # fitted cost model takes it from there.
    operations_per_element: float = 8
    # One worker does as many in the time that it waits for another's result, if that matters.
    operations_per_wait: float = 0
    # A kernel this small holds up too few workers to keep its neighbours from sharing the device.
    negligible_points: int = 1 << 14
    # As many multiply-adds in register tiles take as long as that, and as starting a kernel.
    products_per_element: float = 24
    products_per_kernel: float = 200_000
    # Whether the cost model is fitted well enough to compare different kernels, untimed.
    compares_kernels: bool = True
    # A tile can cover this many readers of one value, and so compute that value only once.
    tile_points: int = 256
    # A tile of a matrix product is about this wide.
    tile_side: int = 64
    # A tile can cover a whole row this long, if its readers share a statistic of that row.
    row_points: int = 1 << 16
    # From this many elements, a value that is much larger than its operands is recomputed, whatever
    # that costs. It keeps attention's memory linear. Up to the second number, a search may differ.
    min_expanded_elements: int = 1 << 18
    max_expanded_elements: int = 1 << 21
    # A sum of more terms is too expensive to repeat just to save memory. Attention heads are not.
    cheap_sum_terms: int = 128
    # A value this many times the size of its operands counts as much larger.
    expansion_ratio: int = 4
    # An expensive sum has to expand this much.
    expensive_expansion_ratio: int = 8
    # A value this many times the size of a reduction's result is a row, and that its statistic.
    row_ratio: int = 8
    # Each use of a fused value is a copy of its code, so this bounds the size of kernels...
    max_uses: int = 8
    # ...and this does where recomputing saves much memory.
    max_uses_when_expanding: int = 64
    # A tile reduces this many elements faster than it could wait for another kernel to do so.
    small_reduction_elements: int = 0
    # A local buffer with more elements would not stay in a worker's cache.
    copy_elements: int = 1 << 18
    # Recomputing this many operations costs less than a store and a load.
    unshared_operations: int = 5
    # Sibling kernels are merged if that leaves at most this share of their work. The merged
    # kernel needs more registers, so it has to save something.
    merged_work_share: float = 0.9
    # A reduction with more results than this has enough parallel work without split-K.
    split_k_max_results: int = 4096
    # The terms in one part of a split reduction, from about the cost of starting a tile upwards.
    split_k_terms: tuple[int, ...] = (128, 256, 1024, 4096, 65536)
    # With more parts than this, merging them becomes a long reduction itself.
    split_k_max_parts: int = 512
    # A waiting worker prefetches a weight only if the kernel reads more than this share of it.
    prefetched_read_share: float = 0.5
    # The next part of an operand may be prefetched if it takes at most this share of the L2 cache,
    # so that it evicts nothing that is in use...
    stream_cache_share: float = 0.125
    # ...and if each element is used this often. With less arithmetic, memory is never idle.
    stream_uses: int = 16
    # A larger result is worth freeing early, by running its readers ahead of other work.
    early_release_bytes: int = 1 << 16
    # A dead buffer up to this size is not reused at once, for its next writer would have to wait
    # for all of its readers. For a larger one the memory matters more than the wait.
    delayed_reuse_bytes: int = 4 << 20
