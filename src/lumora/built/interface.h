#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lumora_model lumora_model;

/* The status codes that functions return. */
enum {
  LUMORA_OK,
  LUMORA_BAD_INDEX,    /* An index was outside its axis. No state has changed. */
  LUMORA_NO_MEMORY,
  LUMORA_BAD_SIZE,     /* Nothing has run. */
  LUMORA_BAD_ARGUMENT, /* Nothing has run. */
};

#pragma GCC visibility push(default)

/* Checks the processor, maps the weights in `folder` and starts the threads. With 0 `threads`, it
 * takes as many as the build was for, or as the process may use. Returns null if it fails. */
lumora_model *lumora_open(const char *folder, int threads);

/* Ends the threads and frees everything. No call may be under way. Null is allowed. */
void lumora_close(lumora_model *model);

/* Why this thread's last failed call failed, in one line. */
const char *lumora_error(void);

/* Runs a program. Arrays are dense and row-major, and an output overlaps no other array. `sizes`
 * are the program's dynamic sizes. Calls on one model from several threads are serialised. */
int lumora_run(lumora_model *model, int program, const int64_t *sizes, const void *const *inputs,
               void *const *outputs);

/* Fills `shape` with an extent for each axis that an output has at these sizes. */
int lumora_output_shape(int program, const int64_t *sizes, int output, int64_t *shape);

/* Resets every state to the value that it had when the model was opened. */
int lumora_reset(lumora_model *model);

/* The programs, their inputs and their outputs, as JSON in the form of `model.json`. */
const char *lumora_description(void);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
