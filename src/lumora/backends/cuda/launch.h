/* The functions that the host launches. `KERNELS(X)` lists the kernels.
 *
 * The megakernel's blocks are all resident, and each walks the whole plan. With SEPARATE_KERNELS,
 * each kernel gets a function of its own instead. With HAS_PRODUCER, some have a producer warp.
 */
#pragma once
#include "plan.h"
#ifdef HAS_PRODUCER
#include "producer.h"
#endif
#include "workers.h"

#ifdef HAS_PRODUCER
template <class Kernel> constexpr bool IS_PRODUCED = Kernel::RING_BYTES > 0;
#else
template <class Kernel> constexpr bool IS_PRODUCED = false;
enum { BLOCK_BYTES };
#endif
template <class Kernel>
constexpr i32 BLOCK_THREADS = THREADS + IS_PRODUCED<Kernel> * PRODUCER_THREADS;

#define CHECKS(n) || Kernel##n::CHECKS
#define FACTS(n) \
  BLOCK_THREADS<Kernel##n>, \
  IS_PRODUCED<Kernel##n> ? BLOCK_BYTES : RESERVED_BYTES + Kernel##n::SHARED_BYTES, \
  Kernel##n::MAPS,
/* Whether any kernel may set the error word, and each one's `KernelFacts`: see launcher.py. */
EXPORTED const i32 lumora_facts[] = {false KERNELS(CHECKS), KERNELS(FACTS)};

#ifdef SEPARATE_KERNELS
template <class Kernel> DEVICE Cursor own_tiles(const u64 *step) {
  const u32 tiles = Kernel::slowest(operands_of(step)) * Kernel::inner(operands_of(step));
  return {u32(block_number()), tiles};
}

template <class Kernel> DEVICE void run_alone(const Launch &launch, u64 start) {
  auto work = [&]() INLINED {
    const u64 *step = read_window<Workers>(launch, start);
    if constexpr (!IS_PRODUCED<Kernel>) prefetch_weights<Workers>(step);
    u32 received = 0;
    for (Cursor own = own_tiles<Kernel>(step); own.tile < own.tiles; own.tile += block_count())
      run_tile<Kernel, IS_PRODUCED<Kernel>>(launch, step, own.tile, received);
  };
#ifdef HAS_PRODUCER
  if constexpr (IS_PRODUCED<Kernel>) {
    auto produce = [&](Producer &producer) INLINED {
      const u64 *step = read_window<Producer>(launch, start);
      producer.produce<Kernel, false>(launch, step, own_tiles<Kernel>(step));
      prefetch_weights<Producer>(step);
    };
    take_roles(launch, produce, work);
  } else
#endif
    work();
}

#define SEPARATE(n) \
  ENTRY(BLOCK_THREADS<Kernel##n>, Kernel##n::RESIDENT) \
  lumora_kernel##n(const Launch launch, u64 start) { run_alone<Kernel##n>(launch, start); }
KERNELS(SEPARATE)

#elif defined(HAS_PRODUCER)
ENTRY(THREADS + PRODUCER_THREADS, 1) lumora_megakernel(const Launch launch, u64 start) {
  Workers workers;
  take_roles(
      launch, [&](Producer &producer) INLINED { walk_plan(launch, start, producer); },
      [&]() INLINED { walk_plan(launch, start, workers); });
}

#else
#define SHARES(n) && Kernel##n::RESIDENT > 1
ENTRY(THREADS, true KERNELS(SHARES) ? 2 : 1) lumora_megakernel(const Launch launch, u64 start) {
  Workers workers;
  walk_plan(launch, start, workers);
}
#endif
