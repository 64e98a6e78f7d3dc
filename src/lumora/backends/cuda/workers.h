/* The workers of a block, which compute its tiles and signal them to other blocks.
 *
 * Each execution of a run adds `UNIT` to each of its counters, however many tiles it has. So a
 * waiter needs no sizes, and nothing is ever reset.
 */
#pragma once

DEVICE void record_time(const Launch &launch, const u64 *step, i32 field) {
  if (!launch.spans || thread_number()) return;
  u64 *own = launch.spans + block_number() * launch.span_words, *span = own + 1 + SPAN_WORDS * *own;
  if (span + SPAN_WORDS > own + launch.span_words) return;
  span[0] = step[KIND] - FIRST_KERNEL;
  span[field] = nanoseconds();
  *own += field == SPAN_WORDS - 1;
}

template <class Kernel, bool HAS_RING = true>
DEVICE void run_tile(const Launch &launch, const u64 *step, i32 tile, u32 &received) {
  char *scratch = (char *)(launch.scratch + block_number() * launch.scratch_bytes);
  char *shared = shared_memory() + RESERVED_BYTES;
#ifdef HAS_PRODUCER
  if constexpr (HAS_RING && BORROWS<Kernel>) barrier(); /* Some may still read transfers there. */
#endif
  Kernel::run(operands_of(step), tile, shared, scratch, launch.call, received);
#ifdef HAS_PRODUCER
  if constexpr (HAS_RING && BORROWS<Kernel>) {
    order_with_bulk_copies();
    release_slot(receive_next(received));
  }
#endif
}

/* After its last tile in a band, a block adds its number of tiles there to the band's counter. The
 * block with the band's first tile adds enough more that the sum comes to UNIT. The run's last tile
 * also completes the bands that are empty at these sizes. */
DEVICE void signal(const u64 *step, u32 tile, u32 tiles, u32 inner) {
  const u32 blocks = block_count(), length = step[BAND_SIZE] ? u32(step[BAND_SIZE]) * inner : tiles;
  const u32 band = tile < length ? 0 : tile / length, begin = band * length;
  const u32 end = least(begin + length, tiles), thread = thread_number();
  if (tile + blocks < end) return;
  const u32 before = tile - begin < blocks ? 0 : (tile - begin) / blocks;
  const u64 amount = before + 1 + (tile - before * blocks == begin ? UNIT - (end - begin) : 0);
  u64 *counter = (u64 *)step[COUNTERS] + thread;
  barrier();
  if (thread == band) release(counter, amount);
  else if (thread > band && thread < u32(step[BANDS]) && tile == tiles - 1) release(counter, UNIT);
}

struct Workers {
  enum { NUMBER = 0, COUNT = THREADS };
  DEVICE i32 thread() { return thread_number(); }
  DEVICE void meet() { barrier(); }
  DEVICE u64 *window() { return (u64 *)shared_memory(); }
  DEVICE void join(const u64 *step) { await<Workers>(step, 0); }

  /* A producer does this instead, since it is further ahead. */
  DEVICE void prefetch_unless_produced(const u64 *step) {
#ifndef HAS_PRODUCER
    prefetch_weights<Workers>(step);
#endif
  }

  /* The cursor is spilled to shared memory, because a tile may need all of the registers. */
  DEVICE void run_current_tile(const Launch &launch, Cursor &cursor) {
    auto spilled = [] { return (Cursor *)(window() + WINDOW) + thread_number(); };
    const u64 *step = window() + cursor.at;
    u32 received = cursor.received;
    *spilled() = cursor;
    switch (kernel_of(step)) {
#define RUN(n) case n: run_tile<Kernel##n>(launch, step, cursor.tile, received); break;
      KERNELS(RUN)
    }
    asm volatile("" ::: "memory");
    auto words = same_bits<Words<4>>(*spilled());
    EACH(4) words.words[i] = uniform(words.words[i]);
    cursor = same_bits<Cursor>(words);
#ifdef HAS_PRODUCER /* Otherwise it is unchanged, and would hold a register through the tile. */
    cursor.received = received;
#endif
  }

  DEVICE void run(const Launch &launch, Cursor &cursor) {
    prefetch_unless_produced(window() + cursor.at);
    deal_tiles(window() + cursor.at, cursor);
    for (; cursor.tile < larger(cursor.tiles, 1U); cursor.tile += block_count()) {
      const u64 *step = window() + cursor.at;
      const bool is_first = cursor.tile < block_count();
      if (is_first) record_time(launch, step, 1);
      await_operands<Workers>(step, cursor);
      if (is_first) record_time(launch, step, 2);
      if (cursor.tiles) run_current_tile(launch, cursor);
      step = window() + cursor.at;
      if (step[BANDS])
        signal(step, cursor.tile, larger(cursor.tiles, 1U), larger(cursor.inner, 1U));
      if (cursor.tile + block_count() >= cursor.tiles) record_time(launch, step, 3);
    }
  }

  /* After a bad index a loop ends too, as its condition might stay true for ever. All blocks must
   * decide alike, so none goes on to overwrite either word until all have read it. */
  DEVICE bool ends_early(const Launch &launch, Cursor &cursor) {
    const u64 *step = window() + cursor.at;
    const bool ends = !*(const volatile u8 *)step[CONDITION] || *(const volatile u64 *)launch.call;
#ifdef HAS_PRODUCER
    u32 received = cursor.received;
    const u32 marker = receive_next(received);
    producer_memory().ends_loop = ends; /* Under a branch, it would cost all uniform registers. */
    release_slot(marker);
    cursor.received = received;
#endif
    barrier();
    if (!thread_number()) {
      u64 *tests = loop_states<Workers>(launch) + step[STATE] + 2;
      release((u64 *)step[READERS], 1);
      acquire((u64 *)step[READERS], ++*tests * block_count());
    }
    barrier();
    return ends;
  }
};
