/* Runs one launch outside Python: under an emulator, or with a sanitizer.
 * driver FOLDER THREADS SCRATCH_BYTES SLOTS [LIBRARY TILE_SYMBOL COUNT_SYMBOL]...
 * The folder holds `plan`, `sizes`, and `trace` and a file for each slot, which are written back. */
#include "pool.c"
#include <dlfcn.h>
#include <stdio.h>

static void *read_file(const char *folder, const char *name, long *bytes, char *path) {
  sprintf(path, "%s/%s", folder, name);
  FILE *file = fopen(path, "rb");
  fseek(file, 0, SEEK_END);
  *bytes = ftell(file);
  rewind(file);
  void *data = malloc(*bytes);
  if (fread(data, 1, *bytes, file) != (size_t)*bytes) exit(3);
  fclose(file);
  return data;
}

static void link_kernels(int64_t *word, const int64_t *end, char **kernels) {
  while (word < end) {
    Step *step = (Step *)word;
    word = step->body;
    if (step->kind == STEP_REPEAT) continue;
    for (int64_t i = 0; i < step->runs; i++) {
      Run *run = (Run *)word;
      char **names = kernels + 3 * run->kernel; /* A library, and two symbols in it. */
      void *library = dlopen(names[0], RTLD_NOW);
      run->tile = dlsym(library, names[1]);
      run->count = dlsym(library, names[2]);
      word = (int64_t *)next_run(run);
    }
  }
}

int main(int count, char **arguments) {
  int slot_count = atoi(arguments[4]);
  char paths[slot_count + 1][4096], *slots[slot_count + 1], name[16];
  long sizes_bytes, plan_bytes, bytes[slot_count + 1];
  int64_t *sizes = read_file(arguments[1], "sizes", &sizes_bytes, paths[slot_count]);
  int64_t *plan = read_file(arguments[1], "plan", &plan_bytes, paths[slot_count]);
  for (int i = 0; i < slot_count; i++) {
    sprintf(name, "%d", i);
    slots[i] = read_file(arguments[1], name, &bytes[i], paths[i]);
  }
  slots[slot_count] = read_file(arguments[1], "trace", &bytes[slot_count], paths[slot_count]);
  const int64_t room = bytes[slot_count] / sizeof(Span) / atoi(arguments[2]);
  link_kernels(plan, plan + plan_bytes / 8, arguments + 5);
  Pool *pool = lumora_pool(atoi(arguments[2]));
  int error = lumora_launch(pool, plan, plan_bytes / 8, slots, sizes, atol(arguments[3]),
                            room ? (void *)slots[slot_count] : NULL, room);
  for (int i = 0; i <= slot_count; i++) {
    FILE *file = fopen(paths[i], "wb");
    fwrite(slots[i], 1, bytes[i], file);
    fclose(file);
  }
  return error;
}
