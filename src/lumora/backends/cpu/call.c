/* The entry point for Python. It is appended to `pool.c`, and built with it.
 *
 * `launch` is a built-in function of Python, which is far cheaper to call than a `ctypes` one. It
 * checks a call's arrays, reads their addresses, and runs the plan without the interpreter's lock.
 * Python's headers may not be installed, so the few parts of its stable ABI and of NumPy's that
 * are needed are declared here.
 */
enum { BAD_LAYOUT = 3, BAD_COUNT = 4, FORKED = 5 }; /* Returned before anything runs. */
enum { C_CONTIGUOUS = 0x1 };                        /* NumPy's flag. */
enum { METH_FASTCALL = 0x80 };

/* `launcher.py` fills this in, in this order. */
static struct {
  void *(*tuple_item)(void *tuple, intptr_t index);
  char *(*bytes_data)(void *bytes);
  char *(*int_to_pointer)(void *number);
  void *(*int_from_long)(long number);
  void *(*release_interpreter)(void);
  void (*take_interpreter)(void *thread);
  const void *int_type, *array_type;
  intptr_t type_offset; /* Where an object's type is. */
} python;

/* An object from its type on. Only an `ndarray` has the rest: see `PyArrayObject_fields`. */
typedef struct {
  const void *type;
  char *data;
  int rank;
  const void *shape, *strides, *base, *dtype;
  int flags;
} Object;

/* A pool that Python's threads share, one launch at a time. */
typedef struct {
  Pool *pool;
  pthread_mutex_t mutex;
  int64_t forks;
} SharedPool;

/* A plan at one set of sizes. `launcher.py` packs it as 64-bit words. */
typedef struct {
  SharedPool *shared;
  const int64_t *plan;
  int64_t words;
  char **slots;
  int64_t *sizes;
  int64_t scratch_bytes;
  const int64_t *open_slots; /* Those that a call's arguments fill. */
  int64_t arguments;
  Span *spans;
  int64_t max_spans, size_count, takes_addresses;
  int64_t values[]; /* The sizes. */
} BoundPlan;

static int64_t forks; /* The forks that led to this process. Threads do not survive a fork. */

static void count_fork(void) { forks++; }

/* The memory of an argument, or null if the kernels cannot use it as it is. */
static char *memory_of(const BoundPlan *bound, void *argument) {
  const Object *object = (const Object *)((char *)argument + python.type_offset);
  if (bound->takes_addresses)
    return object->type == python.int_type ? python.int_to_pointer(argument) : NULL;
  return object->type == python.array_type && object->flags & C_CONTIGUOUS ? object->data : NULL;
}

static int32_t launch_bound(const BoundPlan *bound, void *const *arguments, intptr_t count) {
  SharedPool *shared = bound->shared;
  if (count != bound->arguments) return BAD_COUNT;
  if (shared->forks != forks) return FORKED;
  /* The mutex's holder may need the interpreter's lock, so nobody waits while holding that. */
  if (pthread_mutex_trylock(&shared->mutex)) {
    void *thread = python.release_interpreter();
    pthread_mutex_lock(&shared->mutex);
    python.take_interpreter(thread);
  }
  for (intptr_t i = 0; i < count; i++) {
    if ((bound->slots[bound->open_slots[i]] = memory_of(bound, arguments[i]))) continue;
    pthread_mutex_unlock(&shared->mutex);
    return BAD_LAYOUT;
  }
  memcpy(bound->sizes, bound->values, bound->size_count * sizeof(int64_t));
  void *thread = python.release_interpreter();
  int32_t error = lumora_launch(shared->pool, bound->plan, bound->words, bound->slots, bound->sizes,
                                bound->scratch_bytes, bound->spans, bound->max_spans);
  pthread_mutex_unlock(&shared->mutex);
  python.take_interpreter(thread);
  return error;
}

/* `self` is a tuple: a `BoundPlan` as bytes, and then whatever keeps its memory alive. */
static void *launch(void *self, void *const *arguments, intptr_t count) {
  const BoundPlan *bound = (const BoundPlan *)python.bytes_data(python.tuple_item(self, 0));
  return python.int_from_long(launch_bound(bound, arguments, count));
}

/* Python's `PyMethodDef`. */
struct {
  const char *name;
  void *(*function)(void *, void *const *, intptr_t);
  int flags;
  const char *doc;
} lumora_method = {"launch", launch, METH_FASTCALL, NULL};

SharedPool *lumora_shared_pool(int64_t count, const void *python_table) {
  if (!python.tuple_item) {
    memcpy(&python, python_table, sizeof python);
    pthread_atfork(NULL, NULL, count_fork);
  }
  SharedPool *shared = malloc(sizeof *shared);
  if (!shared || !(shared->pool = lumora_pool(count))) {
    free(shared);
    return NULL;
  }
  pthread_mutex_init(&shared->mutex, NULL);
  shared->forks = forks;
  return shared;
}
