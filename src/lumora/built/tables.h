/* The tables that describe one model. `tables.py` prints them, and `runtime.c` reads them. */

typedef struct { tile_function *tile; count_function *count; } Kernel;
typedef struct { int64_t low, high; } Range;
typedef struct { int64_t start, bytes, initial; } State; /* `initial` is -1 for zeros. */

enum { IN_WEIGHTS, IN_STATES };
typedef struct { int64_t memory, start; } Place;

/* Until the model is opened, a weight's address is `place << PLACE_SHIFT | offset`. */
enum { PLACE_SHIFT = 40 };

/* A program's plan for one range of each size. */
typedef struct {
  const Range *ranges;
  /* Computes the conditions' margins, then the loops' lengths, then the outputs' extents. */
  void (*derive)(const int64_t *sizes, int64_t *values);
  int64_t conditions, lengths, values;
  const char *const *messages;   /* The error for each condition whose margin is negative. */
  const int64_t *words;          /* With no addresses yet, of functions or of streams. */
  int64_t word_count;
  const Kernel *kernels;
  const Place *places; /* Of the slots after the arena, the outputs and the inputs. */
  int64_t place_count, size_count, arena_bytes, scratch_bytes;
  bool has_checks; /* If so, the next bucket is the same program without them. */
} Bucket;

typedef struct {
  int64_t sizes, inputs, outputs, first_bucket, buckets;
  const char *const *size_names;
  const int64_t *max_sizes;
  const int64_t *ranks; /* Of each output. */
  const bool *is_empty; /* Each input that has no elements, and so needs no memory. */
} Program;

enum { DIGEST_BYTES = 32 };

typedef struct {
  const char *description, *processor, *digest;
  int64_t threads, weight_bytes, state_bytes;
  int64_t program_count, bucket_count, state_count;
  const Program *programs;
  const Bucket *buckets;
  const State *states;
} Model;

/* Sizes that break a condition may make a divisor zero. */
static inline int64_t floor_div(int64_t a, int64_t b) { return b > 0 ? a / b - (a % b < 0) : 0; }
static inline int64_t floor_mod(int64_t a, int64_t b) { return a - floor_div(a, b) * b; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
