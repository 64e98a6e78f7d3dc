/* Types for generated kernels. No system header: NVRTC has none, and they cost compile time. */
#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

/* In a register, a half float takes a whole word. */
struct f16 { u32 bits; };
struct bf16 { u32 bits; };

#if defined(__CUDACC__) || defined(__HIP__)
#define DEVICE static __device__ __forceinline__
#define MEMBER __device__ __forceinline__
#define INLINED __attribute__((always_inline))
#define UNROLL(count) _Pragma(TEXT(unroll(count)))
#define TEXT(x) #x
#else
#define DEVICE static inline __attribute__((unused))
#define MEMBER
#define INLINED
#define UNROLL(count)
#endif
#define EACH(count) UNROLL(count) for (i32 i = 0; i < (count); i++)

#ifdef WAVEFRONT
enum { THREADS = 256, WARP = WAVEFRONT };
#else
enum { THREADS = 256, WARP = 32 };
#endif
/* A block's shared memory starts with a window of the plan's words, and each thread's cursor. */
enum { WINDOW = 2 * THREADS, RESERVED_BYTES = 8 * WINDOW + 16 * THREADS };
enum { PRODUCER_THREADS = 128 }; /* Registers move between whole groups of four warps. */
enum { ALL_WORKERS, FIRST_TURN, SECOND_TURN, WHOLE_BLOCK, SOME_WORKERS }; /* Barriers. */
/* A stream is read once, and so does not push other data out of the caches. */
enum Space { SHARED, GLOBAL, STREAM };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

/* Bytes lie four to a word, so that whole words can be loaded, masked and multiplied. */
template <class T, i32 N> constexpr bool IS_PACKED = (is_same<T, u8> || is_same<T, i8>) && N % 4 == 0;

template <class T, i32 N, bool = IS_PACKED<T, N>> struct Vec {
  T lanes[N];
  MEMBER T &operator[](i32 i) { return lanes[i]; }
  MEMBER const T &operator[](i32 i) const { return lanes[i]; }
};

template <class T, i32 N> struct Vec<T, N, true> {
  u32 words[N / 4];
  MEMBER T &operator[](i32 i) { return *(T *)((u8 *)words + i); }
  MEMBER const T &operator[](i32 i) const { return *(const T *)((const u8 *)words + i); }
};

template <i32 N> struct alignas(4 * N) Words { u32 words[N]; };

/* A dense array of half floats, which bulk copies read in boxes of `box_rows` x `PANEL_WIDTH`. */
enum { TENSOR_RANK = 4, PANEL_WIDTH = 64 };
struct Tensor { const u16 *address; u32 sizes[TENSOR_RANK], box_rows; };
struct alignas(128) TensorMap { u32 words[32]; }; /* The same, in the hardware's own format. */

template <class T> constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_float = is_same<T, f32> || is_same<T, f64>;
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <bool IS_WIDE> struct Carrier { typedef u32 Type; };
template <> struct Carrier<true> { typedef u64 Type; };
/* Holds the bits of a T, and wraps. */
template <class T> using Bits = typename Carrier<sizeof(T) == 8>::Type;

template <class To, class From> DEVICE To same_bits(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}
