/* The instructions of ptx.h on the host. emulator.cpp runs each thread as a fiber. */
#pragma once
#include "types.h"
#include "portable.h"

#define ENTRY(threads, resident) extern "C" void
#define EXPORTED extern "C"

/* A thread's part of a product by a group of warps. `rows` holds a left operand from registers. */
struct GroupProduct {
  f32 *totals;
  i32 columns, row_step, column_step;
  bool is_bfloat, is_fresh, flips_left, flips_right;
  u64 left, right;
  u16 rows[2][16];
};
struct Offer { u64 words[8]; };

extern "C" {
f32 exp2f(f32), log2f(f32), sinf(f32), sqrtf(f32), fabsf(f32), fmaf(f32, f32, f32);
f64 exp2(f64), log2(f64), sin(f64), sqrt(f64), fabs(f64), fma(f64, f64, f64);
f64 fmod(f64, f64), copysign(f64, f64);
}

/* The whole process sees these names. */
inline namespace lumora_emulator {
i32 thread_number(), block_number(), block_count();
char *shared_memory();
u64 nanoseconds();
void barrier(), release(u64 *counter, u64 amount), acquire(const u64 *counter, u64 least);
void commit_copies(), commit_products();
void start_copy(void *to, const void *source, i32 bytes), finish_copies(i32 running);
void start_product(const GroupProduct *product), finish_products(i32 running);
/* Adds this thread's 2 x 2 part of a warp's product to its accumulators. */
void multiply_fragments(f32 *const *totals, const Offer *offers, bool is_bfloat);
/* Waits for the whole warp, and gives what each of its threads offered. */
const Offer *meet_warp(Offer own, i32 width = 32);
void wait_at(i32 number, i32 threads), arrive_at(i32 number, i32 threads);
void init_phases(u64 *at, u32 arrivals), arrive_expecting(u64 *at, u32 bytes);
void await_phase(u64 *at, u32 parity);
void copy_bytes(void *to, const void *source, u32 bytes, u64 *landed);
void copy_box(void *to, const TensorMap *map, Vec<i32, TENSOR_RANK> origin, u64 *landed);
/* Ends the launch with this message. */
[[noreturn]] void fault(const char *message);
}

DEVICE u32 shared_address(const void *at) { return u32((const char *)at - shared_memory()); }
template <Space SPACE> DEVICE void assume_in(const void *) {}
DEVICE void prefetch(u64 address, u32 bytes, i32) {
  if (address % 16 || !bytes) fault("a prefetch is misaligned or empty");
}

template <class T> DEVICE T *aligned(T *at, u64 bytes) {
  if (u64(at) % bytes) fault("an address is misaligned");
  return at;
}
template <Space SPACE, i32 N> DEVICE Words<N> read_words(const Words<N> *at) {
  return *aligned(at, 4 * N);
}
template <Space SPACE, i32 N> DEVICE void write_words(Words<N> *at, Words<N> x) {
  *aligned(at, 4 * N) = x;
}

template <i32 BYTES> DEVICE void copy_ahead(void *to, const void *source, bool is_valid) {
  start_copy(aligned(to, BYTES), is_valid ? aligned(source, BYTES) : nullptr, BYTES);
}
template <i32 RUNNING> DEVICE void await_copies() { finish_copies(RUNNING); }

DEVICE f32 half_value(u32 bits, bool is_bfloat) {
  return is_bfloat ? same_bits<f32>(bits << 16) : widen(f16{bits});
}

/* A GPU clamps to the integer's range, whereas an x86 host would wrap or give the lowest value. */
template <class To, class From> DEVICE To to_integer(From x) {
  constexpr To TOP_BIT = To(1) << (8 * sizeof(To) - 1), LOWEST = is_signed<To> ? TOP_BIT : 0;
  constexpr To HIGHEST = ~LOWEST;
  if (x != x) return sizeof(To) == 8 || sizeof(From) == 8 ? TOP_BIT : 0;
  return x <= From(LOWEST) ? LOWEST : x >= From(HIGHEST) ? HIGHEST : To(x);
}

#ifndef WAVEFRONT
/* As in `max.NaN.f32`, +0 is larger than -0, and any NaN gives the canonical one. */
DEVICE f32 larger(f32 a, f32 b) {
  if (a != a || b != b) return same_bits<f32>(0x7fffffff);
  return a == b ? same_bits<f32>(same_bits<u32>(a) & same_bits<u32>(b)) : a > b ? a : b;
}

DEVICE u32 shuffle_word(u32 x, i32 mask) {
  return meet_warp({x})[thread_number() % WARP ^ mask].words[0];
}

template <bool TRANSPOSED> DEVICE Vec<u32, 4> matrices(const u16 *row) {
  const Offer *rows = meet_warp({u64(aligned(row, 16))});
  const i32 own = thread_number() % WARP / 4, first = thread_number() % 4 * 2;
  Vec<u32, 4> x = {};
  EACH(8) {
    i32 along = first + i % 2, r = TRANSPOSED ? along : own, c = TRANSPOSED ? own : along;
    x[i / 2] |= u32(((const u16 *)rows[i / 2 * 8 + r].words[0])[c]) << i % 2 * 16;
  }
  return x;
}

/* Element `depth` of a row or column whose threads begin at `offers`, in the words at `word`. */
DEVICE u16 fragment_element(const Offer *offers, i32 word, i32 depth) {
  return offers[depth % 8 / 2].words[word] >> (depth / 8 * 32 + depth % 2 * 16);
}
DEVICE Offer fragments(const u32 *a, u32 b0 = 0, u32 b1 = 0) {
  return {a[0] | u64(a[2]) << 32, a[1] | u64(a[3]) << 32, b0 | u64(b1) << 32};
}

template <class T>
DEVICE void mma_16x8(f32 &d0, f32 &d1, f32 &d2, f32 &d3, const u32 *a, u32 b0, u32 b1) {
  f32 *totals[] = {&d0, &d1, &d2, &d3};
  multiply_fragments(totals, meet_warp(fragments(a, b0, b1)), is_same<T, bf16>);
}

template <class T, i32 N, i32 ROW, i32 COLUMN, bool FRESH, i32 FLIP_LEFT, i32 FLIP_RIGHT>
DEVICE void wgmma(f32 *totals, u64 left, u64 right) {
  GroupProduct product = {totals, N, ROW, COLUMN, is_same<T, bf16>, FRESH,
                          FLIP_LEFT, FLIP_RIGHT, left, right};
  start_product(&product);
}

template <class T, i32 N, i32 ROW, i32 COLUMN, bool FRESH, i32 FLIP_RIGHT>
DEVICE void wgmma(f32 *totals, const u32 *left, u64 right) {
  GroupProduct product = {totals, N, ROW, COLUMN, is_same<T, bf16>, FRESH,
                          false, FLIP_RIGHT, 0, right};
  const Offer *offers = meet_warp(fragments(left)) + thread_number() % WARP / 4 * 4;
  EACH(32) product.rows[i / 16][i % 16] = fragment_element(offers, i / 16, i % 16);
  start_product(&product);
}

DEVICE void begin_products() {}
template <i32 RUNNING> DEVICE void await_products() { finish_products(RUNNING); }
DEVICE void publish_to_products() {}
template <i32 N, class T> DEVICE void settle(T *) {}

DEVICE i32 raw_thread_number() { return thread_number(); }
DEVICE bool is_elected() { return thread_number() % WARP == 0; }
DEVICE void warp_barrier() { meet_warp({}); }
DEVICE void give_up_registers() {}
DEVICE void claim_registers() {}
DEVICE void arrive(u64 *at) { arrive_expecting(at, 0); }
DEVICE void order_with_bulk_copies() {}

DEVICE void write_tensor_map(TensorMap *map, TensorMap *, const Tensor &tensor, i32 lane) {
  bool is_legal = tensor.sizes[0] % 8 == 0 && tensor.box_rows <= 256;
  EACH(TENSOR_RANK) is_legal &= tensor.sizes[i] > 0;
  if (!is_legal) fault("a tensor map has a size that the hardware refuses");
  aligned(tensor.address, 16);
  warp_barrier();
  if (!lane) *(Tensor *)aligned(map, 128) = tensor;
  warp_barrier();
}
#endif
