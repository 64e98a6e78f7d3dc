/* The helpers that generated kernels call. Hardware instructions are in ptx.h, or in emulator.h for
 * the host. With `WAVEFRONT` defined, the same source is HIP. */
#pragma once
#include "types.h"
#if defined(WAVEFRONT)
#include "wavefronts.h"
#elif defined(__CUDACC__)
#include "ptx.h"
#else
#include "emulator.h"
#endif

/* ---- Bits and casts */

template <class T> DEVICE T from_bits(Bits<T> bits) {
  if constexpr (is_half<T>) return T{bits & 0xffff};
  else if constexpr (is_float<T>) return same_bits<T>(bits);
  else if constexpr (is_same<T, bool>) return bits & 0xff;
  else return T(bits);
}

template <class T> DEVICE Bits<T> to_bits(T x) {
  if constexpr (is_half<T>) return x.bits;
  else if constexpr (is_float<T>) return same_bits<Bits<T>>(x);
  else return Bits<T>(x) & Bits<T>(-1) >> 8 * (sizeof(Bits<T>) - sizeof(T));
}

template <class To, class From> DEVICE To cast(From x) {
  if constexpr (is_same<From, bf16>) return same_bits<f32>(x.bits << 16);
  else if constexpr (is_same<From, f16>) return widen(x);
  else if constexpr (is_half<To>) return To{pair<To>(0, x) >> 16};
  else if constexpr (is_same<To, bool>) return x != 0;
  else if constexpr (is_float<From> && sizeof(To) < 4) return To(to_integer<i32>(x));
  else if constexpr (is_float<From> && !is_float<To>) return to_integer<To>(x);
  else return To(x);
}

/* ---- Arithmetic. Integers wrap, their division floors, and dividing by zero gives zero. */

template <class T> DEVICE T add(T a, T b) {
  if constexpr (is_float<T>) return a + b;
  else return T(Bits<T>(a) + Bits<T>(b));
}

template <class T> DEVICE T mul(T a, T b) {
  if constexpr (is_float<T>) return a * b;
  else return T(Bits<T>(a) * Bits<T>(b));
}

template <class T> DEVICE T divide(T a, T b) {
  if constexpr (is_float<T>) return a / b;
  else if (b == 0 || (is_signed<T> && b == T(-1))) return mul(a, b);
  else return a / b - (is_signed<T> && a % b != 0 && (a < T(1)) != (b < T(1)));
}

template <class T> DEVICE T modulo(T a, T b) {
  if constexpr (is_float<T>) {
    f64 rest = fmod(f64(a), f64(b));
    return rest == 0 ? copysign(0.0, f64(b)) : (rest < 0) != (b < 0) ? rest + b : rest;
  } else return b ? T(Bits<T>(a) - Bits<T>(mul(divide(a, b), b))) : T(0);
}

/* The maximum, which propagates NaN. For float32 the device has an instruction. */
template <class T> DEVICE T larger(T a, T b) { return b > a || b != b ? b : a; }
template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }
DEVICE f32 fused(f32 total, f32 a, f32 b) { return fmaf(a, b, total); }
DEVICE f64 fused(f64 total, f64 a, f64 b) { return fma(a, b, total); }

/* After one Newton step, a representable quotient is exact, and others are almost always correctly
 * rounded. The step gives NaN if the estimate is infinite. */
template <bool IS_BOUNDED> DEVICE f32 divide_moderate(f32 a, f32 b) {
  const f32 inverse = reciprocal(b), estimate = a * inverse;
  const f32 quotient = fused(estimate, -fused(-a, b, estimate), inverse);
  return IS_BOUNDED || quotient == quotient ? quotient : estimate;
}

/* For any divisor: a power of two scales it into range. Lanes with one divisor share that work. */
DEVICE f32 divide_shared(f32 a, f32 b) {
  const f32 scale = fabsf(b) > 0x1p96f ? 0x1p-32f : fabsf(b) < 0x1p-96f ? 0x1p32f : 1;
  return divide_moderate<false>(a, b * scale) * scale;
}

/* A negative index counts from the end. One out of range gives -1. A tile sets the error
 * word at its end: a store here would keep the loads after it from starting. */
template <class Index, class T> DEVICE Index check_index(T value, Index extent, bool &has_failed) {
  typedef typename Carrier<sizeof(T) == 8 || sizeof(Index) == 8>::Type Wide;
  const Wide index = Wide(value) + (is_signed<T> && value < T(0) ? extent : 0);
  has_failed |= index >= Wide(extent);
  return index < Wide(extent) ? Index(index) : -1;
}

template <class T> DEVICE T shuffle(T x, i32 mask) {
  u64 bits = to_bits(x), low = shuffle_word(u32(bits), mask);
  if constexpr (sizeof(T) == 8) low |= u64(shuffle_word(u32(bits >> 32), mask)) << 32;
  return from_bits<T>(low);
}

template <class T, i32 N> DEVICE u32 word_of(const Vec<T, N> &x, i32 first) {
  if constexpr (IS_PACKED<T, N>) return x.words[first / 4];
  u32 word = 0;
  EACH(4 / sizeof(T)) word |= to_bits(x[first + i]) << 8 * sizeof(T) * i;
  return word;
}

/* Bytes are shifted and masked four at a time, as when 4-bit weights are unpacked. */
template <i32 N> DEVICE Vec<u8, N> shift_bytes(Vec<u8, N> x, i32 bits) {
  EACH(N / 4) x.words[i] = x.words[i] >> bits & 0x01010101U * (0xff >> bits);
  return x;
}

template <i32 N> DEVICE Vec<u8, N> bitand_bytes(Vec<u8, N> a, Vec<u8, N> b) {
  EACH(N / 4) a.words[i] &= b.words[i];
  return a;
}

/* The sum over the lanes. Narrow integers go four products at a time: `a` is the wider. */
template <class T, class A, class B, i32 N> DEVICE T dot(T total, Vec<A, N> a, Vec<B, N> b) {
  if constexpr (is_float<T>) {
    EACH(N) total = fused(total, a[i], b[i]);
  } else if constexpr (N % 4 || sizeof(B) > 1) {
    EACH(N) total = add(total, mul(T(a[i]), T(b[i])));
  } else {
    EACH(N / 4) {
      u32 rest = sizeof(A) == 2 ? word_of(a, 4 * i + 4 - 4 / sizeof(A)) : 0;
      total = dot_of_four<A, B>(total, word_of(a, 4 * i), rest, word_of(b, 4 * i));
    }
  }
  return total;
}

/* ---- Memory. `ALIGNED` is a number of bytes that divides the address. */

template <i32 N, class T> DEVICE Vec<T, N> get(const T *registers) {
  Vec<T, N> x;
  EACH(N) x[i] = registers[i];
  return x;
}

template <class T, i32 N> DEVICE void put(T *registers, Vec<T, N> x) {
  EACH(N) registers[i] = x[i];
}

template <class T, i32 N, i32 ALIGNED, Space SPACE, class S>
DEVICE Vec<T, N> load(const S *at) {
  Vec<T, N> x;
  if constexpr (ALIGNED < 4 || ALIGNED < sizeof(S)) {
    assume_in<SPACE>(at);
    EACH(N) x[i] = from_bits<T>(at[i]);
  } else {
    constexpr i32 PIECE = ALIGNED / 4, PER_WORD = sizeof(S) < 4 ? 4 / sizeof(S) : 1;
    Words<PIECE> pieces[N * sizeof(S) / ALIGNED];
    EACH(N * sizeof(S) / ALIGNED) pieces[i] = read_words<SPACE>((const Words<PIECE> *)at + i);
    auto word = [&](i32 i) { return pieces[i / PIECE].words[i % PIECE]; };
    if constexpr (IS_PACKED<T, N>) {
      EACH(N / 4) x.words[i] = word(i);
    } else if constexpr (sizeof(S) == 8) {
      EACH(N) x[i] = from_bits<T>(word(2 * i) | u64(word(2 * i + 1)) << 32);
    } else {
      EACH(N) x[i] = from_bits<T>(word(i / PER_WORD) >> i % PER_WORD * 8 * sizeof(S));
    }
  }
  return x;
}

template <i32 ALIGNED, Space SPACE, class S, class T, i32 N> DEVICE void store(S *at, Vec<T, N> x) {
  if constexpr (ALIGNED < 4 || ALIGNED < sizeof(S)) {
    assume_in<SPACE>(at);
    EACH(N) at[i] = S(to_bits(x[i]));
  } else {
    constexpr i32 PIECE = ALIGNED / 4, PER_WORD = sizeof(S) < 4 ? 4 / sizeof(S) : 1;
    Words<PIECE> pieces[N * sizeof(S) / ALIGNED] = {};
    auto word = [&](i32 i) -> u32 & { return pieces[i / PIECE].words[i % PIECE]; };
    if constexpr (sizeof(S) == 8) {
      EACH(2 * N) word(i) = u32(to_bits(x[i / 2]) >> i % 2 * 32);
    } else {
      EACH(N) word(i / PER_WORD) |= to_bits(x[i]) << i % PER_WORD * 8 * sizeof(S);
    }
    EACH(N * sizeof(S) / ALIGNED) write_words<SPACE>((Words<PIECE> *)at + i, pieces[i]);
  }
}

/* The 128-byte swizzle, for half floats: XORs the row's number into the 16-byte chunk's. */
DEVICE i32 swizzle(i32 offset) { return offset ^ (offset >> 3 & 0x38); }

#ifndef WAVEFRONT
/* For a tile that only the first `COUNT` workers compute. */
template <i32 COUNT> DEVICE void barrier_among() { wait_at(SOME_WORKERS, COUNT); }

/* ---- Tensor cores. Two of a thread's totals are `ROW` apart in the next row, `COLUMN` in the
 * next column. */

/* One warp: 16 x 16 accumulators, from fragments in registers. */
template <class T, i32 ROW, i32 COLUMN>
DEVICE void warp_mma(f32 *totals, const u32 *left, Vec<u32, 4> right) {
  EACH(2) {
    f32 *at = totals + 2 * i * COLUMN;
    mma_16x8<T>(at[0], at[COLUMN], at[ROW], at[ROW + COLUMN], left, right[2 * i], right[2 * i + 1]);
  }
}

/* A wgmma descriptor of a matrix in shared memory: its start, the bytes to the next panel and to
 * the next eight rows, and the 128-byte swizzle. */
DEVICE u64 describe(const u16 *start, u32 panel_bytes) {
  /* The offset is added last, where the compiler can fold the constants in it. */
  const u32 base = (shared_address(shared_memory()) & 0x3ffff) >> 4;
  const u32 offset = (shared_address(start) - shared_address(shared_memory())) >> 4;
  const u32 low = base + offset + ((panel_bytes ? panel_bytes >> 4 : 1) << 16);
  return low | u64(1024 >> 4) << 32 | 1ULL << 62;
}

/* Four warps: 64 x N totals. An operand with panels along its rows or columns is transposed. */
template <class T, i32 N, i32 ROW, i32 COLUMN, bool FRESH, u32 LEFT_PANEL, u32 RIGHT_PANEL, class L>
DEVICE void group_mma(f32 *totals, const L *left, const u16 *right) {
  constexpr bool FLIP_LEFT = LEFT_PANEL != 0, FLIP_RIGHT = RIGHT_PANEL != 0;
  u64 b = describe(right, RIGHT_PANEL);
  if constexpr (is_same<L, u32>) wgmma<T, N, ROW, COLUMN, FRESH, FLIP_RIGHT>(totals, left, b);
  else
    wgmma<T, N, ROW, COLUMN, FRESH, FLIP_LEFT, FLIP_RIGHT>(totals, describe(left, LEFT_PANEL), b);
}

/* Four neighbouring threads each have every fourth pair of 32 half floats. Afterwards each has
 * eight that are adjacent, which it can store at once. */
template <class T> DEVICE void gather_in_quad(T *x) {
  u32 pairs[4];
  EACH(4) pairs[i] = x[2 * i].bits | x[2 * i + 1].bits << 16;
  UNROLL(2) for (i32 bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = thread_number() & bit;
    EACH(4) if (!(i & bit)) {
      const u32 other = shuffle_word(is_upper ? pairs[i] : pairs[i + bit], bit);
      pairs[i] = is_upper ? other : pairs[i], pairs[i + bit] = is_upper ? pairs[i + bit] : other;
    }
  }
  EACH(8) x[i] = from_bits<T>(pairs[i / 2] >> i % 2 * 16);
}
#endif

#ifdef HAS_PRODUCER
#include "ring.h"
#endif
