/* A kernel that only reads memory, or only multiplies. Its words: two operands, then the number
 * of tiles, the vectors that each thread reads, and its rounds of arithmetic. */
enum { SHARED_BYTES = 0, RESIDENT = 2, CHECKS = 0, MAPS = 0, CHAINS = 16 };

DEVICE i32 slowest(const u64 *words) { return words[2]; }
DEVICE i32 inner(const u64 *) { return 1; }

DEVICE void run(const u64 *words, i32 tile, char *, char *, u64 *, u32 &) {
  const i32 thread = thread_number(), vectors = words[3], rounds = words[4];
  const u32 *source = (u32 *)words[1] + 4 * (i64(tile) * vectors * THREADS + thread);
  f32 totals[CHAINS];
  EACH(CHAINS) totals[i] = thread + i;
  UNROLL(16) for (i32 vector = 0; vector < vectors; vector++) {
    Vec<f32, 4> x = load<f32, 4, 16, STREAM>(source + 4 * THREADS * vector);
    EACH(4) totals[i] += x[i];
  }
  UNROLL(8) for (i32 round = 0; round < rounds; round++)
    EACH(CHAINS) totals[i] = fused(1.0f, totals[i], 0.5f);
  EACH(CHAINS - 1) totals[0] += totals[i + 1];
  ((f32 *)words[0])[tile * THREADS + thread] = totals[0];
}
