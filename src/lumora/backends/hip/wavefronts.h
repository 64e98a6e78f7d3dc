/* HIP's dialect of kernel.h, on the instructions of amdgcn.h or on their versions for the host. */
#pragma once
#ifdef __HIP__
#include "amdgcn.h"
#else
#include "amdgcn_emulator.h"
#endif
#include "portable.h"

DEVICE u32 shuffle_word(u32 x, i32 mask) { return word_of_lane(x, thread_number() % WARP ^ mask); }

/* A thread's accumulators lie in one column, `ROW` apart. */
template <class T, i32 ROW, i32 N>
DEVICE void wave_mma(f32 *totals, Vec<T, N> left, Vec<T, N> right) {
  Vec<f32, 256 / WARP> own;
  Vec<u16, N> a, b;
  EACH(N) a[i] = left[i].bits;
  EACH(N) b[i] = right[i].bits;
  EACH(256 / WARP) own[i] = totals[i * ROW];
  multiply_tiles<T>(own, a, b);
  EACH(256 / WARP) totals[i * ROW] = own[i];
}
