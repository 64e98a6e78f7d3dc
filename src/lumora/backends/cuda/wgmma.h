/* Hopper's warpgroup matrix multiply (wgmma). An instruction lists each accumulator register. */
#pragma once

#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27" \
  ", %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43" \
  ", %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55" \
  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75" \
  ", %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99" \
  ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123" \
  ", %124, %125, %126, %127"

#define TOTAL(how, i) how(totals[(i) / 2 % 2 * ROW + ((i) / 4 * 2 + (i) % 2) * COLUMN])
#define TOTALS_4(how, i) TOTAL(how, i), TOTAL(how, i + 1), TOTAL(how, i + 2), TOTAL(how, i + 3)
#define TOTALS_8(how, i) TOTALS_4(how, i), TOTALS_4(how, i + 4)
#define TOTALS_16(how, i) TOTALS_8(how, i), TOTALS_8(how, i + 8)
#define TOTALS_32(how, i) TOTALS_16(how, i), TOTALS_16(how, i + 16)
#define TOTALS_64(how, i) TOTALS_32(how, i), TOTALS_32(how, i + 32)
#define TOTALS_128(how, i) TOTALS_64(how, i), TOTALS_64(how, i + 64)

/* `left` and `flags` are the text of operands, and the rest their values. */
#define WGMMA(columns, count, type, how, keeps, left, flags, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" NAMES_##count "}, " left ", " keeps ", 1, 1, " flags ";" \
               : TOTALS_##count(how, 0) : __VA_ARGS__)
#define WGMMA_OF_TYPE(columns, count, type, ...) \
  if constexpr (FRESH) WGMMA(columns, count, type, "=f", "0", __VA_ARGS__); \
  else WGMMA(columns, count, type, "+f", "1", __VA_ARGS__);
#define WGMMA_OF_SIZE(columns, count, ...) \
  if constexpr (N == columns && is_same<T, f16>) { \
    WGMMA_OF_TYPE(columns, count, "f16", __VA_ARGS__) \
  } \
  if constexpr (N == columns && is_same<T, bf16>) { \
    WGMMA_OF_TYPE(columns, count, "bf16", __VA_ARGS__) \
  }
/* Each size, with its totals in a thread and the numbers of the operands that follow them. */
#define WGMMA_SIZES(X) \
  X(16, 8, 8, 9, 10, 11, 12, 13) \
  X(32, 16, 16, 17, 18, 19, 20, 21) \
  X(64, 32, 32, 33, 34, 35, 36, 37) \
  X(128, 64, 64, 65, 66, 67, 68, 69) \
  X(256, 128, 128, 129, 130, 131, 132, 133)

template <class T, i32 N, i32 ROW, i32 COLUMN, bool FRESH, i32 FLIP_LEFT, i32 FLIP_RIGHT>
DEVICE void wgmma(f32 *totals, u64 left, u64 right) {
#define FROM_SHARED(columns, count, a, b, c, d, e, f) \
  WGMMA_OF_SIZE(columns, count, "%" #a ", %" #b, "%" #c ", %" #d, \
                "l"(left), "l"(right), "n"(FLIP_LEFT), "n"(FLIP_RIGHT))
  WGMMA_SIZES(FROM_SHARED)
}

template <class T, i32 N, i32 ROW, i32 COLUMN, bool FRESH, i32 FLIP_RIGHT>
DEVICE void wgmma(f32 *totals, const u32 *left, u64 right) {
#define FROM_REGISTERS(columns, count, a, b, c, d, e, f) \
  WGMMA_OF_SIZE(columns, count, "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e, "%" #f, \
                "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(FLIP_RIGHT))
  WGMMA_SIZES(FROM_REGISTERS)
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <i32 RUNNING> DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory");
}

/* wgmma reads shared memory through the async proxy, which a barrier alone does not order. */
DEVICE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <i32 N> DEVICE void settle(f32 *x) { EACH(N) asm volatile("" : "+f"(x[i])::"memory"); }
template <i32 N> DEVICE void settle(u32 *x) { EACH(N) asm volatile("" : "+r"(x[i])::"memory"); }
