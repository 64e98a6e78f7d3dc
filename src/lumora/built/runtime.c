/* A built folder's functions: the checks and the memory around the thread pool's launch.
 *
 * All of this, the pool included, is built for the baseline processor. Only kernels use more, and
 * none is called before the processor has been checked. The model's tables follow this file.
 */
#include "pool.c"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "interface.h"
#include "processor.h"
#include "tables.h"

enum { MAX_THREADS = 1024, MESSAGE_BYTES = 1024 };

static const Model MODEL;
static const Feature *const FEATURES;
static _Thread_local char message[MESSAGE_BYTES];

struct lumora_model {
  pthread_mutex_t lock;
  Pool *pool;
  pid_t owner; /* Of the pool's threads, which do not survive a fork. */
  char *weights, *states, *arena;
  int64_t arena_bytes;
  int64_t *plans[]; /* For each bucket. */
};

__attribute__((format(printf, 2, 3))) static int fail(int status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

static int out_of_memory(void) { return fail(LUMORA_NO_MEMORY, "out of memory"); }

#include "memory.h"
#include "sizes.h"

static int64_t usable_threads(void) {
  cpu_set_t allowed;
  int64_t count = MODEL.threads, quota, period;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) count = least(count, CPU_COUNT(&allowed));
  FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
  if (!limit) return count;
  if (fscanf(limit, "%" SCNd64 " %" SCNd64, &quota, &period) == 2)
    count = clamp(floor_div(quota, period), 1, count);
  fclose(limit);
  return count;
}

static int check_processor(void) {
  char missing[MESSAGE_BYTES / 2];
  if (!find_missing_features(FEATURES, missing, sizeof missing)) return LUMORA_OK;
  return fail(LUMORA_BAD_ARGUMENT,
              "this processor lacks %s, which a build for %s needs: build again with another "
              "--processor", missing, MODEL.processor);
}

static int start(lumora_model *model, const char *folder, int threads) {
  int status = map_memory(model, folder);
  if (status || (status = load_plans(model))) return status;
  model->owner = getpid();
  model->pool = lumora_pool(threads ? threads : usable_threads());
  return model->pool ? LUMORA_OK : out_of_memory();
}

lumora_model *lumora_open(const char *folder, int threads) {
  if (check_processor()) return NULL;
  if (!folder || threads < 0 || threads > MAX_THREADS) {
    fail(LUMORA_BAD_ARGUMENT, "the folder is null, or threads is not from 0 to %d", MAX_THREADS);
    return NULL;
  }
  lumora_model *model = calloc(1, sizeof *model + MODEL.bucket_count * sizeof *model->plans);
  if (!model) {
    out_of_memory();
    return NULL;
  }
  pthread_mutex_init(&model->lock, NULL);
  if (!start(model, folder, threads)) return model;
  lumora_close(model);
  return NULL;
}

void lumora_close(lumora_model *model) {
  if (!model) return;
  if (model->pool && model->owner == getpid()) lumora_end_pool(model->pool);
  release_memory(model);
  pthread_mutex_destroy(&model->lock);
  free(model);
}

const char *lumora_error(void) { return message; }

const char *lumora_description(void) { return MODEL.description; }

static int launch(lumora_model *model, const Bucket *bucket, char **slots, int64_t *sizes) {
  if (fit_arena(model, bucket->arena_bytes)) return LUMORA_NO_MEMORY;
  slots[0] = model->arena;
  if (model->owner != getpid()) {
    Pool *own = lumora_pool(model->pool->count);
    if (!own) return out_of_memory();
    model->pool = own;
    model->owner = getpid();
  }
  const int64_t *plan = model->plans[bucket - MODEL.buckets];
  int32_t error = lumora_launch(model->pool, plan, bucket->word_count, slots, sizes,
                                bucket->scratch_bytes, NULL, 0);
  if (error == BAD_INDEX) return fail(LUMORA_BAD_INDEX, "an index is outside its axis");
  return error ? out_of_memory() : LUMORA_OK;
}

static int check_arrays(const Program *program, const int64_t *extent, const void *const *inputs,
                        void *const *outputs) {
  for (int64_t i = 0; i < program->inputs; i++)
    if (!inputs || !(inputs[i] || program->is_empty[i]))
      return fail(LUMORA_BAD_ARGUMENT, "input %" PRId64 " is null", i);
  for (int64_t i = 0; i < program->outputs; i++) {
    bool is_empty = false;
    for (int64_t axis = 0; axis < program->ranks[i]; axis++) is_empty |= *extent++ <= 0;
    if (!outputs || !(outputs[i] || is_empty))
      return fail(LUMORA_BAD_ARGUMENT, "output %" PRId64 " is null", i);
  }
  return LUMORA_OK;
}

static int run_bucket(lumora_model *model, const Program *program, const Bucket *bucket,
                      const int64_t *sizes, const void *const *inputs, void *const *outputs) {
  int status;
  int64_t values[bucket->values + 1], *lengths = values + bucket->conditions;
  if ((status = derive(program, bucket, sizes, values))) return status;
  if ((status = check_arrays(program, lengths + bucket->lengths, inputs, outputs))) return status;

  int64_t launch_sizes[bucket->size_count + 1];
  for (int64_t i = 0; i < program->sizes; i++) launch_sizes[i] = sizes[i];
  memcpy(launch_sizes + program->sizes, lengths, bucket->lengths * sizeof *lengths);
  char *slots[1 + program->outputs + program->inputs + bucket->place_count];
  char **slot = slots + 1; /* The arena's slot is filled once the lock is held. */
  for (int64_t i = 0; i < program->outputs; i++) *slot++ = outputs[i];
  for (int64_t i = 0; i < program->inputs; i++) *slot++ = (char *)inputs[i];
  for (int64_t i = 0; i < bucket->place_count; i++) *slot++ = address_of(model, bucket->places[i]);

  pthread_mutex_lock(&model->lock);
  status = launch(model, bucket, slots, launch_sizes);
  pthread_mutex_unlock(&model->lock);
  return status;
}

int lumora_run(lumora_model *model, int number, const int64_t *sizes, const void *const *inputs,
               void *const *outputs) {
  const Bucket *bucket;
  int status = model ? find_bucket(number, sizes, &bucket)
                     : fail(LUMORA_BAD_ARGUMENT, "the model is null: check what lumora_open gives");
  if (status) return status;
  const Program *program = &MODEL.programs[number];
  status = run_bucket(model, program, bucket, sizes, inputs, outputs);
  /* A failed check looks like a bad index, and likewise changes no state. */
  if (status == LUMORA_BAD_INDEX && bucket->has_checks)
    status = run_bucket(model, program, bucket + 1, sizes, inputs, outputs);
  return status;
}

int lumora_output_shape(int number, const int64_t *sizes, int output, int64_t *shape) {
  const Bucket *bucket;
  int status = find_bucket(number, sizes, &bucket);
  if (status) return status;
  const Program *program = &MODEL.programs[number];
  if (output < 0 || output >= program->outputs)
    return fail(LUMORA_BAD_ARGUMENT, "there is no output %d", output);
  if (!shape && program->ranks[output]) return fail(LUMORA_BAD_ARGUMENT, "the shape is null");
  int64_t values[bucket->values + 1], *extent = values + bucket->conditions + bucket->lengths;
  if ((status = derive(program, bucket, sizes, values))) return status;
  for (int i = 0; i < output; i++) extent += program->ranks[i];
  for (int64_t axis = 0; axis < program->ranks[output]; axis++) shape[axis] = extent[axis];
  return LUMORA_OK;
}

int lumora_reset(lumora_model *model) {
  if (!model) return fail(LUMORA_BAD_ARGUMENT, "the model is null");
  pthread_mutex_lock(&model->lock);
  reset_states(model);
  pthread_mutex_unlock(&model->lock);
  return LUMORA_OK;
}
