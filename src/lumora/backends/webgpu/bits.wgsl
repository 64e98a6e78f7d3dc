// Helpers for bit patterns, half floats and errors.

// Always 0, but read from a parameter, so that the driver cannot fold it away.
var<private> zero: u32;
var<private> trouble: u32;
var<private> inverse_two_pi = array<u32, 44>($INVERSE_TWO_PI);

fn wide(low: u32, high: u32) -> u64 { return u64(low) | (u64(high) << 32u); }

fn high_product(a: u64, b: u64) -> u64 {
  let a0 = u64(u32(a));
  let a1 = a >> 32u;
  let b0 = u64(u32(b));
  let b1 = b >> 32u;
  let middle = a1 * b0 + ((a0 * b0) >> 32u);
  return a1 * b1 + (middle >> 32u) + ((a0 * b1 + u64(u32(middle))) >> 32u);
}

// 64 bits of 1 / (2 pi), from that many places after the point, which may be down to -64.
fn inverse_two_pi_window(first: i32) -> u64 {
  let word = u32(first + 64) >> 5u;
  let shift = u32(first + 64) & 31u;
  let top = wide(inverse_two_pi[word + 1u], inverse_two_pi[word]);
  return (top << shift) | ((u64(inverse_two_pi[word + 2u]) << shift) >> 32u);
}

// `x / 2^shift`, rounded to the nearest integer, with ties to even.
fn shifted_evenly(x: u32, shift: u32) -> u32 {
  return (x + (1u << (shift - 1u)) - 1u + ((x >> shift) & 1u)) >> shift;
}

fn from_bfloat16(x: u32) -> f32 { return bitcast<f32>(x << 16u); }

fn to_bfloat16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(shifted_evenly(bits, 16u), 0x7fffu, (bits << 1u) > 0xff000000u);
}

// WGSL's own conversions may flush a subnormal half, and round either way.
fn from_float16(x: u32) -> f32 {
  let size = x & 0x7fffu;
  let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
  let small = bitcast<u32>(f32(size) * 0x1p-24f);
  return bitcast<f32>(select(normal, small, size < 0x400u) | ((x >> 15u) << 31u));
}

fn to_float16(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  let normal = min(shifted_evenly(size - 0x38000000u, 13u), 0x7c00u);
  let small = shifted_evenly((size & 0x7fffffu) | 0x800000u, clamp(126u - (size >> 23u), 1u, 26u));
  let finite = select(normal, small, size < 0x38800000u);
  return select(finite, 0x7e00u, size > 0x7f800000u) | ((bitcast<u32>(x) >> 31u) << 15u);
}

fn from_double(x: u64) -> f32 {
  let exponent = i32(u32(x >> 52u) & 0x7ffu) - 896;
  let fraction = (u32(x >> 26u) & 0x3ffffffu) | u32((x << 38u) != 0);
  var size = min((u32(clamp(exponent, 0, 255)) << 23u) + shifted_evenly(fraction, 3u), 0x7f800000u);
  size = select(size, 0x7fc00000u, exponent == 1151 && fraction != 0u);
  return bitcast<f32>(select(size, 0u, exponent < 1) | (u32(x >> 63u) << 31u));
}
