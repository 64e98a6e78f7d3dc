/* Types and scalar helpers for generated kernels. No system header: they cost compile time. */

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline, unused))
#define BITS(To, x) ({ __auto_type bits = x; (union { __typeof__(bits) from; To to; }){bits}.to; })
/* An argument may start at any byte, as a tensor in a memory-mapped checkpoint does. */
#define UNALIGNED(Type, address) \
  ((struct __attribute__((packed)) { Type value; } *)(address))->value
#define LOAD(Type, address) UNALIGNED(Type, address)
/* The lanes from `first` to `last`. The others are zero, and their memory is not touched. */
#define LOAD_LANES(Type, address, first, last) ({ \
  __auto_type row = address; \
  const i64 from = first, to = last; \
  Type part = {0}; \
  if (from == 0 && to == sizeof part / sizeof *row - 1) part = LOAD(Type, row); \
  else if (from <= to) { \
    Type edge = {0}; \
    for (i64 i = from; i <= to; i++) edge[i] = LOAD(__typeof__(*row), row + i); \
    part = edge; \
  } \
  part; })
#define STORE(address, x) \
  ({ __auto_type stored = x; UNALIGNED(__typeof__(stored), address) = stored; })
/* Into the second-level cache, which can have far more misses outstanding than the first. */
#define FETCH(address) __builtin_prefetch(address, 0, 2)
/* Non-temporal: the line is dropped after its use, so it evicts nothing from the outer caches. */
#define FETCH_ONCE(address) __builtin_prefetch(address, 0, 0)
#define FORGET_LOADS() __asm__ volatile("" ::: "memory")
/* Keeps an x86 vector in its register: GCC would load it again for each use. */
#define PINNED(x) ({ __typeof__(x) pinned = x; __asm__("" : "+v"(pinned)); pinned; })
#ifdef __clang__
#define SHUFFLE_TWO(a, b, Mask, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE_TWO(a, b, Mask, ...) __builtin_shuffle(a, b, (Mask){__VA_ARGS__})
#endif
#define SHUFFLE(x, ...) SHUFFLE_TWO(x, x, __VA_ARGS__)
#if defined(__FMA__) || defined(__aarch64__)
#define FMA(total, a, b) __builtin_fmaf(a, b, total)
#else
#define FMA(total, a, b) ((total) + (a) * (b))
#endif

/* Division floors, and the remainder has the divisor's sign. Dividing by zero gives zero. */
INLINE i64 div_signed(i64 a, i64 b) {
  if (b == 0 || b == -1) return a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
INLINE i64 mod_signed(i64 a, i64 b) { return b ? a - div_signed(a, b) * b : 0; }
INLINE u64 div_unsigned(u64 a, u64 b) { return b ? a / b : 0; }
INLINE u64 mod_unsigned(u64 a, u64 b) { return b ? a % b : 0; }
INLINE f64 mod_float(f64 a, f64 b) {
  f64 rest = __builtin_fmod(a, b);
  if (rest == 0) return __builtin_copysign(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }

/* A negative index counts from the end. A bad one gives -1, and sets the error word. */
INLINE i64 check_index(i64 index, int is_signed, i64 extent, i32 *error) {
  if (__builtin_expect((u64)index < (u64)extent, 1)) return index;
  if (is_signed && index < 0 && index >= -extent) return index + extent;
  __atomic_store_n(error, 1, __ATOMIC_RELAXED);
  return -1;
}
