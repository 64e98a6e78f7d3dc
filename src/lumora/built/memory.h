/* A part of `runtime.c`: an open model's weights, states, arena and plans. */

static int64_t weights_file_bytes(void) { return MODEL.weight_bytes + DIGEST_BYTES; }

/* Zeros that take memory only where they are written. The extra byte avoids an empty mapping. */
static char *map_zeros(int64_t bytes) {
  void *pages = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

static int cannot_read(const char *path) {
  return fail(LUMORA_BAD_ARGUMENT, "cannot read %s (%m): give the folder that was built", path);
}

/* The file ends with its digest. That is compared, not computed, so that opening reads nothing. */
static int map_weights(lumora_model *model, int file, const char *path) {
  struct stat file_info;
  char digest[DIGEST_BYTES];
  if (fstat(file, &file_info)) return cannot_read(path);
  if (file_info.st_size != weights_file_bytes())
    return fail(LUMORA_BAD_ARGUMENT,
                "%s has %" PRId64 " bytes, not %" PRId64 ", so it is cut or from another build: "
                "copy the whole folder again",
                path, (int64_t)file_info.st_size, weights_file_bytes());
  if (pread(file, digest, DIGEST_BYTES, MODEL.weight_bytes) != DIGEST_BYTES)
    return cannot_read(path);
  if (memcmp(digest, MODEL.digest, DIGEST_BYTES))
    return fail(LUMORA_BAD_ARGUMENT, "%s is from another build: copy the whole folder again", path);
  void *pages = mmap(NULL, weights_file_bytes(), PROT_READ, MAP_SHARED, file, 0);
  if (pages == MAP_FAILED) return cannot_read(path);
  madvise(pages, weights_file_bytes(), MADV_HUGEPAGE); /* Not every system has them. */
  model->weights = pages;
  return LUMORA_OK;
}

static void reset_states(lumora_model *model) {
  /* This releases the pages, unless the process has locked them. */
  if (madvise(model->states, MODEL.state_bytes, MADV_DONTNEED))
    memset(model->states, 0, MODEL.state_bytes);
  for (const State *state = MODEL.states; state < MODEL.states + MODEL.state_count; state++)
    if (state->initial >= 0)
      memcpy(model->states + state->start, model->weights + state->initial, state->bytes);
}

static int map_memory(lumora_model *model, const char *folder) {
  char path[PATH_MAX];
  if (snprintf(path, sizeof path, "%s/weights.bin", *folder ? folder : ".") >= (int)sizeof path)
    return fail(LUMORA_BAD_ARGUMENT, "the folder's path is too long");
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return cannot_read(path);
  int status = map_weights(model, file, path);
  close(file);
  if (status) return status;
  model->states = map_zeros(MODEL.state_bytes);
  if (!model->states) return out_of_memory();
  reset_states(model);
  return LUMORA_OK;
}

/* The arena grows on demand, because the largest bucket's may not fit on this machine. */
static int fit_arena(lumora_model *model, int64_t bytes) {
  if (bytes <= model->arena_bytes) return LUMORA_OK;
  char *larger = map_zeros(bytes);
  if (!larger) return out_of_memory();
  madvise(larger, bytes, MADV_HUGEPAGE);
  if (model->arena) munmap(model->arena, model->arena_bytes + 1);
  model->arena = larger;
  model->arena_bytes = bytes;
  return LUMORA_OK;
}

static char *address_of(const lumora_model *model, Place place) {
  return (place.memory == IN_WEIGHTS ? model->weights : model->states) + place.start;
}

/* Writes the addresses of kernels and streams into a copy of a bucket's words. */
static void link_steps(const lumora_model *model, const Bucket *bucket, int64_t *word,
                       const int64_t *end) {
  while (word < end) {
    Step *step = (Step *)word;
    word = step->body + step->body_words;
    if (step->kind == STEP_REPEAT) {
      link_steps(model, bucket, step->body, word);
      continue;
    }
    for (Run *run = (Run *)step->body; (int64_t *)run < word; run = (Run *)next_run(run)) {
      run->tile = bucket->kernels[run->kernel].tile;
      run->count = bucket->kernels[run->kernel].count;
      Stream *streams = (Stream *)streams_of(run);
      for (int64_t i = 0; i < run->streams; i++) {
        Place place = bucket->places[streams[i].address >> PLACE_SHIFT];
        place.start += streams[i].address % ((int64_t)1 << PLACE_SHIFT);
        streams[i].address = (int64_t)address_of(model, place);
      }
    }
  }
}

static int load_plans(lumora_model *model) {
  for (int64_t i = 0; i < MODEL.bucket_count; i++) {
    const Bucket *bucket = &MODEL.buckets[i];
    int64_t *plan = model->plans[i] = calloc(bucket->word_count + 1, sizeof *plan);
    if (!plan) return out_of_memory();
    memcpy(plan, bucket->words, bucket->word_count * sizeof *plan);
    link_steps(model, bucket, plan, plan + bucket->word_count);
  }
  return LUMORA_OK;
}

static void release_memory(lumora_model *model) {
  for (int64_t i = 0; i < MODEL.bucket_count; i++) free(model->plans[i]);
  if (model->weights) munmap(model->weights, weights_file_bytes());
  if (model->states) munmap(model->states, MODEL.state_bytes + 1);
  if (model->arena) munmap(model->arena, model->arena_bytes + 1);
}
