/* Reads the plan that encoding.py writes. A block's workers walk it, and so does its producer.
 *
 * A `Role` is one of those two. It has `COUNT` threads, which `meet`, and its own `window`.
 */
#pragma once

enum { JOIN, JUMP, ENTER, NEXT, TEST, END, FIRST_KERNEL };
enum { KIND, LENGTH, EPOCH, COUNTERS, BANDS, BAND_SIZE, WAITS, PREFETCHES, OPERANDS, HEADER };
enum { TARGET = EPOCH, TRIP_COUNT, ITERATION, STATE, AFTER };          /* In the steps that jump. */
enum { CONDITION = TARGET, READERS };                                  /* In a test. */
enum { AWAITED, AWAITED_BANDS, STEP, FIRST, LAST, WIDTH, WAIT_WORDS }; /* In a wait. */
enum { SPAN_WORDS = 4, CALL_WORDS = 12 };
constexpr u64 UNIT = 1ULL << 32;

struct Launch {
  const u64 *plan;
  u64 *call;       /* The error word, and what changes from call to call. */
  u64 *loops;      /* By block, role and loop: its iteration, and its total iterations and tests. */
  u64 scratch;     /* For each block. */
  TensorMap *maps; /* For each block. */
  u64 *spans;      /* If a timeline is wanted. For each block a count, and then the spans. */
  u64 loop_words, scratch_bytes, span_words, max_in_flight;
  u64 has_call_words, call_words[CALL_WORDS]; /* If they are this few, they need no upload. */
};

/* Where a thread is in the plan. `first_block` is the block that gets the next run's first tile. */
struct alignas(16) Cursor {
  u32 tile, tiles, inner;
  u32 at : 9, first_block : 16;
  u32 received : 7; /* Transfers from the ring. The lowest bits are enough. */
};

template <class Role> DEVICE u64 *loop_states(const Launch &launch) {
  return launch.loops + (2 * block_number() + Role::NUMBER) * launch.loop_words;
}

/* Steps are read from shared memory, because each acquire invalidates L1. The top 16 bits of a word
 * may name a value to add to it: a word of the call or, with the top bit, of a loop's state. */
template <class Role> DEVICE const u64 *read_window(const Launch &launch, u64 start) {
  UNROLL(2) for (i32 at = Role::thread(), i = 0; i < WINDOW / Role::COUNT; i++, at += Role::COUNT) {
    const u64 word = launch.plan[start + at], name = word >> 48 & 0x7fff;
    u64 value = 0;
    if (word >> 63) value = loop_states<Role>(launch)[name];
    else if (name && !launch.has_call_words) value = launch.call[name];
    else EACH(CALL_WORDS) value = name && name == i ? launch.call_words[i] : value;
    Role::window()[at] = (word << 16 >> 16) + value;
  }
  Role::meet();
  return Role::window();
}

/* Each warp handles one wait, and each of its threads one band of the awaited run. */
template <class Role> DEVICE void await(const u64 *step, i32 coordinate) {
  const i32 thread = Role::thread(), band = thread % WARP;
  for (i32 i = thread / WARP; i < i32(step[WAITS]); i += Role::COUNT / WARP) {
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
  Role::meet();
}

/* A block's first tile of a run waits. Later ones wait only on bands, which are listed first. */
template <class Role> DEVICE void await_operands(const u64 *step, const Cursor &cursor) {
  const bool is_banded = step[HEADER + WIDTH] && cursor.tiles;
  if (step[WAITS] && (cursor.tile < block_count() || is_banded))
    await<Role>(step, is_banded ? cursor.tile / cursor.inner : 0);
}

/* Each block prefetches its share of the weights that come next into L2. */
template <class Role> DEVICE void prefetch_weights(const u64 *step) {
  const i32 thread = Role::thread(), last_warp_first = (Role::COUNT - 1 - thread) / WARP;
  for (i32 i = last_warp_first; i < i32(step[PREFETCHES]); i += Role::COUNT / WARP) {
    const u64 *range = step + HEADER + WAIT_WORDS * step[WAITS] + 2 * i;
    u32 lines = u32(range[1]), share = (lines + block_count() - 1) / block_count();
    u32 first = share * block_number();
    if (first < lines)
      prefetch(range[0] + 128 * u64(first), 128 * least(share, lines - first), thread % WARP);
  }
}

DEVICE i32 kernel_of(const u64 *step) { return uniform(step[KIND]) - FIRST_KERNEL; }

DEVICE const u64 *operands_of(const u64 *step) {
  return step + HEADER + WAIT_WORDS * i32(step[WAITS]) + 2 * i32(step[PREFETCHES]);
}

/* Counts the tiles of a run, and finds this block's first. Tiles go round-robin, so a block's share
 * follows from the sizes alone. A run with no tiles counts as one, which waits and signals. */
DEVICE void deal_tiles(const u64 *step, Cursor &cursor) {
  u32 slowest = 0;
  switch (kernel_of(step)) {
#define COUNT(n) \
  case n: \
    slowest = Kernel##n::slowest(operands_of(step)); \
    cursor.inner = Kernel##n::inner(operands_of(step)); \
    break;
    KERNELS(COUNT)
  }
  cursor.tiles = uniform(slowest * cursor.inner);
  cursor.tile = block_number() - cursor.first_block +
                (block_number() < cursor.first_block ? block_count() : 0);
  cursor.first_block = (cursor.first_block + larger(cursor.tiles, 1U)) % block_count();
}

template <class Role> DEVICE void walk_plan(const Launch &launch, u64 start, Role &role) {
  read_window<Role>(launch, start);
  for (Cursor cursor = {};;) {
    const u64 *step = Role::window() + cursor.at;
    const i32 kind = uniform(step[KIND]);
    if (kind == END) return;
    if (kind >= FIRST_KERNEL) {
      role.run(launch, cursor);
    } else if (kind == JOIN) {
      role.join(step);
    } else if (kind == TEST) {
      const u64 after = step[AFTER];
      if (uniform(role.ends_early(launch, cursor))) {
        read_window<Role>(launch, after);
        cursor.at = 0;
        continue;
      }
    } else {
      u64 *state = loop_states<Role>(launch) + step[STATE];
      if (kind == ENTER && !Role::thread()) state[0] = 0;
      if (kind == NEXT && !Role::thread()) state[0]++, state[1]++;
      const bool repeats = kind == JUMP || step[ITERATION] + (kind == NEXT) < step[TRIP_COUNT];
      const u64 target = step[repeats ? TARGET : AFTER];
      Role::meet();
      read_window<Role>(launch, target);
      cursor.at = 0;
      continue;
    }
    cursor.at += uniform(Role::window()[cursor.at + LENGTH]);
  }
}
