/* A persistent work-stealing thread pool that runs a whole plan in one call.
 *
 * The calling thread walks the plan's loops. It publishes each straight-line sequence of kernel
 * runs as a task graph, with counters of unfinished tiles. Each worker has a fixed share of every
 * run, and goes through its shares in order, which keeps its reads in long streams. While its next
 * tile is not ready, it steals tiles from the ends of other workers' shares of earlier runs.
 *
 * Only a tile that is ready is claimed, and a sequence ends when its tiles are done. So a worker
 * that the system has descheduled delays nobody, unless it is in the middle of a tile. It may wake
 * after the call has ended, so a graph has copies of everything that is read without a claim, and
 * is not reused until every worker has left it.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "idling.h"
#include "steps.h"

enum { LINE = 64, LINE_PAIR = 2 * LINE }; /* Processors fetch lines in pairs. */
enum { PAGE = 4096, HUGE_PAGE = 2 << 20 };
enum { BAD_INDEX = 1, NO_MEMORY = 2 };
enum { EXHAUSTED = -1, NOT_READY = -2 };
enum { STEAL_INTERVAL = 32 }; /* Spins between attempts to steal, each of which slows the victim. */
/* An idle worker prefetches this much of each coming run, and checks for work between steps. */
enum { FETCH_BYTES = 64 << 10, FETCH_AT_ONCE = 4 * LINE, FETCH_RUNS_AHEAD = 4 };
/* See `run_loop`. Sharing an iteration among workers costs about BRIEF_NANOSECONDS. */
enum { TRIAL_INTERVAL = 128, TRIAL_NANOSECONDS = 20000, BRIEF_NANOSECONDS = 2000 };

typedef struct {
  _Alignas(LINE) _Atomic int64_t unfinished;
} Counter;

/* A kernel run at this call's sizes. An empty one gets one tile that only waits, because later
 * runs rely on its dependencies. A band is a range of tiles with a counter of its own. */
typedef struct {
  const Run *run;
  Counter *whole, *band;
  int64_t tiles, is_empty, per_coordinate, per_band, bands;
} Job;

typedef struct {
  int64_t runs, stride;
  Job *jobs;
  /* By worker, then run: tiles taken from the share's start (high half) and from its end. */
  _Atomic uint64_t *claims;
  char *memory;
  size_t bytes;
} TaskGraph;

typedef struct { int64_t kernel, start, end; } Span;
typedef struct { int64_t first, end; } Share;
typedef struct Pool Pool;

typedef struct {
  _Alignas(LINE_PAIR) TaskGraph *_Atomic graph;
  _Alignas(LINE_PAIR) char *scratch;
  int64_t number, spans;
  Pool *pool;
  pthread_t thread;
  bool is_started;
} Worker;

struct Pool {
  _Alignas(LINE_PAIR) TaskGraph *_Atomic current;
  _Alignas(LINE_PAIR) Event event;
  _Alignas(LINE_PAIR) char *const *slots;
  int64_t *sizes;
  Span *spans;
  int64_t count, scratch_bytes, max_spans;
  TaskGraph *graphs; /* One more than the workers, so that one is always free. */
  _Atomic int32_t error;
  Worker workers[];
};

static int64_t clamp(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

static size_t padded(size_t bytes) { return (bytes + LINE_PAIR - 1) / LINE_PAIR * LINE_PAIR; }

static void gather_sizes(const Pool *pool, const Run *run, int64_t *sizes) {
  for (int64_t i = 0; i < run->sizes; i++) sizes[i] = pool->sizes[sizes_of(run)[i]];
}

static void gather_buffers(const Pool *pool, const Run *run, void **buffers) {
  const Operand *operands = operands_of(run);
  for (int64_t i = 0; i < run->operands; i++)
    buffers[i] = pool->slots[operands[i].slot] + operands[i].offset;
}

static int64_t count_tiles(const Pool *pool, const Run *run, int64_t *slowest) {
  int64_t sizes[run->sizes + 1];
  gather_sizes(pool, run, sizes);
  return run->count(sizes, slowest);
}

static Span *open_span(Worker *me, const Run *run) {
  const Pool *pool = me->pool;
  if (!pool->spans || me->spans == pool->max_spans) return NULL;
  Span *span = &pool->spans[me->number * pool->max_spans + me->spans++];
  *span = (Span){run->kernel, nanoseconds(), 0};
  return span;
}

/* Leftover tiles go to a different worker for each run of a wave. */
static Share share_of(const Job *job, int64_t worker, int64_t count) {
  int64_t rank = (worker + job->run->place) % count, before = job->tiles * rank + count - 1;
  return (Share){before / count, (before + job->tiles) / count};
}

static bool is_ready(const Job *job, int64_t tile) {
  for (const Wait *wait = job->run->wait; wait < job->run->wait + job->run->waits; wait++) {
    const Job *earlier = job - wait->back;
    if (!earlier->whole->unfinished) continue;
    if (!wait->width || !earlier->bands) return false;
    int64_t at = wait->step * (tile / job->per_coordinate);
    int64_t first = clamp((at + wait->first) / wait->width, 0, earlier->bands - 1);
    int64_t last = clamp((at + wait->last) / wait->width, 0, earlier->bands - 1);
    for (int64_t band = last; band >= first; band--)
      if (earlier->band[band].unfinished) return false;
  }
  return true;
}

/* Claims a tile that is ready: the first of an own share, or the last of another. Otherwise it
 * gives EXHAUSTED or NOT_READY. */
static int64_t claim(const Job *job, Share share, _Atomic uint64_t *claims, bool is_own) {
  uint64_t seen = atomic_load_explicit(claims, memory_order_relaxed);
  for (;;) {
    int64_t first = share.first + (seen >> 32), end = share.end - (uint32_t)seen;
    if (first >= end) return EXHAUSTED;
    int64_t tile = is_own ? first : end - 1;
    if (!is_ready(job, tile)) return NOT_READY;
    uint64_t more = seen + (is_own ? 1ULL << 32 : 1);
    if (atomic_compare_exchange_weak_explicit(claims, &seen, more, memory_order_relaxed,
                                              memory_order_relaxed))
      return tile;
  }
}

static void finish(Pool *pool, Counter *counter, int64_t tiles) {
  if (atomic_fetch_sub(&counter->unfinished, tiles) == tiles) notify_all(&pool->event);
}

/* Runs the claimed `tile`, and those of its share that can follow at once. */
static void run_tiles(Worker *me, const Job *job, int64_t tile, Share share,
                      _Atomic uint64_t *claims, bool is_own) {
  Pool *pool = me->pool;
  const Run *run = job->run;
  void *buffers[run->operands];
  int64_t sizes[run->sizes + 1], done = 0, counted = 0;
  gather_buffers(pool, run, buffers);
  gather_sizes(pool, run, sizes);
  Span *span = open_span(me, run);
  while (tile >= 0) {
    if (!job->is_empty) run->tile(buffers, sizes, tile, me->scratch, &pool->error);
    done++;
    int64_t next = claim(job, share, claims, is_own);
    /* A band's counter is updated once for a series of tiles: it cannot end before they do. */
    if (job->bands && (next < 0 || next / job->per_band != tile / job->per_band)) {
      finish(pool, &job->band[tile / job->per_band], done - counted);
      counted = done;
    }
    tile = next;
  }
  if (span) span->end = nanoseconds();
  finish(pool, job->whole, done);
}

/* Runs what is ready of `owner`'s share of a run. Gives a negative reason if nothing is. */
static int64_t run_share(Worker *me, const TaskGraph *graph, int64_t run, int64_t owner) {
  const Job *job = &graph->jobs[run];
  Share share = share_of(job, owner, me->pool->count);
  if (share.first == share.end) return EXHAUSTED;
  _Atomic uint64_t *claims = &graph->claims[owner * graph->stride + run];
  int64_t tile = claim(job, share, claims, owner == me->number);
  if (tile >= 0) run_tiles(me, job, tile, share, claims, owner == me->number);
  return tile;
}

typedef struct { int64_t run, bytes; } Prefetched;

/* Prefetches a little more of this worker's next weights, from the `own` run on. */
static void prefetch(const Worker *me, const TaskGraph *graph, int64_t own, Prefetched *fetched) {
  if (fetched->run < own) *fetched = (Prefetched){own, 0};
  if (fetched->run >= graph->runs || fetched->run > own + FETCH_RUNS_AHEAD) return;
  const Job *job = &graph->jobs[fetched->run];
  Share share = share_of(job, me->number, me->pool->count);
  bool is_left = false;
  for (int64_t i = 0; i < job->run->streams; i++) {
    /* A guess, which is right where the tiles go through the weight once, in order. */
    Stream stream = streams_of(job->run)[i];
    int64_t per_tile = stream.bytes / job->tiles, start = share.first * per_tile + fetched->bytes;
    if (start >= share.end * per_tile) continue;
    for (int64_t at = start; at < start + FETCH_AT_ONCE; at += LINE)
      __builtin_prefetch((const char *)stream.address + at, 0, 2);
    is_left = true;
  }
  fetched->bytes += FETCH_AT_ONCE;
  if (!is_left || fetched->bytes >= FETCH_BYTES) *fetched = (Prefetched){fetched->run + 1, 0};
}

static Event *event_of(Worker *me) { return me->number ? &me->pool->event : NULL; }

/* Returns when every tile is claimed. The earliest unclaimed one always becomes ready. */
static void work(Worker *me, const TaskGraph *graph) {
  const int64_t count = me->pool->count;
  int64_t own = 0, steal_from = 0, neighbour = 1;
  Prefetched fetched = {0};
  Backoff idle = {0};
  while (steal_from < graph->runs) {
    int64_t found = own < graph->runs ? run_share(me, graph, own, me->number) : NOT_READY;
    if (found == EXHAUSTED) {
      own++;
      continue;
    }
    while (found < 0 && steal_from < own && idle.spins % STEAL_INTERVAL == 0) {
      found = run_share(me, graph, steal_from, (me->number + neighbour) % count);
      if (found == NOT_READY) break;
      if (found == EXHAUSTED && ++neighbour == count) {
        neighbour = 1;
        steal_from++;
      }
    }
    if (found >= 0) {
      idle = (Backoff){0};
    } else if (steal_from < graph->runs) {
      prefetch(me, graph, own, &fetched);
      back_off(&idle, event_of(me));
    }
  }
}

static TaskGraph shutdown_graph; /* A worker that is given this one exits. */

static void *worker_main(void *argument) {
  Worker *me = argument;
  Pool *pool = me->pool;
  for (TaskGraph *graph = NULL;;) {
    for (Backoff idle = {0}; pool->current == graph;) back_off(&idle, &pool->event);
    /* A hazard pointer: if it is still current after this store, the caller sees it in use. */
    do me->graph = graph = pool->current;
    while (pool->current != graph);
    if (graph == &shutdown_graph) return NULL;
    work(me, graph);
  }
}

static TaskGraph *unused_graph(Pool *pool) {
  for (TaskGraph *graph = pool->graphs;; graph++) {
    bool is_used = graph == pool->current;
    for (int64_t i = 1; i < pool->count && !is_used; i++) is_used = pool->workers[i].graph == graph;
    if (!is_used) return graph;
  }
}

/* Writes only if something differs, so that unchanged data stays in the other workers' caches. */
static void copy_if_changed(void *to, const void *from, size_t bytes) {
  if (memcmp(to, from, bytes)) memcpy(to, from, bytes);
}

static Job make_job(const Pool *pool, const Run *run, Counter *counters) {
  int64_t slowest, tiles = count_tiles(pool, run, &slowest);
  Job job = {run, counters, counters + 1, tiles, .is_empty = tiles <= 0};
  if (job.is_empty) job.tiles = slowest = 1;
  job.per_coordinate = job.tiles / slowest;
  job.per_band = job.per_coordinate * run->band_size;
  job.bands = run->band_size ? (slowest + run->band_size - 1) / run->band_size : 0;
  atomic_store_explicit(&job.whole->unfinished, job.tiles, memory_order_relaxed);
  for (int64_t band = 0; band < job.bands; band++) {
    int64_t in_band = clamp(job.tiles - band * job.per_band, 0, job.per_band);
    atomic_store_explicit(&job.band[band].unfinished, in_band, memory_order_relaxed);
  }
  return job;
}

/* Lays a sequence out in the graph's memory, and resets its counters. False if out of memory. */
static bool build_graph(Pool *pool, TaskGraph *graph, const Step *sequence) {
  size_t row = padded(sequence->runs * sizeof(uint64_t)), words = sequence->body_words * 8;
  size_t jobs_at = pool->count * row, runs_at = jobs_at + padded(sequence->runs * sizeof(Job));
  size_t counters_at = runs_at + padded(words);
  size_t bytes = counters_at + padded(sequence->counters * sizeof(Counter));
  if (bytes > graph->bytes) {
    char *larger = aligned_alloc(LINE_PAIR, bytes);
    if (!larger) return false;
    free(graph->memory);
    graph->memory = memset(larger, 0, bytes);
    graph->bytes = bytes;
  }
  char *memory = graph->memory;
  TaskGraph fresh = {sequence->runs, row / sizeof(uint64_t), (Job *)(memory + jobs_at),
                     (void *)memory, memory, graph->bytes};
  copy_if_changed(graph, &fresh, sizeof fresh);
  copy_if_changed(memory + runs_at, sequence->body, words);
  for (int64_t i = 0; i < pool->count; i++)
    memset(memory + i * row, 0, sequence->runs * sizeof(uint64_t));
  const Run *run = (const Run *)(memory + runs_at);
  Counter *counters = (Counter *)(memory + counters_at);
  for (int64_t i = 0; i < sequence->runs; i++, run = next_run(run)) {
    Job job = make_job(pool, run, counters);
    copy_if_changed(&graph->jobs[i], &job, sizeof job);
    counters += 1 + job.bands;
  }
  return true;
}

/* Whether each run is one tile that waits for the run before, so no second worker could help. */
static bool is_chain(const Pool *pool, const Step *sequence) {
  const Run *run = (const Run *)sequence->body;
  for (int64_t i = 0, slowest; i < sequence->runs; i++, run = next_run(run))
    if (run->place || count_tiles(pool, run, &slowest) != 1) return false;
  return true;
}

static void run_alone(Pool *pool, const Run *run, int64_t tiles) {
  void *buffers[run->operands];
  int64_t sizes[run->sizes + 1];
  gather_buffers(pool, run, buffers);
  gather_sizes(pool, run, sizes);
  Span *span = open_span(pool->workers, run);
  for (int64_t tile = 0; tile < tiles; tile++)
    run->tile(buffers, sizes, tile, pool->workers->scratch, &pool->error);
  if (span) span->end = nanoseconds();
}

/* With no memory for a graph, the caller works alone: giving up would leave states half written. */
static void run_sequence(Pool *pool, const Step *sequence, bool is_alone) {
  bool is_single = !is_alone && is_chain(pool, sequence);
  TaskGraph *graph = is_alone || is_single ? NULL : unused_graph(pool);
  if (!graph || !build_graph(pool, graph, sequence)) {
    const Run *run = (const Run *)sequence->body;
    for (int64_t i = 0, slowest; i < sequence->runs; i++, run = next_run(run))
      run_alone(pool, run, is_single ? 1 : count_tiles(pool, run, &slowest));
    return;
  }
  pool->current = graph;
  notify_all(&pool->event);
  work(pool->workers, graph);
  for (int64_t i = 0; i < graph->runs; i++)
    for (Backoff idle = {0}; graph->jobs[i].whole->unfinished;) back_off(&idle, NULL);
}

static void run_steps(Pool *pool, const int64_t *word, const int64_t *end, bool is_alone);

/* After a bad index the condition means nothing, and might stay true forever. */
static bool ends_early(const Pool *pool, const Step *loop) {
  Operand condition = loop->condition;
  if (condition.slot == NO_SLOT) return false;
  return pool->error || !pool->slots[condition.slot][condition.offset];
}

/* A very short iteration is faster on one thread. One iteration in TRIAL_INTERVAL is timed. If it
 * took under TRIAL_NANOSECONDS, the calling thread runs the next alone, and if that took under
 * BRIEF_NANOSECONDS, it continues alone until the next trial. */
static void run_loop(Pool *pool, const Step *loop, bool is_alone) {
  bool is_brief = false;
  for (int64_t i = 0; i < pool->sizes[loop->length] && !ends_early(pool, loop); i++) {
    bool is_timed = !is_alone && i % TRIAL_INTERVAL <= is_brief;
    int64_t start = is_timed ? nanoseconds() : 0;
    pool->sizes[loop->iteration] = i;
    run_steps(pool, loop->body, loop->body + loop->body_words, is_alone || is_brief);
    int64_t limit = i % TRIAL_INTERVAL ? BRIEF_NANOSECONDS : TRIAL_NANOSECONDS;
    if (is_timed) is_brief = nanoseconds() - start < limit;
  }
}

static void run_steps(Pool *pool, const int64_t *word, const int64_t *end, bool is_alone) {
  while (word < end) {
    const Step *step = (const Step *)word;
    (step->kind == STEP_REPEAT ? run_loop : run_sequence)(pool, step, is_alone);
    word = step->body + step->body_words;
  }
}

/* If the system refuses a thread, the others take over its shares. */
Pool *lumora_pool(int64_t count) {
  size_t graphs_at = sizeof(Pool) + count * sizeof(Worker);
  size_t bytes = graphs_at + padded((count + 1) * sizeof(TaskGraph));
  Pool *pool = aligned_alloc(LINE_PAIR, bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->count = count;
  pool->graphs = (TaskGraph *)((char *)pool + graphs_at);
  pthread_mutex_init(&pool->event.mutex, NULL);
  pthread_cond_init(&pool->event.changed, NULL);
  sigset_t all, before; /* Signals are Python's to handle, on its own threads. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (int64_t i = 0; i < count; i++) {
    Worker *worker = &pool->workers[i];
    worker->pool = pool;
    worker->number = i;
    worker->is_started = i && !pthread_create(&worker->thread, NULL, worker_main, worker);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool;
}

/* Ends the threads and frees everything. No launch may be under way. */
void lumora_end_pool(Pool *pool) {
  pool->current = &shutdown_graph;
  notify_all(&pool->event);
  for (int64_t i = 0; i < pool->count; i++)
    if (pool->workers[i].is_started) pthread_join(pool->workers[i].thread, NULL);
  free(pool->workers[0].scratch);
  for (int64_t i = 0; i <= pool->count; i++) free(pool->graphs[i].memory);
  pthread_mutex_destroy(&pool->event.mutex);
  pthread_cond_destroy(&pool->event.changed);
  free(pool);
}

/* One block for all workers, on huge pages if it is large enough: see `memory.py`. */
static bool grow_scratch(Pool *pool, int64_t bytes) {
  size_t each = (bytes + PAGE - 1) / PAGE * PAGE, total = each * pool->count;
  size_t alignment = total >= HUGE_PAGE / 8 ? HUGE_PAGE : PAGE;
  total = (total + alignment - 1) / alignment * alignment;
  char *larger = aligned_alloc(alignment, total);
  if (!larger) return false;
#ifdef MADV_HUGEPAGE
  if (alignment == HUGE_PAGE) madvise(larger, total, MADV_HUGEPAGE);
#endif
  memset(larger, 0, total);
  free(pool->workers[0].scratch);
  for (int64_t i = 0; i < pool->count; i++) pool->workers[i].scratch = larger + i * each;
  pool->scratch_bytes = each;
  return true;
}

/* `spans` is null, or has room for `max_spans` of each worker's. */
int32_t lumora_launch(Pool *pool, const int64_t *plan, int64_t words, char *const *slots,
                      int64_t *sizes, int64_t scratch_bytes, Span *spans, int64_t max_spans) {
  if (scratch_bytes > pool->scratch_bytes && !grow_scratch(pool, scratch_bytes)) return NO_MEMORY;
  for (int64_t i = 0; spans && i < pool->count; i++) pool->workers[i].spans = 0;
  pool->slots = slots;
  pool->sizes = sizes;
  pool->spans = spans;
  pool->max_spans = max_spans;
  pool->error = 0;
  run_steps(pool, plan, plan + words, pool->count == 1);
  return pool->error;
}
