/* Vector types and maths for N lanes. It is included once for each N that a kernel uses.
 * Every width gives the same bits, so a loop's scalar tail agrees with its vectors. */

#ifndef WIDE
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define WIDE(name) JOIN(name##x, N)
#define VECTOR(type) typedef type WIDE(type) __attribute__((vector_size(sizeof(type) * N)))
#define SELECT(Type, Mask, mask, a, b) ((Type)(((Mask)(a) & (mask)) | ((Mask)(b) & ~(mask))))
#define STORE_LANES(address, x, count) \
  ({ __auto_type stored = x; __builtin_memcpy(address, &stored, count * sizeof stored[0]); })
#define EACH_LANE for (int i = 0; i < N; i++)
#define F WIDE(f32)
#define D WIDE(f64)
#define I WIDE(i32)
#define U WIDE(u32)
#define H WIDE(u16)
#define ALL(value) ((value) - (F){0})
#define PICK(mask, a, b) SELECT(F, I, mask, a, b)
typedef char Bytes16 __attribute__((vector_size(16)));
typedef char Bytes32 __attribute__((vector_size(32)));
typedef long long Longs2 __attribute__((vector_size(16)));
#endif

VECTOR(i8); VECTOR(i16); VECTOR(i32); VECTOR(i64);
VECTOR(u8); VECTOR(u16); VECTOR(u32); VECTOR(u64);
VECTOR(f32); VECTOR(f64);

/* GCC widens a vector half at a time, unless it is given the instruction as a built-in. */
#undef WIDEN
#if N == 8 && defined(__AVX2__) && !defined(__clang__)
#define WIDEN(how, Part, x) ((I)__builtin_ia32_pmov##how##d256(Part(x)))
#elif N == 16 && defined(__AVX512F__) && !defined(__clang__)
#define WIDEN(how, Part, x) ((I)__builtin_ia32_pmov##how##d512_mask(Part(x), (I){0}, -1))
#else
#define WIDEN(how, Part, x) __builtin_convertvector(x, I)
#endif
#undef BYTES
#if N == 8
#define BYTES(x) (Bytes16)(Longs2){(i64)(x), 0}
#else
#define BYTES(x) (Bytes16)(x)
#endif
INLINE I WIDE(widen_u8)(WIDE(u8) x) { return WIDEN(zxb, BYTES, x); }
INLINE I WIDE(widen_i8)(WIDE(i8) x) { return WIDEN(sxb, BYTES, x); }
INLINE I WIDE(widen_u16)(WIDE(u16) x) { return WIDEN(zxw, (WIDE(i16)), x); }
INLINE I WIDE(widen_i16)(WIDE(i16) x) { return WIDEN(sxw, (WIDE(i16)), x); }
INLINE WIDE(i16) WIDE(halves_of_i8)(WIDE(i8) x) {
#if N == 16 && defined(__AVX2__) && !defined(__clang__)
  return __builtin_ia32_pmovsxbw256((Bytes16)x);
#elif N == 32 && defined(__AVX512BW__) && !defined(__clang__)
  return __builtin_ia32_pmovsxbw512_mask((Bytes32)x, (WIDE(i16)){0}, -1);
#else
  return __builtin_convertvector(x, WIDE(i16));
#endif
}

/* total + a * b. Contraction is off for the rest of a kernel, so it has to be asked for here. */
INLINE F WIDE(fma_f32)(F total, F a, F b) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return total + a * b;
#elif N == 16 && defined(__AVX512F__)
  return __builtin_ia32_vfmaddps512_mask(a, b, total, -1, 4);
#elif N == 8 && defined(__FMA__)
  return __builtin_ia32_vfmaddps256(a, b, total);
#elif N == 4 && defined(__FMA__)
  return __builtin_ia32_vfmaddps(a, b, total);
#elif N == 4 && defined(__aarch64__)
  return __builtin_aarch64_fmav4sf(a, b, total);
#elif defined(__FP_FAST_FMAF)
  EACH_LANE total[i] = __builtin_fmaf(a[i], b[i], total[i]);
  return total;
#else
  return total + a * b;
#endif
}

INLINE F WIDE(horner_f32)(F p, F x, F c) { return WIDE(fma_f32)(c, p, x); }

/* Multiplies and adds in place, for a register tile. Otherwise GCC copies the accumulators. */
#ifndef ACCUMULATE
#if !defined(__clang__) && defined(__FMA__)
#define ACCUMULATE(lanes, total, a, b) \
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(PINNED(a)), "v"(PINNED(b)))
#else
#define ACCUMULATE(lanes, total, a, b) total = fma_f32x##lanes(total, a, b)
#endif
#endif

/* Otherwise GCC takes three instructions for this. */
INLINE F WIDE(select_f32)(I mask, F a, F b) {
#if N == 8 && defined(__AVX2__) && !defined(__AVX512VL__) && !defined(__clang__)
  return __builtin_ia32_blendvps256(b, a, (F)mask);
#else
  return PICK(mask, a, b);
#endif
}

/* These give `b` if either operand is NaN, which is just what x86's one instruction does. */
INLINE F WIDE(lesser_f32)(F a, F b) {
#if (N == 8 && defined(__AVX__)) || (N == 16 && defined(__AVX512F__))
  __asm__("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
#else
  return PICK(a < b, a, b);
#endif
}

INLINE F WIDE(greater_f32)(F a, F b) {
#if (N == 8 && defined(__AVX__)) || (N == 16 && defined(__AVX512F__))
  __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
#else
  return PICK(a > b, a, b);
#endif
}

/* A NaN in either operand gives NaN. */
INLINE F WIDE(max_f32)(F a, F b) {
#if N == 8 && defined(__AVX__)
  return (F)((I)__builtin_ia32_maxps256(b, a) | (b != b));
#elif N == 16 && defined(__AVX512F__)
  u16 is_number;
  __asm__("vcmpordps %1, %1, %0" : "=Yk"(is_number) : "v"(b));
  __asm__("vmaxps %1, %0, %0%{%2%}" : "+v"(b) : "v"(a), "Yk"(is_number));
  return b;
#else
  return PICK((b > a) | (b != b), b, a);
#endif
}

/* NaN stays NaN. */
INLINE F WIDE(clamp)(F x, f32 limit) {
#if N == 8 && defined(__AVX__)
  return __builtin_ia32_minps256(ALL(limit), __builtin_ia32_maxps256(ALL(-limit), x));
#else
  x = PICK(x < -limit, ALL(-limit), x);
  return PICK(x > limit, ALL(limit), x);
#endif
}

#if N > 1
/* `LOAD_LANES` for words. A masked load touches no memory in the lanes that it leaves out. */
INLINE I WIDE(load_words)(const void *words, i64 first, i64 last) {
#if (N == 16 && defined(__AVX512F__)) || ((N == 8 || N == 4) && defined(__AVX2__))
  I x;
  if (first > last) return (I){0};
#if N == 16
  u16 mask = (2u << last) - (1u << first);
  __asm__("vmovdqu32 %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(LOAD(I, words)), "Yk"(mask));
#else
  const I lanes = LOAD(I, ((const i32[]){0, 1, 2, 3, 4, 5, 6, 7}));
  I mask = (lanes >= (i32)first) & (lanes <= (i32)last);
  __asm__("vpmaskmovd %1, %2, %0" : "=x"(x) : "m"(LOAD(I, words)), "x"(mask));
#endif
  return x;
#else
  return LOAD_LANES(I, (const i32 *)words, first, last);
#endif
}
#endif

INLINE F WIDE(sqrt_f32)(F x) {
#if (N == 8 && defined(__AVX__)) || (N == 16 && defined(__AVX512F__))
  __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x));
  return x;
#elif N == 4 && defined(__aarch64__)
  __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
  return x;
#else
  EACH_LANE x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

#define HORNER(p, x, c) p = WIDE(fma_f32)(ALL(c), p, x)

/* For `f` from -1/2 to 1/2. */
INLINE F WIDE(exp2_of_fraction)(F f) {
  F p = ALL(0.00015353362f);
  HORNER(p, f, 0.0013398875f);
  HORNER(p, f, 0.00961843692f);
  HORNER(p, f, 0.0555033237f);
  HORNER(p, f, 0.240226477f);
  HORNER(p, f, 0.693147182f);
  HORNER(p, f, 1.0f);
  return p;
}

INLINE F WIDE(exp2_f32)(F x) {
#if N == 16 && defined(__AVX512DQ__)
  F f, result;
  u16 is_visible; /* The other lanes are set to zero: an underflow is slow on some processors. */
  __asm__("vreduceps $8, %1, %0" : "=v"(f) : "v"(x));
  __asm__("vcmpnltps %2, %1, %0" : "=Yk"(is_visible) : "v"(x), "v"(ALL(-160.0f)));
  __asm__("vscalefps %2, %1, %0%{%3%}%{z%}"
          : "=v"(result) : "v"(WIDE(exp2_of_fraction)(f)), "v"(x - f), "Yk"(is_visible));
  return result;
#else
  /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits, here with twice the bias. */
  const f32 magic = 0x1.8p23f + 254;
  x = WIDE(clamp)(x, 254);
  F rounded = x + magic, p = WIDE(exp2_of_fraction)(x - (rounded - magic));
  /* Two half powers reach subnormals and infinity. For -inf they are exactly zero. */
  U half = (U)rounded >> 1 << 23;
  return p * (F)half * (F)(((U)rounded << 23) - half);
#endif
}

INLINE F WIDE(log2_f32)(F x) {
  I is_subnormal = x < 0x1p-126f;
  I bits = (I)PICK(is_subnormal, x * 0x1p24f, x);
  I exponent = (bits - 0x3f3504f3) >> 23; /* Leaves a mantissa between sqrt(1/2) and sqrt(2). */
  F m = (F)(bits - (I)((U)exponent << 23)), s = (m - 1) / (m + 1), z = s * s, p = ALL(0.340783089f);
  HORNER(p, z, 0.41166991f);
  HORNER(p, z, 0.577083647f);
  HORNER(p, z, 0.961796701f);
  HORNER(p, z, 2.88539004f);
  F result = WIDE(fma_f32)(__builtin_convertvector(exponent - (is_subnormal & 24), F), p, s);
  result = PICK(x < __builtin_inff(), result, x);
  result = PICK(x < 0, ALL(__builtin_nanf("")), result);
  return PICK(x == 0, ALL(-__builtin_inff()), result);
}

INLINE F WIDE(sin_f32)(F x) {
  /* Cody-Waite range reduction in float64. Pi's high part has 27 bits, so its product is exact. */
  const f64 magic = 0x1.8p52;
  D wide = __builtin_convertvector(x, D), rounded = wide * 0x1.45f306dc9c883p-2 + magic;
  D turns = rounded - magic;
  F r = __builtin_convertvector(wide - turns * 0x1.921fb54p1 - turns * 0x1.10b4611a62633p-29, F);
  F z = r * r, p = ALL(-2.39084201e-08f);
  HORNER(p, z, 2.75265756e-06f);
  HORNER(p, z, -0.000198408932f);
  HORNER(p, z, 0.00833333097f);
  HORNER(p, z, -0.166666672f);
  F result = PICK(z == 0, r, WIDE(fma_f32)(r, p * z, r));
  result = (F)((U)result ^ __builtin_convertvector((WIDE(u64))rounded, U) << 31);
  I is_huge = (F)((U)x & 0x7fffffff) > 0x1p24f;
  i32 any = 0;
  EACH_LANE any |= is_huge[i];
  if (__builtin_expect(any, 0))
    EACH_LANE if (is_huge[i]) result[i] = __builtin_sinf(x[i]);
  return PICK(x == 0, x, result);
}

INLINE F WIDE(from_float16)(H x) {
#if N == 8 && defined(__F16C__) && !defined(__clang__)
  return __builtin_ia32_vcvtph2ps256((WIDE(i16))x);
#elif N == 16 && defined(__AVX512F__) && !defined(__clang__)
  return __builtin_ia32_vcvtph2ps512_mask((WIDE(i16))x, (F){0}, -1, 4);
#else
  U bits = __builtin_convertvector(x, U), size = (bits & 0x7fff) << 13;
  F finite = (F)size * 0x1p112f;
  return (F)((U)PICK(finite >= 0x1p16f, (F)(size | 0x7f800000), finite) | bits >> 15 << 31);
#endif
}

/* Both narrowings round to the nearest, and ties to even. */
INLINE H WIDE(to_float16)(F x) {
  U size = (U)x & 0x7fffffff;
  U normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  U result = SELECT(U, I, (F)size < 0x1p-14f, (U)((F)size + 0.5f) - 0x3f000000, normal);
  result = SELECT(U, I, (F)size >= 0x1p16f, (U){0} + 0x7c00, result);
  result = SELECT(U, I, x != x, (U){0} + 0x7e00, result);
  return __builtin_convertvector(result | (U)x >> 31 << 15, H);
}

INLINE H WIDE(to_bfloat16)(F x) {
  U rounded = (U)x + 0x7fff + ((U)x >> 16 & 1);
  return __builtin_convertvector(SELECT(U, I, x != x, (U)x | 0x400000, rounded) >> 16, H);
}

#undef N
