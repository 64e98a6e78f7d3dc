/* A block's producer warp. It walks the plan ahead of the workers, and fills the ring for them.
 *
 * Weights never change, so it copies them without waiting for any other block. For other operands
 * it waits for the same counters as the workers do.
 */
#pragma once

template <class Kernel> constexpr bool BORROWS = RESERVED_BYTES + Kernel::SHARED_BYTES > RING_START;

#define COPIES_RESULTS(n) || Kernel##n::COPIES_RESULTS

struct Producer {
  enum { NUMBER = 1, COUNT = WARP };
  TensorMaps described = {};
  u32 maps_used = 0;

  DEVICE i32 thread() { return raw_thread_number() % WARP; }
  DEVICE void meet() { warp_barrier(); }
  DEVICE u64 *window() { return producer_memory().window; }

  DEVICE void join(const u64 *step) {
    if (false KERNELS(COPIES_RESULTS)) await<Producer>(step, 0);
  }

  /* A map may be overwritten only when no copy that uses it is running. */
  template <class Kernel> MEMBER void write_maps(const Launch &launch, const u64 *step) {
    if (maps_used + Kernel::MAPS > MAPS_PER_BLOCK) {
      if (is_elected()) Ring(nullptr).await_landings(0);
      meet();
      maps_used = 0;
    }
    described.maps = launch.maps + block_number() * MAPS_PER_BLOCK + maps_used;
    maps_used += Kernel::MAPS;
    Kernel::describe(operands_of(step), described);
  }

  /* Copies for this block's tiles of one run. In a graph of kernels, it has no need to wait. */
  template <class Kernel, bool WAITS_FOR_OPERANDS>
  MEMBER void produce(const Launch &launch, const u64 *step, Cursor cursor) {
    constexpr u32 LOCALS_END = RESERVED_BYTES + Kernel::SHARED_BYTES;
    constexpr u32 FLOOR = BORROWS<Kernel> ? (LOCALS_END + ALIGNMENT - 1) & -ALIGNMENT : RING_START;
    if constexpr (Kernel::MAPS > 0)
      if (cursor.tile < cursor.tiles) write_maps<Kernel>(launch, step);
    if constexpr (Kernel::RING_BYTES > 0 || BORROWS<Kernel>)
      for (; cursor.tile < cursor.tiles; cursor.tile += block_count()) {
        if constexpr (Kernel::COPIES_RESULTS && WAITS_FOR_OPERANDS) {
          await_operands<Producer>(step, cursor);
          order_with_bulk_copies();
        }
        if (is_elected()) {
          Ring ring(described.maps);
          ring.begin_tile(FLOOR, Kernel::RING_BYTES);
          if constexpr (Kernel::RING_BYTES > 0)
            Kernel::produce(operands_of(step), cursor.tile, ring);
          if constexpr (BORROWS<Kernel>) ring.lend_until_here();
        }
        meet();
      }
  }

  MEMBER void run(const Launch &launch, Cursor &cursor) {
    const u64 *step = window() + cursor.at;
    prefetch_weights<Producer>(step);
    deal_tiles(step, cursor);
    switch (kernel_of(step)) {
#define PRODUCE(n) case n: produce<Kernel##n, true>(launch, step, cursor); break;
      KERNELS(PRODUCE)
    }
  }

  /* Only the workers know whether the loop ends, so the producer waits for them to catch up. */
  MEMBER bool ends_early(const Launch &, Cursor &) {
    meet();
    if (is_elected()) {
      Ring ring(nullptr);
      ring.post_marker();
      while (ring.released != ring.posted) ring.await_release();
    }
    meet();
    return producer_memory().ends_loop;
  }
};

/* The producer's group runs `produce`, and the workers `work`. */
template <class Produce, class Work>
DEVICE void take_roles(const Launch &launch, Produce produce, Work work) {
  const i32 thread = raw_thread_number(), warp = uniform(thread / WARP);
  if (thread < SLOTS) {
    init_phases(producer_memory().landed + thread, 1);
    init_phases(producer_memory().released + thread, THREADS / WARP);
    order_with_bulk_copies();
  }
  if (!thread) producer_memory().state = {u32(launch.max_in_flight), 0, 0, 0, 0, 0, RING_START};
  wait_at(WHOLE_BLOCK, THREADS + PRODUCER_THREADS);
  if (warp >= THREADS / WARP) {
    give_up_registers();
    Producer producer;
    if (warp == THREADS / WARP) produce(producer);
  } else {
    claim_registers();
    work();
  }
}
