/* The megakernel: it interprets the plan that encoding.py writes.
 * `KERNELS(X)` lists the kernels. With SEPARATE_KERNELS, each gets a function of its own instead.
 *
 * In the megakernel every block is resident and walks the whole plan. Tiles go round-robin,
 * so a block's share follows from the sizes alone. Each execution of a run adds `UNIT` to each of
 * its counters, however many tiles it has: a waiter needs no sizes, and nothing is ever reset.
 */
#pragma once

enum { JOIN, JUMP, ENTER, NEXT, TEST, END, FIRST_KERNEL };
enum { KIND, LENGTH, EPOCH, COUNTERS, BANDS, BAND_SIZE, WAITS, PREFETCHES, OPERANDS, HEADER };
enum { TARGET = EPOCH, TRIP_COUNT, ITERATION, STATE, AFTER };          /* In the steps that jump. */
enum { CONDITION = TARGET, READERS };                                  /* In a test. */
enum { AWAITED, AWAITED_BANDS, STEP, FIRST, LAST, WIDTH, WAIT_WORDS }; /* In a wait. */
enum { WINDOW = 2 * THREADS, RESERVED_BYTES = 8 * WINDOW + 16 * THREADS, SPAN_WORDS = 4 };
constexpr u64 UNIT = 1ULL << 32;

struct Launch {
  const u64 *plan;
  u64 *call;   /* The error word, and what changes from call to call. */
  u64 *loops;  /* For each block and loop: its iteration, and its iterations and tests so far. */
  u64 scratch; /* For each block. */
  u64 *spans;  /* If a timeline is wanted. For each block a count, and then the spans. */
  u64 loop_words, scratch_bytes, span_words;
};

/* Steps are read from shared memory, because each acquire invalidates L1. The top 16 bits of a word
 * may name a value to add to it: a word of the call or, with the top bit, of a loop's state. */
DEVICE const u64 *read_window(const Launch &launch, u64 start) {
  u64 *window = (u64 *)shared_memory();
  EACH(WINDOW / THREADS) {
    u64 word = launch.plan[start + i * THREADS + thread_number()], name = word >> 48 & 0x7fff;
    const u64 *values =
        word >> 63 ? launch.loops + block_number() * launch.loop_words : launch.call;
    window[i * THREADS + thread_number()] = word >> 48 ? (word << 16 >> 16) + values[name] : word;
  }
  barrier();
  return window;
}

/* Each warp handles one wait, and each of its threads one band of the awaited run. */
DEVICE void await(const u64 *step, i32 coordinate) {
  const i32 thread = thread_number(), band = thread % WARP;
  for (i32 i = thread / WARP; i < i32(step[WAITS]); i += THREADS / WARP) {
    const u64 *wait = step + HEADER + WAIT_WORDS * i;
    const i32 last = i32(wait[AWAITED_BANDS]) - 1, width = i32(wait[WIDTH]);
    bool is_awaited = band <= last;
    if (width) { /* A position outside all bands counts as in the nearest one. */
      i32 start = i32(wait[STEP]) * coordinate;
      is_awaited = is_awaited && (band == last || start + i32(wait[FIRST]) < (band + 1) * width) &&
                   (band == 0 || start + i32(wait[LAST]) >= band * width);
    }
    if (is_awaited)
      acquire((u64 *)wait[AWAITED] + band, (step[EPOCH] + 1) * UNIT);
  }
  barrier();
}

/* Each block prefetches its share of the weights that come next, before it waits. */
DEVICE void prefetch_weights(const u64 *step) {
  const i32 thread = thread_number();
  for (i32 i = (THREADS - 1 - thread) / WARP; i < i32(step[PREFETCHES]); i += THREADS / WARP) {
    const u64 *range = step + HEADER + WAIT_WORDS * step[WAITS] + 2 * i;
    u32 lines = u32(range[1]), share = (lines + block_count() - 1) / block_count();
    u32 first = share * block_number();
    if (first < lines)
      prefetch(range[0] + 128 * u64(first), 128 * least(share, lines - first), thread % WARP);
  }
}

DEVICE void record_time(const Launch &launch, const u64 *step, i32 field) {
  if (!launch.spans || thread_number()) return;
  u64 *own = launch.spans + block_number() * launch.span_words, *span = own + 1 + SPAN_WORDS * *own;
  if (span + SPAN_WORDS > own + launch.span_words) return;
  span[0] = step[KIND] - FIRST_KERNEL;
  span[field] = nanoseconds();
  *own += field == SPAN_WORDS - 1;
}

DEVICE const u64 *operands_of(const u64 *step) {
  return step + HEADER + WAIT_WORDS * i32(step[WAITS]) + 2 * i32(step[PREFETCHES]);
}

template <class Kernel> DEVICE void run_tile(const Launch &launch, const u64 *step, i32 tile) {
  char *scratch = (char *)(launch.scratch + block_number() * launch.scratch_bytes);
  Kernel::run(operands_of(step), tile, shared_memory() + RESERVED_BYTES, scratch, launch.call);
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

/* Where a thread is in the plan. `first_block` is the block that gets the next run's first tile. */
struct alignas(16) Cursor { u32 tile, tiles, inner; u16 at, first_block; };

DEVICE const u64 *step_at(u32 at) { return (const u64 *)shared_memory() + at; }

/* The cursor is spilled to shared memory, because a tile may need all of the registers. */
DEVICE void run_current_tile(const Launch &launch, Cursor &cursor) {
  auto spilled = [] { return (Cursor *)step_at(WINDOW) + thread_number(); };
  const u64 *step = step_at(cursor.at);
  *spilled() = cursor;
  switch (i32(step[KIND]) - FIRST_KERNEL) {
#define RUN(n) case n: run_tile<Kernel##n>(launch, step, cursor.tile); break;
    KERNELS(RUN)
  }
  asm volatile("" ::: "memory");
  cursor = *spilled();
}

/* A run with no tiles still waits and signals. */
DEVICE void run_own_tiles(const Launch &launch, Cursor &cursor) {
  const u64 *step = step_at(cursor.at);
  u32 slowest = 0;
  switch (i32(step[KIND]) - FIRST_KERNEL) {
#define COUNT(n) \
  case n: \
    slowest = Kernel##n::slowest(operands_of(step)); \
    cursor.inner = Kernel##n::inner(operands_of(step)); \
    break;
    KERNELS(COUNT)
  }
  cursor.tiles = slowest * cursor.inner;
  cursor.tile = block_number() - cursor.first_block +
                (block_number() < cursor.first_block ? block_count() : 0);
  cursor.first_block = (cursor.first_block + larger(cursor.tiles, 1U)) % block_count();
  for (; cursor.tile < larger(cursor.tiles, 1U); cursor.tile += block_count()) {
    step = step_at(cursor.at);
    const bool is_first = cursor.tile < block_count();
    const bool is_banded = step[HEADER + WIDTH] && cursor.tiles; /* Waits for bands come first. */
    if (is_first) record_time(launch, step, 1);
    if (step[WAITS] && (is_first || is_banded))
      await(step, is_banded ? cursor.tile / cursor.inner : 0);
    if (is_first) record_time(launch, step, 2);
    if (cursor.tiles) run_current_tile(launch, cursor);
    step = step_at(cursor.at);
    if (step[BANDS]) signal(step, cursor.tile, larger(cursor.tiles, 1U), larger(cursor.inner, 1U));
    if (cursor.tile + block_count() >= cursor.tiles) record_time(launch, step, 3);
  }
}

/* Whether a loop ends early. After a bad index it does, as its condition might stay true for ever.
 * All blocks must decide alike, so none goes on to overwrite either word until all have read it. */
DEVICE bool ends_early(const Launch &launch, const u64 *step) {
  const bool ends = !*(const volatile u8 *)step[CONDITION] || *(const volatile u64 *)launch.call;
  barrier();
  if (!thread_number()) {
    u64 *tests = launch.loops + block_number() * launch.loop_words + step[STATE] + 2;
    release((u64 *)step[READERS], 1);
    acquire((u64 *)step[READERS], ++*tests * block_count());
  }
  barrier();
  return ends;
}

#define SHARED_BYTES(n) Kernel##n::SHARED_BYTES + RESERVED_BYTES,
#define CHECKS(n) || Kernel##n::CHECKS
#define SHARES(n) && Kernel##n::RESIDENT > 1
/* Whether any kernel may set the error word, and each one's shared memory. */
EXPORTED const i32 lumora_facts[] = {false KERNELS(CHECKS), KERNELS(SHARED_BYTES)};

#ifdef SEPARATE_KERNELS
#define SEPARATE(n) \
  ENTRY(Kernel##n::RESIDENT) lumora_kernel##n(const Launch launch, u64 start) { \
    const u64 *step = read_window(launch, start); \
    prefetch_weights(step); \
    const i32 tiles = Kernel##n::slowest(operands_of(step)) * Kernel##n::inner(operands_of(step)); \
    for (i32 tile = block_number(); tile < tiles; tile += block_count()) \
      run_tile<Kernel##n>(launch, step, tile); \
  }
KERNELS(SEPARATE)
#else
ENTRY(true KERNELS(SHARES) ? 2 : 1) lumora_megakernel(const Launch launch, u64 start) {
  read_window(launch, start);
  for (Cursor cursor = {};;) {
    const u64 *step = step_at(cursor.at);
    const i32 kind = i32(step[KIND]);
    if (kind == END) return;
    if (kind >= FIRST_KERNEL) {
      prefetch_weights(step);
      run_own_tiles(launch, cursor);
    } else if (kind == JOIN) {
      await(step, 0);
    } else if (kind == TEST) {
      const u64 after = step[AFTER];
      if (ends_early(launch, step)) {
        read_window(launch, after);
        cursor.at = 0;
        continue;
      }
    } else {
      u64 *state = launch.loops + block_number() * launch.loop_words + step[STATE];
      if (kind == ENTER && !thread_number()) state[0] = 0;
      if (kind == NEXT && !thread_number()) state[0]++, state[1]++;
      const bool repeats = kind == JUMP || step[ITERATION] + (kind == NEXT) < step[TRIP_COUNT];
      const u64 target = step[repeats ? TARGET : AFTER];
      barrier();
      read_window(launch, target);
      cursor.at = 0;
      continue;
    }
    cursor.at += step_at(cursor.at)[LENGTH];
  }
}
#endif
