/* A persistent pool of threads that runs a whole plan in one call.
 *
 * The caller walks the plan and publishes one wave of kernels at a time. Each worker has a fixed
 * share of each kernel's tiles, which keeps its reads of memory in long streams; when that is
 * done it takes tiles from the ends of the others' shares. A wave ends when its tiles are done,
 * not when every worker has arrived, so a worker that the system has put aside delays nobody.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WAVE = 6, LINE = 128, SPIN_NANOSECONDS = 1000000, SPINS_BEFORE_YIELD = 2000 };
enum { STEP_RUN, STEP_REPEAT };
enum { BAD_INDEX = 1, NO_MEMORY = 2 };

typedef void tile_function(void **buffers, const int64_t *sizes, int64_t tile, char *scratch,
                           _Atomic int32_t *error);
typedef int64_t count_function(const int64_t *sizes);

/* `words` holds a slot and an offset for each operand, then the position of each size. */
typedef struct {
  int64_t kind;
  tile_function *tile;
  count_function *count;
  int64_t waits, operands, sizes, words[];
} Run;

typedef struct {
  int64_t kind, turn, length, body_words, body[];
} Repeat;

typedef struct Pool Pool;

typedef struct {
  /* For each kernel of the wave: the next tile in the high half, the end in the low half. */
  _Alignas(LINE) _Atomic uint64_t shares[WAVE];
  _Alignas(LINE) char *scratch;
  Pool *pool;
} Worker;

struct Pool {
  _Alignas(LINE) _Atomic uint64_t wave;
  const Run *runs[WAVE];
  _Alignas(LINE) _Atomic int64_t unfinished;
  _Alignas(LINE) char *const *slots;
  int64_t *sizes;
  int64_t count, scratch_bytes;
  _Atomic int32_t error, sleepers;
  pthread_mutex_t mutex;
  pthread_cond_t woken;
  Worker workers[];
};

static inline void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void gather_sizes(const Pool *pool, const Run *run, int64_t *sizes) {
  for (int64_t i = 0; i < run->sizes; i++) sizes[i] = pool->sizes[run->words[2 * run->operands + i]];
}

static void run_tile(Pool *pool, const Run *run, int64_t tile, char *scratch) {
  void *buffers[run->operands];
  int64_t sizes[run->sizes + 1];
  for (int64_t i = 0; i < run->operands; i++)
    buffers[i] = pool->slots[run->words[2 * i]] + run->words[2 * i + 1];
  gather_sizes(pool, run, sizes);
  run->tile(buffers, sizes, tile, scratch, &pool->error);
}

/* Gives a tile, or -1. Only a claim proves that a wave is live, so nothing else is read before. */
static int64_t claim(_Atomic uint64_t *share, int is_own) {
  uint64_t seen = atomic_load_explicit(share, memory_order_relaxed);
  while (seen >> 32 < (uint32_t)seen) {
    uint64_t rest = is_own ? seen + (1ULL << 32) : seen - 1;
    if (atomic_compare_exchange_weak(share, &seen, rest)) return is_own ? seen >> 32 : (uint32_t)rest;
  }
  return -1;
}

static void work(Pool *pool, int64_t me) {
  for (int64_t step = 0; step < pool->count; step++) {
    Worker *owner = &pool->workers[(me + step) % pool->count];
    int64_t done = 0;
    for (int kernel = 0; kernel < WAVE; kernel++)
      for (int64_t tile; (tile = claim(&owner->shares[kernel], step == 0)) >= 0; done++)
        run_tile(pool, pool->runs[kernel], tile, pool->workers[me].scratch);
    if (done && atomic_fetch_sub(&pool->unfinished, done) == done) return;
  }
}

static void await_wave(Pool *pool, uint64_t seen) {
  int64_t deadline = 0;
  for (int spins = 1; atomic_load(&pool->wave) == seen; spins++) {
    relax();
    if (spins % SPINS_BEFORE_YIELD) continue;
    if (!deadline) deadline = nanoseconds() + SPIN_NANOSECONDS;
    if (nanoseconds() < deadline) {
      sched_yield();
      continue;
    }
    pthread_mutex_lock(&pool->mutex);
    pool->sleepers++;
    while (atomic_load(&pool->wave) == seen) pthread_cond_wait(&pool->woken, &pool->mutex);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->mutex);
  }
}

static void *serve(void *argument) {
  Worker *worker = argument;
  Pool *pool = worker->pool;
  for (;;) {
    uint64_t seen = atomic_load(&pool->wave);
    work(pool, worker - pool->workers);
    await_wave(pool, seen);
  }
  return NULL;
}

static void run_wave(Pool *pool, const Run *const *runs, int kernels) {
  int64_t tiles[WAVE], total = 0;
  for (int kernel = 0; kernel < kernels; kernel++) {
    int64_t sizes[runs[kernel]->sizes + 1];
    gather_sizes(pool, runs[kernel], sizes);
    total += tiles[kernel] = runs[kernel]->count(sizes);
  }
  if (total <= 1 || pool->count == 1) {
    for (int kernel = 0; kernel < kernels; kernel++)
      for (int64_t tile = 0; tile < tiles[kernel]; tile++)
        run_tile(pool, runs[kernel], tile, pool->workers[0].scratch);
    return;
  }
  memcpy(pool->runs, runs, kernels * sizeof *runs);
  atomic_store_explicit(&pool->unfinished, total, memory_order_relaxed);
  for (int kernel = 0; kernel < kernels; kernel++)
    for (int64_t i = 0; i < pool->count; i++) {
      /* Odd tiles go to a different worker for each kernel. */
      int64_t rank = (i + kernel) % pool->count, round_up = pool->count - 1;
      uint64_t first = (tiles[kernel] * rank + round_up) / pool->count;
      uint64_t end = (tiles[kernel] * (rank + 1) + round_up) / pool->count;
      atomic_store_explicit(&pool->workers[i].shares[kernel], first << 32 | end, memory_order_release);
    }
  pool->wave++;
  if (pool->sleepers) {
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->woken);
    pthread_mutex_unlock(&pool->mutex);
  }
  work(pool, 0);
  for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++)
    spins % SPINS_BEFORE_YIELD ? relax() : (void)sched_yield();
}

static void run_steps(Pool *pool, const int64_t *step, const int64_t *end) {
  const Run *runs[WAVE];
  int kernels = 0;
  while (step < end) {
    const Run *run = (const Run *)step;
    if (*step == STEP_REPEAT || run->waits || kernels == WAVE) {
      run_wave(pool, runs, kernels);
      kernels = 0;
    }
    if (*step == STEP_RUN) {
      runs[kernels++] = run;
      step = run->words + 2 * run->operands + run->sizes;
      continue;
    }
    const Repeat *repeat = (const Repeat *)step;
    step = repeat->body + repeat->body_words;
    for (int64_t turn = 0; turn < pool->sizes[repeat->length]; turn++) {
      pool->sizes[repeat->turn] = turn;
      run_steps(pool, repeat->body, step);
    }
  }
  run_wave(pool, runs, kernels);
}

/* If the system refuses a thread, the others take over its shares. */
Pool *lumora_pool(int64_t count) {
  size_t bytes = sizeof(Pool) + count * sizeof(Worker);
  Pool *pool = aligned_alloc(LINE, bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->count = count;
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->woken, NULL);
  sigset_t all, before; /* Signals are Python's to handle, on its own threads. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (int64_t i = 1; i < count; i++) {
    pthread_t thread;
    pool->workers[i].pool = pool;
    if (!pthread_create(&thread, NULL, serve, &pool->workers[i])) pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool;
}

int32_t lumora_launch(Pool *pool, const int64_t *plan, int64_t words, char *const *slots,
                      int64_t *sizes, int64_t scratch_bytes) {
  if (scratch_bytes > pool->scratch_bytes) {
    size_t bytes = (scratch_bytes + LINE - 1) / LINE * LINE;
    for (int64_t i = 0; i < pool->count; i++) {
      char *larger = aligned_alloc(LINE, bytes);
      if (!larger) return NO_MEMORY;
      free(pool->workers[i].scratch);
      pool->workers[i].scratch = memset(larger, 0, bytes);
    }
    pool->scratch_bytes = scratch_bytes;
  }
  pool->slots = slots;
  pool->sizes = sizes;
  pool->error = 0;
  run_steps(pool, plan, plan + words);
  return pool->error;
}
