/* Runs a grid on one host thread. Each GPU thread is a fiber, which runs until it has to wait.
 *
 * The next fiber is drawn at random, from a block that runs for a random time slice, so that blocks
 * drift far apart. Asynchronous work is done as late as is allowed, and until then its target
 * holds NaN. This shows missing barriers and waits. It cannot show a weak order of memory.
 */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <vector>

#include "emulator.h"
#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace {

enum { STACK_BYTES = 256 << 10, POISON = 0xff, MAX_THREADS = THREADS + PRODUCER_THREADS };
struct Parameters { u64 words[23]; };
typedef void Entry(Parameters, u64);

#ifdef __x86_64__
/* ucontext makes a system call at each switch. */
typedef void *Context;
__attribute__((naked)) void switch_to(Context *, Context *) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
void prepare(Context *context, char *stack, void start()) {
  void **top = (void **)(stack + STACK_BYTES) - 2;
  *top = (void *)start;
  *context = top - 6;
}
#else
typedef ucontext_t Context;
void switch_to(Context *from, Context *to) { swapcontext(from, to); }
void prepare(Context *context, char *stack, void start()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = STACK_BYTES;
  makecontext(context, start, 0);
}
#endif

/* Work that has been started, in the groups in which it was committed. */
template <class Work> struct Queue {
  std::vector<Work> works;
  std::vector<size_t> ends;

  void commit() { ends.push_back(works.size()); }
  void finish(size_t running, void complete(const Work &)) {
    if (ends.size() <= running) return;
    size_t count = ends[ends.size() - running - 1];
    for (size_t i = 0; i < count; i++) complete(works[i]);
    works.erase(works.begin(), works.begin() + count);
    ends.erase(ends.begin(), ends.end() - running);
    for (size_t &end : ends) end -= count;
  }
};

struct Copy { void *to; const void *source; i32 bytes; };
struct Block;

struct Fiber {
  Context context;
  Block *block;
  i32 number, meetings;
  Queue<Copy> copies;
  Queue<GroupProduct> products;
};

struct Warp {
  std::vector<Fiber *> waiting;
  Offer offers[2][64]; /* The quickest thread can be one meeting ahead of the slowest. */
};

/* A bulk copy reads as early as is allowed, and writes as late. */
struct Delivery { void *to; std::vector<char> bytes; };

struct PhasedBarrier {
  u32 arrivals, missing, phase;
  i64 missing_bytes;
  std::vector<Delivery> under_way, complete;
  std::vector<Fiber *> waiting;
};

struct NumberedBarrier {
  i32 arrived;
  std::vector<Fiber *> waiting;
};

struct Block {
  i32 number;
  char *shared;
  Fiber fibers[MAX_THREADS];
  Warp warps[MAX_THREADS / WARP];
  std::vector<Fiber *> ready;
  NumberedBarrier numbered[16];
  std::map<u64 *, PhasedBarrier> phased;
};

struct Poll { Fiber *fiber; const u64 *counter; u64 least; };

struct Grid {
  Entry *entry;
  Parameters parameters;
  u64 start, switches;
  Context scheduler;
  Fiber *current;
  std::deque<Block> blocks;
  std::vector<Poll> polls;
  size_t unfinished;
  const char *fault;
} *grid;

void pause() { switch_to(&grid->current->context, &grid->scheduler); }

void wake(std::vector<Fiber *> &waiting) {
  std::vector<Fiber *> &ready = grid->current->block->ready;
  ready.insert(ready.end(), waiting.begin(), waiting.end());
  waiting.clear();
}

void meet(std::vector<Fiber *> &waiting, size_t count) {
  waiting.push_back(grid->current);
  if (waiting.size() == count) wake(waiting);
  pause();
}

PhasedBarrier &phased_barrier(u64 *at) {
  auto found = grid->current->block->phased.find(at);
  if (found == grid->current->block->phased.end()) fault("a barrier is used before it is set up");
  return found->second;
}

void end_phase_if_complete(PhasedBarrier &barrier) {
  if (barrier.missing || barrier.missing_bytes) return;
  barrier.missing = barrier.arrivals, barrier.phase++;
  barrier.complete = std::move(barrier.under_way);
  barrier.under_way.clear();
  wake(barrier.waiting);
}

void start_bulk_copy(void *to, std::vector<char> bytes, u64 *landed) {
  PhasedBarrier &barrier = phased_barrier(landed);
  if ((barrier.missing_bytes -= bytes.size()) < 0) fault("a barrier gets more bytes than expected");
  memset(to, POISON, bytes.size());
  barrier.under_way.push_back({to, std::move(bytes)});
  end_phase_if_complete(barrier);
}

void run_fiber() {
  grid->entry(grid->parameters, grid->start);
  if (grid->current->products.works.size()) fault("a thread ends before its product does");
  grid->unfinished--;
  pause();
}

/* An element of the matrix that a descriptor names. `line` counts its rows or columns. */
f32 described(u64 descriptor, bool is_flipped, i32 line, i32 depth, bool is_bfloat) {
  u32 start = (descriptor & 0x3fff) << 4, panel = (descriptor >> 16 & 0x3fff) << 4;
  u32 eight = (descriptor >> 32 & 0x3fff) << 4, row = is_flipped ? depth : line;
  u32 at = start + row / 8 * eight + row % 8 * 128;
  at += is_flipped ? line / 64 * panel + line % 64 * 2 : depth * 2;
  return half_value(*(u16 *)(shared_memory() + (at ^ (at >> 3 & 0x70))), is_bfloat);
}

/* A row or a column of half floats, as a tensor core sees them. */
struct Factors {
  f64 values[16];
  i16 exponents[16];
  bool is_finite;
};

enum { ZERO_EXPONENT = -1000 }; /* So low that a product with zero is never the largest. */

/* A subnormal has the least exponent of its type. */
i32 exponent_of(f32 x, i32 least) {
  return x == 0 ? ZERO_EXPONENT : std::max(i32(same_bits<u32>(x) >> 23 & 0xff) - 127, least);
}

Factors factors_of(bool is_bfloat, auto element) {
  Factors factors;
  factors.is_finite = true;
  EACH(16) {
    const f32 x = element(i);
    factors.values[i] = x;
    factors.exponents[i] = exponent_of(x, is_bfloat ? -126 : -14);
    factors.is_finite &= __builtin_isfinite(x);
  }
  return factors;
}

f64 power_of_two(i32 exponent) { return same_bits<f64>(u64(1023 + exponent) << 52); }

f32 round_towards_zero(f64 x) {
  const f32 nearest = x;
  const bool has_grown = __builtin_fabs(nearest) > __builtin_fabs(x) && __builtin_fabs(x) < 0x1p128;
  return same_bits<f32>(same_bits<u32>(nearest) - has_grown);
}

/* PTX leaves this rounding unspecified, so it follows measurements of an H100: see docs/gpu.md.
 * The products are exact and not normalised. Each term is cut to 25 bits below the largest
 * exponent among them, the cut terms add exactly, and their sum is rounded towards zero. */
f32 tensor_core_sum(f32 total, const Factors &left, const Factors &right) {
  if (!left.is_finite || !right.is_finite || !__builtin_isfinite(total)) {
    f64 special = total;
    EACH(16) special += left.values[i] * right.values[i];
    return special;
  }
  i16 largest = exponent_of(total, -126);
  EACH(16) largest = std::max<i16>(largest, left.exponents[i] + right.exponents[i]);
  if (largest < ZERO_EXPONENT / 2) return 0;
  const f64 to_units = power_of_two(25 - largest);
  i64 units = i32(total * to_units);
  EACH(16) units += i32(left.values[i] * right.values[i] * to_units);
  return round_towards_zero(units * power_of_two(largest - 25));
}

void multiply(const GroupProduct &p) {
  const i32 thread = thread_number(), row = thread % 128 / WARP * 16 + thread % WARP / 4;
  auto own_row = [&](i32 half) {
    return factors_of(p.is_bfloat, [&](i32 depth) {
      return p.left ? described(p.left, p.flips_left, row + half * 8, depth, p.is_bfloat)
                    : half_value(p.rows[half][depth], p.is_bfloat);
    });
  };
  const Factors left[] = {own_row(0), own_row(1)};
  for (i32 own = 0; own < p.columns / 4; own++) {
    const i32 column = own / 2 * 8 + thread % 4 * 2 + own % 2;
    const Factors right = factors_of(p.is_bfloat, [&](i32 depth) {
      return described(p.right, p.flips_right, column, depth, p.is_bfloat);
    });
    EACH(2) {
      f32 &total = p.totals[own * p.column_step + i * p.row_step];
      total = tensor_core_sum(p.is_fresh ? 0 : total, left[i], right);
    }
  }
}

const char *describe_deadlock() {
  static char message[160];
  size_t at_barrier = 0;
  for (Block &block : grid->blocks) {
    for (NumberedBarrier &barrier : block.numbered) at_barrier += barrier.waiting.size();
    for (auto &[_, barrier] : block.phased) at_barrier += barrier.waiting.size();
  }
  snprintf(message, sizeof message,
           "deadlock: %zu threads wait for a counter, %zu at a barrier, and %zu for their warps",
           grid->polls.size(), at_barrier, grid->unfinished - at_barrier - grid->polls.size());
  return message;
}

const char *schedule(u64 seed) {
  std::mt19937_64 random(seed);
  while (grid->unfinished) {
    std::vector<Block *> awake;
    for (Block &block : grid->blocks)
      if (block.ready.size()) awake.push_back(&block);
    if (awake.empty()) return describe_deadlock();
    std::vector<Fiber *> &ready = awake[random() % awake.size()]->ready;
    for (u64 time_slice = 1ULL << random() % 18; time_slice && ready.size(); time_slice--, grid->switches++) {
      std::swap(ready[random() % ready.size()], ready.back());
      grid->current = ready.back();
      ready.pop_back();
      switch_to(&grid->scheduler, &grid->current->context);
      if (grid->fault) return grid->fault;
    }
  }
  return nullptr;
}

}  // namespace

inline namespace lumora_emulator {

i32 thread_number() { return grid->current->number; }
i32 block_number() { return grid->current->block->number; }
i32 block_count() { return grid->blocks.size(); }
char *shared_memory() { return grid->current->block->shared; }
u64 nanoseconds() { return grid->switches; }
void barrier() { wait_at(ALL_WORKERS, THREADS); }

void arrive_at(i32 number, i32 threads) {
  NumberedBarrier &barrier = grid->current->block->numbered[number];
  if (++barrier.arrived < threads) return;
  barrier.arrived = 0;
  wake(barrier.waiting);
}

void wait_at(i32 number, i32 threads) {
  grid->current->block->numbered[number].waiting.push_back(grid->current);
  arrive_at(number, threads);
  pause();
}

void init_phases(u64 *at, u32 arrivals) {
  grid->current->block->phased[aligned(at, 8)] = {arrivals, arrivals};
}

void arrive_expecting(u64 *at, u32 bytes) {
  PhasedBarrier &barrier = phased_barrier(at);
  if (!barrier.missing--) fault("too many threads arrive at a barrier");
  barrier.missing_bytes += bytes;
  end_phase_if_complete(barrier);
}

void await_phase(u64 *at, u32 parity) {
  PhasedBarrier &barrier = phased_barrier(at);
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(grid->current);
    pause();
  }
  for (Delivery &copy : barrier.complete) memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
  barrier.complete.clear();
}

void copy_bytes(void *to, const void *source, u32 bytes, u64 *landed) {
  if (bytes % 16 || !bytes) fault("a bulk copy is empty, or not of whole vectors");
  const char *first = aligned((const char *)source, 16);
  start_bulk_copy(aligned(to, 16), {first, first + bytes}, landed);
}

void copy_box(void *to, const TensorMap *map, Vec<i32, TENSOR_RANK> origin, u64 *landed) {
  const Tensor &tensor = *(const Tensor *)map;
  if (origin[0] % 8) fault("a box is misaligned");
  std::vector<char> bytes(2 * PANEL_WIDTH * tensor.box_rows);
  for (u32 element = 0; element < PANEL_WIDTH * tensor.box_rows; element++) {
    const u32 at[] = {origin[0] + element % PANEL_WIDTH, u32(origin[1]),
                      origin[2] + element / PANEL_WIDTH, u32(origin[3])};
    u64 offset = 0;
    bool is_inside = true;
    for (i32 i = TENSOR_RANK; i--;) {
      is_inside &= at[i] < tensor.sizes[i];
      offset = offset * tensor.sizes[i] + at[i];
    }
    if (is_inside) ((u16 *)bytes.data())[element ^ (element >> 3 & 0x38)] = tensor.address[offset];
  }
  start_bulk_copy(aligned(to, 1024), std::move(bytes), landed);
}

void fault(const char *message) {
  grid->fault = message;
  for (;;) pause();
}

const Offer *meet_warp(Offer own, i32 width) {
  Warp &warp = grid->current->block->warps[thread_number() / width];
  Offer *offers = warp.offers[grid->current->meetings++ % 2];
  offers[thread_number() % width] = own;
  meet(warp.waiting, width);
  return offers;
}

void acquire(const u64 *counter, u64 least) {
  if (i64(*counter - least) >= 0) return;
  grid->polls.push_back({grid->current, counter, least});
  pause();
}

void release(u64 *counter, u64 amount) {
  *counter += amount;
  std::erase_if(grid->polls, [](Poll poll) {
    bool is_met = i64(*poll.counter - poll.least) >= 0;
    if (is_met) poll.fiber->block->ready.push_back(poll.fiber);
    return is_met;
  });
}

void start_copy(void *to, const void *source, i32 bytes) {
  memset(to, POISON, bytes);
  grid->current->copies.works.push_back({to, source, bytes});
}
void commit_copies() { grid->current->copies.commit(); }
void finish_copies(i32 running) {
  grid->current->copies.finish(running, [](const Copy &copy) {
    copy.source ? memcpy(copy.to, copy.source, copy.bytes) : memset(copy.to, 0, copy.bytes);
  });
}

void multiply_fragments(f32 *const *totals, const Offer *offers, bool is_bfloat) {
  const i32 row = thread_number() % WARP / 4, column = thread_number() % 4 * 2;
  auto line = [&](i32 number, i32 word) {
    return factors_of(is_bfloat, [&](i32 depth) {
      return half_value(fragment_element(offers + 4 * number, word, depth), is_bfloat);
    });
  };
  const Factors left[] = {line(row, 0), line(row, 1)};
  const Factors right[] = {line(column, 2), line(column + 1, 2)};
  EACH(4) *totals[i] = tensor_core_sum(*totals[i], left[i / 2], right[i % 2]);
}

void start_product(const GroupProduct *product) {
  grid->current->products.works.push_back(*product);
}
void commit_products() { grid->current->products.commit(); }
void finish_products(i32 running) { grid->current->products.finish(running, multiply); }

}  // namespace lumora_emulator

/* Returns null, or an error message. One launch runs at a time. */
extern "C" const char *lumora_emulate(Entry *entry, const Parameters *parameters, u64 start,
                                      u64 blocks, u64 threads, u64 shared_bytes, u64 seed) {
  const size_t shared_room = (shared_bytes + 4095) / 4096 * 4096;
  const size_t each = shared_room + threads * size_t(STACK_BYTES);
  static char *memory;
  static size_t mapped;
  if (mapped < blocks * each) {
    munmap(memory, mapped);
    const int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
    memory = (char *)mmap(0, blocks * each, PROT_READ | PROT_WRITE, flags, -1, 0);
    mapped = memory == MAP_FAILED ? 0 : blocks * each;
    if (!mapped) return "there is no memory for the threads' stacks";
  }
  Grid own = {entry, *parameters, start};
  own.blocks.resize(blocks);
  own.unfinished = blocks * threads;
  grid = &own;
  char *const shared = memory + blocks * threads * STACK_BYTES;
  for (size_t number = 0; number < blocks; number++) {
    Block &block = own.blocks[number];
    block.number = number;
    block.shared = (char *)memset(shared + number * shared_room, POISON, shared_room);
    EACH(threads) {
      Fiber &fiber = block.fibers[i];
      fiber.block = &block;
      fiber.number = i;
      prepare(&fiber.context, memory + (number * threads + i) * STACK_BYTES, run_fiber);
      block.ready.push_back(&fiber);
    }
  }
  return schedule(seed);
}
