/* What a worker with nothing to do does: it spins, then yields its core, then sleeps. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 1000000, SPINS_BEFORE_YIELD = 256 };

typedef struct {
  _Atomic bool is_wanted;
  _Atomic uint64_t rings;
  pthread_mutex_t mutex;
  pthread_cond_t rung;
} Bell;

/* One spell of waiting. It starts as zeros. */
typedef struct {
  int64_t spins, deadline;
  uint64_t rings;
  bool is_last_look;
} Idle;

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

/* To be called after each change that a sleeper may be waiting for. */
static void ring(Bell *bell) {
  if (!bell->is_wanted) return;
  pthread_mutex_lock(&bell->mutex);
  bell->is_wanted = false;
  bell->rings++;
  pthread_cond_broadcast(&bell->rung);
  pthread_mutex_unlock(&bell->mutex);
}

/* To be called after each vain look for work. Without a `bell`, it never sleeps. */
static void linger(Idle *idle, Bell *bell) {
  if (idle->is_last_look) {
    pthread_mutex_lock(&bell->mutex);
    while (bell->rings == idle->rings) pthread_cond_wait(&bell->rung, &bell->mutex);
    pthread_mutex_unlock(&bell->mutex);
    *idle = (Idle){0};
    return;
  }
  relax();
  if (++idle->spins % SPINS_BEFORE_YIELD) return;
  if (!idle->deadline) idle->deadline = nanoseconds() + SPIN_NANOSECONDS;
  if (!bell || nanoseconds() < idle->deadline) {
    sched_yield();
    return;
  }
  /* A change is either seen by one more look, or comes after this request and rings. */
  idle->rings = bell->rings;
  bell->is_wanted = true;
  idle->is_last_look = true;
}
