/* A part of `runtime.c`: from a call's sizes to its bucket, and what follows from them. */

static int refuse_sizes(const Program *program, const int64_t *sizes, const char *reason) {
  char list[MESSAGE_BYTES / 2] = "";
  for (int64_t i = 0; i < program->sizes; i++) {
    size_t used = strlen(list);
    snprintf(list + used, sizeof list - used, "%s%s: %" PRId64, i ? ", " : "",
             program->size_names[i], sizes[i]);
  }
  return fail(LUMORA_BAD_SIZE, "with sizes {%s}: %s", list, reason);
}

static bool fits(const Program *program, const Bucket *bucket, const int64_t *sizes) {
  for (int64_t i = 0; i < program->sizes; i++)
    if (sizes[i] < bucket->ranges[i].low || sizes[i] > bucket->ranges[i].high) return false;
  return true;
}

static int find_bucket(int number, const int64_t *sizes, const Bucket **found) {
  if (number < 0 || number >= MODEL.program_count)
    return fail(LUMORA_BAD_ARGUMENT, "there is no program %d", number);
  const Program *program = &MODEL.programs[number];
  if (program->sizes && !sizes) return fail(LUMORA_BAD_ARGUMENT, "the sizes are null");
  for (int64_t i = 0; i < program->sizes; i++)
    if (sizes[i] < 1 || sizes[i] > program->max_sizes[i])
      return fail(LUMORA_BAD_SIZE, "the size %s is %" PRId64 ", but its Dim allows 1 to %" PRId64,
                  program->size_names[i], sizes[i], program->max_sizes[i]);
  for (int64_t i = 0; i < program->buckets; i++)
    if (fits(program, *found = &MODEL.buckets[program->first_bucket + i], sizes)) return LUMORA_OK;
  return refuse_sizes(program, sizes, "the exported file had no program for them");
}

static int derive(const Program *program, const Bucket *bucket, const int64_t *sizes,
                  int64_t *values) {
  bucket->derive(sizes, values);
  for (int64_t i = 0; i < bucket->conditions; i++)
    if (values[i] < 0) return refuse_sizes(program, sizes, bucket->messages[i]);
  return LUMORA_OK;
}
