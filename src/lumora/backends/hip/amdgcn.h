/* What ptx.h is to CUDA, for HIP. `WAVEFRONT` is 32 or 64. */
#pragma once

#define ENTRY(threads, resident) extern "C" __global__ __launch_bounds__(threads) void
#define EXPORTED extern "C" __device__ __attribute__((used))

DEVICE i32 thread_number() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE i32 block_number() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE i32 block_count() { return __builtin_amdgcn_grid_size_x() / THREADS; }
DEVICE void barrier() { __syncthreads(); }
/* This clock runs at 100 MHz on the GPUs in `architectures.py`. */
DEVICE u64 nanoseconds() { return 10 * u64(wall_clock64()); }

extern __shared__ __attribute__((aligned(16))) char all_shared[];
DEVICE char *shared_memory() { return all_shared; }

/* ---- Counters between blocks. They wrap. */

DEVICE void release(u64 *counter, u64 amount) {
  __hip_atomic_fetch_add(counter, amount, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE void acquire(const u64 *counter, u64 least) {
  while (i64(__hip_atomic_load(counter, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT) - least) < 0)
    __builtin_amdgcn_s_sleep(1);
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent");
}

/* ---- Memory. There is no prefetching. */

template <Space SPACE> DEVICE void assume_in(const void *) {}
template <Space SPACE, i32 N> DEVICE Words<N> read_words(const Words<N> *at) { return *at; }
template <Space SPACE, i32 N> DEVICE void write_words(Words<N> *at, Words<N> x) { *at = x; }
DEVICE void prefetch(u64, u32, i32) {}

/* ---- Arithmetic */

template <class To, class From> DEVICE To to_integer(From x) { return To(x); }

/* ---- Whole wavefronts */

DEVICE u32 word_of_lane(u32 x, i32 lane) { return __builtin_amdgcn_ds_bpermute(4 * lane, x); }

template <class T, i32 N> using Native = T __attribute__((ext_vector_type(N)));

/* One instruction: 16 x 16 accumulators gain a product that is 16 deep. */
template <class T, i32 TOTALS, i32 N>
DEVICE void multiply_tiles(Vec<f32, TOTALS> &totals, Vec<u16, N> left, Vec<u16, N> right) {
  auto c = __builtin_bit_cast(Native<f32, TOTALS>, totals);
  auto a = __builtin_bit_cast(Native<i16, N>, left), b = __builtin_bit_cast(Native<i16, N>, right);
  auto x = __builtin_bit_cast(Native<_Float16, N>, left);
  auto y = __builtin_bit_cast(Native<_Float16, N>, right);
#if WAVEFRONT == 64
  if constexpr (is_same<T, f16>) c = __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, c, 0, 0, 0);
  else c = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0);
#else
  if constexpr (is_same<T, f16>) c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, c);
  else c = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c);
#endif
  EACH(TOTALS) totals[i] = c[i];
}
