// Integers wrap, their division floors, and dividing by zero gives zero.

fn less_$T(a: $T, b: $T) -> bool { return a < b; }
fn larger_$T(a: $T, b: $T) -> $T { return select(a, b, a < b); }
fn least_$T(a: $T, b: $T) -> $T { return select(b, a, a < b); }
fn neg_$T(a: $T) -> $T { return $T(0) - a; }

// WGSL gives the dividend where the quotient does not exist. Without the barrier, NVIDIA's driver
// drops steps from a chain of 64-bit divisions by one constant.
fn divide_$T(a: $T, b: $T) -> $T {
  let quotient = (a / b) ^ $T(zero);
  let is_above = quotient * b != a && (a < $T(0)) != (b < $T(0));
  return select(quotient - $T(u32(is_above)), $T(0), b == $T(0));
}

fn modulo_$T(a: $T, b: $T) -> $T { return select(a - divide_$T(a, b) * b, $T(0), b == $T(0)); }

// A negative index counts from the end. A bad one gives a number that is not below the extent.
fn checked_$T(value: $T, extent: $T) -> $T {
  let index = select(value, value + extent, value < $T(0));
  let is_bad = index < $T(0) || index >= extent;
  trouble |= u32(is_bad);
  return select(index, extent, is_bad);
}
