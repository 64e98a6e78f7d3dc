/* Dot instructions: each lane of `total` gains the sum of four bytes' worth of products.
 * `a` holds a group for each lane, and `b` one group in every lane. */

#if defined(__AVX512VNNI__) && defined(__AVX512VL__)
#define VNNI(name, total, a, b) __asm__(name " %2, %1, %0" : "+v"(total) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__)
#define VNNI(name, total, a, b) \
  __asm__("%{vex%} " name " %2, %1, %0" : "+x"(total) : "x"(a), "x"(b))
#endif

#if defined(__AVX2__)
#define X86(name, result, a, b) __asm__(name " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b))
/* One asm statement, or GCC copies the accumulators between registers and spills them. */
#define X86_ADD(multiply, add, total, a, b) ({ __typeof__(total) product; \
  __asm__(multiply " %3, %2, %1; " add " %1, %0, %0" \
          : "+v"(total), "=&v"(product) : "v"(PINNED(a)), "v"(PINNED(b))); })
#define HALVES(total) typedef i16 Halves __attribute__((vector_size(sizeof total)))

/* Unsigned by signed bytes, in two 16-bit sums a lane, which must not overflow. */
#define dot_u8_pairs(total, a, b) X86_ADD("vpmaddubsw", "vpaddw", total, a, b)
#define dot_u8_pairs_finish(total) ({ HALVES(total); \
  X86("vpmaddwd", total, total, (Halves){0} + 1); })
#endif

#if defined(VNNI)
#define dot_u8(total, a, b) VNNI("vpdpbusd", total, a, b)
#define dot_i16(total, a, b) VNNI("vpdpwssd", total, a, b)
#define dot_i8(total, a, b) ({ __typeof__(total) excess = {0}, bias = excess + (i32)0x80808080; \
  dot_u8(excess, bias, b); dot_u8(total, (__typeof__(total))a ^ bias, b); total -= excess; })
#elif defined(__AVX2__)
#define dot_i16(total, a, b) X86_ADD("vpmaddwd", "vpaddd", total, a, b)
/* Even and odd bytes are multiplied separately: the usual `vpsignb` trick is wrong for -128. */
#define dot_i8(total, a, b) ({ HALVES(total); \
  dot_i16(total, (Halves)a << 8 >> 8, (Halves)b << 8 >> 8); \
  dot_i16(total, (Halves)a >> 8, (Halves)b >> 8); })
#define dot_u8(total, a, b) ({ HALVES(total); \
  dot_i16(total, (Halves)a & 255, (Halves)b << 8 >> 8); \
  dot_i16(total, (Halves)a >> 8 & 255, (Halves)b >> 8); })
#elif defined(__aarch64__)
#define dot_i16(total, a, b) ({ __typeof__(total) low, high; \
  __asm__("smull %0.4s, %2.4h, %3.4h\n smull2 %1.4s, %2.8h, %3.8h\n addp %0.4s, %0.4s, %1.4s" \
          : "=&w"(low), "=&w"(high) : "w"(a), "w"(b)); total += low; })
#if defined(__ARM_FEATURE_DOTPROD)
#define dot_i8(total, a, b) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b))
#else
#define dot_i8(total, a, b) ({ __typeof__(total) low, high; \
  __asm__("smull %0.8h, %3.8b, %4.8b\n smull2 %1.8h, %3.16b, %4.16b\n saddlp %0.4s, %0.8h\n" \
          "saddlp %1.4s, %1.8h\n addp %0.4s, %0.4s, %1.4s\n add %2.4s, %2.4s, %0.4s" \
          : "=&w"(low), "=&w"(high), "+w"(total) : "w"(a), "w"(b)); })
#endif
/* An unsigned byte is 128 more than the signed one with its top bit flipped. */
#define dot_u8(total, a, b) ({ __typeof__(total) excess = {0}, bias = excess + (i32)0x80808080; \
  dot_i8(excess, bias, b); dot_i8(total, (__typeof__(total))a ^ bias, b); total -= excess; })
#endif
#define dot_i8_u8(total, a, b) dot_u8(total, b, a)

#if defined(__AVX512BF16__)
#define dot_bf16(total, a, b) __asm__("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b))
#else
#define dot_bf16(total, a, b) ({ \
  typedef u32 Words __attribute__((vector_size(sizeof total))); \
  typedef __typeof__(total) Floats; \
  total += (Floats)((Words)a << 16) * (Floats)((Words)b << 16); \
  total += (Floats)((Words)a & 0xffff0000) * (Floats)((Words)b & 0xffff0000); })
#endif
