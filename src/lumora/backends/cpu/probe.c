/* A kernel that measures the machine's limits: memory bandwidth, and multiply-adds per second. */
#include "scalar.h"
#define N LANES
#include "lanes.h"
#define N LANES

enum { STREAMS = 4, CHAINS = 12 };

i64 lumora_count(const i64 *sizes, i64 *slowest) { return *slowest = sizes[0]; }

/* `sizes`: the tiles, the vectors that each reads, and the rounds of arithmetic that each does. */
void lumora_tile(void **buffers, const i64 *sizes, i64 tile, char *scratch, i32 *error) {
  const F *memory = (const F *)buffers[1] + tile * sizes[1];
  const i64 length = sizes[1] / STREAMS;
  F totals[CHAINS], a = memory[0], b = memory[1];
#pragma GCC unroll 12
  for (int chain = 0; chain < CHAINS; chain++) totals[chain] = ALL((f32)chain);
  for (i64 i = 0; i < length; i++)
#pragma GCC unroll 4
    for (int stream = 0; stream < STREAMS; stream++) totals[stream] += memory[stream * length + i];
  for (i64 round = 0; round < sizes[2]; round++)
#pragma GCC unroll 12
    for (int chain = 0; chain < CHAINS; chain++) totals[chain] = WIDE(fma_f32)(totals[chain], a, b);
#pragma GCC unroll 12
  for (int chain = 1; chain < CHAINS; chain++) totals[0] += totals[chain];
  ((F *)buffers[0])[tile] = totals[0];
}
