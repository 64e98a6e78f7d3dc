/* A plan as `encoding.py` writes it: 64-bit words, which no launch changes. */
#include <stdint.h>

typedef void tile_function(void **buffers, const int64_t *sizes, int64_t tile, char *scratch,
                           _Atomic int32_t *error);
/* Gives the number of tiles, and sets `slowest` to the count of their slowest coordinate. */
typedef int64_t count_function(const int64_t *sizes, int64_t *slowest);

enum { STEP_SEQUENCE, STEP_REPEAT };
enum { NO_SLOT = -1 };

typedef struct { int64_t slot, offset; } Operand;

/* The body of a sequence is kernel runs with no loop between them. That of a repeat is steps. */
typedef struct {
  int64_t kind;
  union {
    struct { int64_t runs, counters; };
    struct { int64_t iteration, length; };
  };
  Operand condition; /* The byte that ends a repeat early when it is zero, or NO_SLOT. */
  int64_t body_words, body[];
} Step;

/* A dependency on the run `back` places earlier: on all of it, or with a `width` on some bands. */
typedef struct { int64_t back, step, first, last, width; } Wait;
/* A weight that an idle worker may prefetch. */
typedef struct { int64_t address, bytes; } Stream;

/* A kernel run. After its waits come its streams, its operands and the positions of its sizes. */
typedef struct {
  tile_function *tile;
  count_function *count;
  int64_t kernel, band_size;
  int64_t place; /* In its wave: how many of the runs just before it may run beside it. */
  int64_t waits, streams, operands, sizes;
  Wait wait[];
} Run;

static inline const Stream *streams_of(const Run *run) {
  return (const Stream *)(run->wait + run->waits);
}

static inline const Operand *operands_of(const Run *run) {
  return (const Operand *)(streams_of(run) + run->streams);
}

static inline const int64_t *sizes_of(const Run *run) {
  return (const int64_t *)(operands_of(run) + run->operands);
}

static inline const Run *next_run(const Run *run) {
  return (const Run *)(sizes_of(run) + run->sizes);
}
