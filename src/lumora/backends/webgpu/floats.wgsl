// IEEE 754 arithmetic, except that a subnormal counts as zero. WGSL lets a driver reorder
// sums and assume that nothing is NaN, and its own functions may be off in the fourth digit.

// An optimisation barrier: the driver cannot merge the rounding before it with the one after.
fn kept_$T(x: $T) -> $T { return bitcast<$T>(bitcast<$U>(x) ^ $U(zero)); }
fn size_$T(x: $T) -> $U { return (bitcast<$U>(x) << 1u) >> 1u; }
fn field_$T(x: $T) -> i32 { return i32(u32(size_$T(x) >> ${MANTISSA}u)); }
fn power_$T(n: i32) -> $T { return bitcast<$T>($U(u32(n + $BIAS) ^ zero) << ${MANTISSA}u); }
fn nan_$T() -> $T { return bitcast<$T>(~$U(zero) >> 1u); }
fn is_nan_$T(x: $T) -> bool { return size_$T(x) > ($U(2 * $BIAS + 1) << ${MANTISSA}u); }
fn is_finite_$T(x: $T) -> bool { return field_$T(x) <= 2 * $BIAS; }
fn is_negative_$T(x: $T) -> bool { return (bitcast<$U>(x) >> $SIGN) != 0; }

fn flipped_$T(x: $T, flips: bool) -> $T {
  return bitcast<$T>(bitcast<$U>(x) ^ ($U(u32(flips)) << $SIGN));
}

fn mantissa_$T(x: $T) -> u64 {
  let fraction = (u64(size_$T(x)) << (64u - $MANTISSA)) >> (64u - $MANTISSA);
  return fraction | (u64(1) << ${MANTISSA}u);
}

fn scaled_$T(x: $T, n: i32) -> $T {
  return kept_$T(kept_$T(x * power_$T(n >> 1u)) * power_$T(n - (n >> 1u)));
}

fn neg_$T(x: $T) -> $T { return flipped_$T(x, true); }
fn abs_$T(x: $T) -> $T { return bitcast<$T>(size_$T(x)); }
fn less_$T(a: $T, b: $T) -> bool { return u32(a < b) != zero; }
fn larger_$T(a: $T, b: $T) -> $T { return select(a, b, less_$T(a, b) || is_nan_$T(b)); }

fn is_normal_$T(x: $T) -> bool { return field_$T(x) > 0 && is_finite_$T(x); }

// The magnitude of `x`, with its exponent replaced by `n`.
fn with_exponent_$T(x: $T, n: i32) -> $T {
  let fraction = size_$T(x) & (($U(1) << ${MANTISSA}u) - $U(1));
  return bitcast<$T>(fraction | bitcast<$U>(power_$T(n)));
}

// `x - a * b` where that is small, from products of halves, which are not rounded.
fn residual_$T(x: $T, a: $T, b: $T) -> $T {
  let low_bits = ${MANTISSA}u / 2u + 1u;
  let a1 = bitcast<$T>((bitcast<$U>(a) >> low_bits) << low_bits);
  let b1 = bitcast<$T>((bitcast<$U>(b) >> low_bits) << low_bits);
  let a0 = kept_$T(a - a1);
  let b0 = kept_$T(b - b1);
  return kept_$T(kept_$T(kept_$T(kept_$T(x - a1 * b1) - a1 * b0) - a0 * b1) - a0 * b0);
}

// A GPU's own quotient may be off by 2.5 ulps, so that `x / x` is below 1. A Newton step fixes it.
fn divide_$T(a: $T, b: $T) -> $T {
  let exponent = field_$T(a) - field_$T(b);
  let x = with_exponent_$T(a, 0);
  let y = with_exponent_$T(b, 0);
  let estimate = kept_$T(x / y);
  let size = kept_$T(estimate + kept_$T(residual_$T(x, estimate, y) / y));
  let found = flipped_$T(scaled_$T(size, exponent), is_negative_$T(a) != is_negative_$T(b));
  let is_ordinary = is_normal_$T(a) && is_normal_$T(b) && exponent > 1 - $BIAS;
  return select(kept_$T(a / b), found, is_ordinary);
}

fn sqrt_$T(a: $T) -> $T {
  let exponent = field_$T(a) - $BIAS;
  let x = with_exponent_$T(a, exponent & 1);
  let estimate = kept_$T(sqrt(x));
  let root = kept_$T(estimate + kept_$T(residual_$T(x, estimate, estimate) / (2.0 * estimate)));
  let found = kept_$T(root * power_$T(exponent >> 1u));
  return select(kept_$T(sqrt(a)), found, is_normal_$T(a) && !is_negative_$T(a));
}

fn exp2_$T(x: $T) -> $T {
  let clamped = kept_$T(clamp(x, $T(-$BIAS - $MANTISSA - 3), $T($BIAS + 2)));
  let whole = kept_$T(floor(clamped + 0.5));
  let f = kept_$T(clamped - whole);
  return select(scaled_$T($EXP2, i32(whole)), x, is_nan_$T(x));
}

fn log2_$T(x: $T) -> $T {
  let is_high = mantissa_$T(x) >> (${MANTISSA}u - 15u) > u64(46340);
  let exponent = field_$T(x) - $BIAS + i32(is_high);
  let f = kept_$T(bitcast<$T>(size_$T(x) - ($U(bitcast<u32>(exponent)) << ${MANTISSA}u)) - 1.0);
  let s = kept_$T(f / kept_$T(f + 2.0));
  let z = kept_$T(s * s);
  let natural = kept_$T(f - kept_$T(s * kept_$T(f - z * $LOG)));
  let found = kept_$T($T(exponent) + kept_$T(natural * 1.4426950408889634));
  let special = select(select(x, found, is_finite_$T(x)), nan_$T(), is_negative_$T(x));
  return select(special, neg_$T(power_$T($BIAS + 1)), field_$T(x) == 0);
}

// The angle is reduced in 128 bits of fixed point, which is exact enough for any float.
fn sin_$T(x: $T) -> $T {
  let first = clamp(field_$T(x) - $BIAS - $MANTISSA, -64, 1024);
  let m = mantissa_$T(x);
  let w1 = inverse_two_pi_window(first + 64);
  let low = m * w1 + high_product(m, inverse_two_pi_window(first + 128));
  let high = m * inverse_two_pi_window(first) + high_product(m, w1) + u64(u32(low < m * w1));
  let is_reduced = field_$T(x) >= $BIAS - 1;
  let quarter = select(0u, u32((high + (u64(1) << 61u)) >> 62u), is_reduced);
  let sign = bitcast<u64>(bitcast<i64>(high << 2u) >> 63u);
  let top = ((high << 2u) | (low >> 62u)) ^ sign;
  let quarter_pi = wide(0x2168c235u, 0xc90fdaa2u);
  let fine = top * quarter_pi + high_product((low << 2u) ^ sign, quarter_pi);
  let coarse = high_product(top, quarter_pi) + u64(u32(fine < top * quarter_pi));
  let size = kept_$T($T(coarse) + kept_$T($T(fine) * power_$T(-64))) * power_$T(-63);
  let r = kept_$T(select(abs_$T(x), flipped_$T(size, sign != 0), is_reduced));
  let z = kept_$T(r * r);
  let sine = kept_$T(r + kept_$T(r * kept_$T(z * $SIN)));
  let cosine = kept_$T(1.0 + kept_$T(z * kept_$T(z * $COS - 0.5)));
  let folded = select(sine, cosine, (quarter & 1u) == 1u);
  let found = flipped_$T(folded, (quarter > 1u) != is_negative_$T(x));
  return select(nan_$T(), found, is_finite_$T(x));
}

// Long division of the mantissas. The remainder has the divisor's sign.
fn modulo_$T(a: $T, b: $T) -> $T {
  if !is_finite_$T(a) || is_nan_$T(b) || field_$T(b) == 0 { return nan_$T(); }
  var size = abs_$T(a);
  if size_$T(a) >= size_$T(b) {
    var rest = mantissa_$T(a) % mantissa_$T(b);
    for (var left = field_$T(a) - field_$T(b); left > 0; left -= 63 - $MANTISSA) {
      rest = (rest << u32(min(left, 63 - $MANTISSA))) % mantissa_$T(b);
    }
    size = scaled_$T($T(rest), field_$T(b) - $BIAS - $MANTISSA);
  }
  let is_apart = size_$T(size) != 0 && is_negative_$T(a) != is_negative_$T(b);
  return flipped_$T(select(size, kept_$T(abs_$T(b) - size), is_apart), is_negative_$T(b));
}
