/* The hardware's instructions, by name. emulator.h has a version of each for the host. */
#pragma once

#define ENTRY(threads, resident) extern "C" __global__ __launch_bounds__(threads, resident) void
#define EXPORTED extern "C" __device__

/* Volatile, or every kernel's arithmetic on these would be kept in registers for a whole launch. */
#define SPECIAL(name) [] { i32 x; asm volatile("mov.u32 %0, " name ";" : "=r"(x)); return x; }()
DEVICE i32 thread_number() {
  const i32 thread = SPECIAL("%%tid.x");
  __builtin_assume(u32(thread) < THREADS);
  return thread;
}
DEVICE i32 block_number() { return SPECIAL("%%ctaid.x"); }
DEVICE i32 block_count() { return SPECIAL("%%nctaid.x"); }
#ifdef HAS_PRODUCER
DEVICE void barrier() { asm volatile("bar.sync 0, %0;" ::"n"(i32(THREADS)) : "memory"); }
#else
DEVICE void barrier() { __syncthreads(); }
#endif

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern __shared__ __align__(1024) char all_shared[];
DEVICE char *shared_memory() { return all_shared; }
DEVICE u32 shared_address(const void *at) { return u32(__cvta_generic_to_shared(at)); }
/* The address space is asserted at each access.
 * With __cvta_global_to_generic in a loop, NVRTC 13.0 never finishes. */
template <Space SPACE> DEVICE void assume_in(const void *at) {
  if constexpr (SPACE != SHARED) __builtin_assume(__isGlobal(at));
}

/* ---- Barriers by number. The caller says how many threads meet there. */

DEVICE void wait_at(i32 number, i32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
DEVICE void arrive_at(i32 number, i32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/* ---- Counters between blocks. They wrap. */

DEVICE void release(u64 *counter, u64 amount) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount) : "memory");
}

DEVICE void acquire(const u64 *counter, u64 least) {
  u64 seen;
  do asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(counter) : "memory");
  while (i64(seen - least) < 0);
}

/* ---- Memory */

template <Space SPACE, i32 N> DEVICE Words<N> read_words(const Words<N> *at) {
  assume_in<SPACE>(at);
  if constexpr (SPACE == STREAM && N == 4) {
    Words<4> x;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
        : "l"(at), "l"(policy));
    return x;
  } else return *at;
}

template <Space SPACE, i32 N> DEVICE void write_words(Words<N> *at, Words<N> x) {
  assume_in<SPACE>(at);
  *at = x;
}

/* Called by a whole warp, for whole lines. It prefetches them into L2. */
DEVICE void prefetch(u64 address, u32 bytes, i32 lane) {
#if __CUDA_ARCH__ >= 900
  if (!lane) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
  for (u32 at = 128 * lane; at < bytes; at += 128 * WARP)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address + at));
#endif
}

/* If the source is not valid it is not read, and zeros arrive. */
template <i32 BYTES> DEVICE void copy_ahead(void *to, const void *source, bool is_valid) {
  u32 address = shared_address(to), count = is_valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(source), "r"(count) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :: "r"(address), "l"(source), "r"(count), "n"(BYTES) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <i32 RUNNING> DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(RUNNING) : "memory");
}

/* ---- Arithmetic */

template <class To, class From> DEVICE To to_integer(From x) { return To(x); }

/* Accurate to one ulp for a normal number. */
DEVICE f32 reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/* A subnormal result is zero, which saves three instructions of four. */
DEVICE f32 exp2_flushed(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE f32 larger(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(x.bits)));
  return wide;
}

/* Two floats, rounded to the nearest halves, in one word. */
template <class T> DEVICE u32 pair(f32 low, f32 high) {
  u32 both;
  if constexpr (is_same<T, f16>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

/* `b` holds four bytes. So does `a`, or with `rest` four 16-bit integers. */
template <class A, class B> DEVICE i32 dot_of_four(i32 total, u32 a, u32 rest, u32 b) {
#define DOT(name, types, a) asm(name types " %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b))
#define DOT_OF(types) \
  if constexpr (sizeof(A) == 1) DOT("dp4a", types, a); \
  else { DOT("dp2a.lo", types, a); DOT("dp2a.hi", types, rest); }
  if constexpr (is_signed<A> && is_signed<B>) { DOT_OF(".s32.s32") }
  else if constexpr (is_signed<A>) { DOT_OF(".s32.u32") }
  else if constexpr (is_signed<B>) { DOT_OF(".u32.s32") }
  else { DOT_OF(".u32.u32") }
  return total;
}

/* ---- Whole warps */

DEVICE u32 shuffle_word(u32 x, i32 mask) { return __shfl_xor_sync(~0u, x, mask); }

/* Tells the assembler that all threads of the warp have the same `x`. Only under branches on such
 * values does it use uniform registers, which tensor cores and bulk copies take. */
DEVICE u32 uniform(u32 x) { return __shfl_sync(~0u, x, 0); }

/* ldmatrix: each thread gives a row of one of four 8 x 8 matrices, and gets a pair from each. */
template <bool TRANSPOSED> DEVICE Vec<u32, 4> matrices(const u16 *row) {
  Vec<u32, 4> x;
#define MATRICES(how) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) \
               : "r"(shared_address(row)) : "memory")
  if constexpr (TRANSPOSED) MATRICES(".trans");
  else MATRICES("");
  return x;
}

template <class T>
DEVICE void mma_16x8(f32 &d0, f32 &d1, f32 &d2, f32 &d3, const u32 *a, u32 b0, u32 b1) {
#define MMA(type) \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " \
               "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, f16>) MMA("f16");
  else MMA("bf16");
}

#include "wgmma.h"
#ifdef HAS_PRODUCER
#include "bulk.h"
#endif
