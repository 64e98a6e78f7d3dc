/* The instructions of amdgcn.h on the host, with the layouts of AMD's manuals. */
#pragma once
#include "emulator.h"

DEVICE u32 word_of_lane(u32 x, i32 lane) { return meet_warp({x}, WARP)[lane].words[0]; }

template <class T, i32 TOTALS, i32 N>
DEVICE void multiply_tiles(Vec<f32, TOTALS> &totals, Vec<u16, N> left, Vec<u16, N> right) {
  struct Fragments { u16 halves[2][16]; } own = {};
  EACH(N) {
    own.halves[0][i] = left[i];
    own.halves[1][i] = right[i];
  }
  const Offer *offers = meet_warp(same_bits<Offer>(own), WARP);
  const i32 lane = thread_number() % WARP;
  auto element = [&](i32 side, i32 line, i32 depth) {
    const i32 holder = WARP == 64 ? line + 16 * (depth / 4) : line + lane / 16 * 16;
    const u16 bits = ((const Fragments *)offers)[holder].halves[side][depth % N];
    return half_value(bits, is_same<T, bf16>);
  };
  EACH(TOTALS) {
    const i32 row = WARP == 64 ? 4 * (lane / 16) + i : 2 * i + lane / 16;
    f64 total = totals[i];
    for (i32 depth = 0; depth < 16; depth++)
      total += f64(element(0, row, depth)) * element(1, lane % 16, depth);
    totals[i] = total;
  }
}
