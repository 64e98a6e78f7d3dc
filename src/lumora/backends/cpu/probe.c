/* A kernel that measures the machine's limits: reading memory, and products of each type.
 * `limits.py` defines LANES, CHAINS, and DOTS: a `DOT(number, Total, name)` for each dot. */
#include "scalar.h"
#include "dots.h"
#define N LANES
#include "lanes.h"
#define N LANES

/* The fields of `sizes`. A tile reads its VECTORS, or multiplies, in each of its ROUNDS. */
enum { TILES, ROUNDS, INSTRUCTION, START, VECTORS, STREAMS, AHEAD };

/* A processor follows each stream with a prefetcher of its own, so several keep more in flight. */
INLINE I read_streams(const I *memory, i64 vectors, int streams, i64 ahead) {
  const i64 length = vectors / streams;
  I totals[4] = {0};
  for (i64 i = 0; i < length; i++)
#pragma GCC unroll 16
    for (int stream = 0; stream < streams; stream++) {
      const I *next = memory + stream * length + i;
      if (ahead) __builtin_prefetch((const char *)next + ahead, 0, 2);
      totals[stream % 4] += *next;
    }
  return totals[0] + totals[1] + totals[2] + totals[3];
}

static I read_memory(const I *memory, const i64 *sizes) {
  const i64 vectors = sizes[VECTORS], ahead = sizes[AHEAD];
#define READ(streams) \
  (ahead ? read_streams(memory, vectors, streams, ahead) : read_streams(memory, vectors, streams, 0))
  return sizes[STREAMS] == 4 ? READ(4) : sizes[STREAMS] == 8 ? READ(8) : READ(16);
}

#define EACH_CHAIN _Pragma("GCC unroll 32") for (int chain = 0; chain < CHAINS; chain++)
/* The chains are independent, which hides the instruction's latency. */
#define MULTIPLY(Total, step) ({ \
  Total totals[CHAINS], a = (Total)memory[0], b = (Total)memory[1]; \
  EACH_CHAIN totals[chain] = (Total)memory[chain]; \
  for (i64 round = 0; round < sizes[ROUNDS]; round++) EACH_CHAIN { step; } \
  EACH_CHAIN result += (I)totals[chain]; })

i64 lumora_count(const i64 *sizes, i64 *slowest) { return *slowest = sizes[TILES]; }

void lumora_tile(void **buffers, const i64 *sizes, i64 tile, char *scratch, i32 *error) {
  const I *memory = (const I *)buffers[1] + sizes[START] + tile * sizes[VECTORS];
  I result = {0};
  if (sizes[VECTORS])
    for (i64 round = 0; round < sizes[ROUNDS]; round++) {
      result += read_memory(memory, sizes);
      __asm__ volatile("" ::: "memory"); /* Every round has to read again. */
    }
  else if (sizes[INSTRUCTION] == 0)
    MULTIPLY(F, totals[chain] = WIDE(fma_f32)(totals[chain], a, b));
#define DOT(number, Total, name) \
  else if (sizes[INSTRUCTION] == number) MULTIPLY(Total, name(totals[chain], a, b));
  DOTS
  ((I *)buffers[0])[tile] = result;
}
