/* How an idle worker backs off: it spins, then yields its core, then sleeps. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* Waking a sleeper takes tens of microseconds, so workers spin across the gaps between calls. */
enum { SPIN_NANOSECONDS = 1000000, SPINS_BEFORE_YIELD = 256 };

/* An event count: sleepers wait until `epoch` changes. */
typedef struct {
  _Atomic bool has_sleepers;
  _Atomic uint64_t epoch;
  pthread_mutex_t mutex;
  pthread_cond_t changed;
} Event;

/* The state of one wait. It starts as zeros. */
typedef struct {
  int64_t spins, deadline;
  uint64_t epoch;
  bool will_sleep;
} Backoff;

static inline void spin_pause(void) {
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

/* Call this after each change that a sleeper may be waiting for. */
static void notify_all(Event *event) {
  if (!event->has_sleepers) return;
  pthread_mutex_lock(&event->mutex);
  event->has_sleepers = false;
  event->epoch++;
  pthread_cond_broadcast(&event->changed);
  pthread_mutex_unlock(&event->mutex);
}

/* Call this after each search that found no work. Without an `event`, it never sleeps. */
static void back_off(Backoff *idle, Event *event) {
  if (idle->will_sleep) {
    pthread_mutex_lock(&event->mutex);
    while (event->epoch == idle->epoch) pthread_cond_wait(&event->changed, &event->mutex);
    pthread_mutex_unlock(&event->mutex);
    *idle = (Backoff){0};
    return;
  }
  spin_pause();
  if (++idle->spins % SPINS_BEFORE_YIELD) return;
  if (!idle->deadline) idle->deadline = nanoseconds() + SPIN_NANOSECONDS;
  if (!event || nanoseconds() < idle->deadline) {
    sched_yield();
    return;
  }
  /* No wake-up is lost: either the next search finds the work, or its producer sees this flag. */
  idle->epoch = event->epoch;
  event->has_sleepers = true;
  idle->will_sleep = true;
}
