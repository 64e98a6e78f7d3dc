/* Plain C++ versions of operations for which ptx.h has instructions. */
#pragma once

DEVICE f32 reciprocal(f32 x) { return 1 / x; }
DEVICE f32 exp2_flushed(f32 x) { return x < -126 ? 0 : __builtin_exp2f(x); }
DEVICE u32 uniform(u32 x) { return x; }
DEVICE f32 widen(f16 x) { return same_bits<_Float16>(u16(x.bits)); }

template <class T> DEVICE u32 narrow(f32 x) {
  u32 bits = same_bits<u32>(x);
  if (x != x) return 0x7fff;
  return is_same<T, f16> ? same_bits<u16>(_Float16(x)) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class T> DEVICE u32 pair(f32 low, f32 high) {
  return narrow<T>(low) | narrow<T>(high) << 16;
}

template <class A, class B> DEVICE i32 dot_of_four(i32 total, u32 a, u32 rest, u32 b) {
  u64 all = a | u64(rest) << 32;
  EACH(4) total = u32(total) + u32(A(all >> 8 * sizeof(A) * i) * B(b >> 8 * i));
  return total;
}
