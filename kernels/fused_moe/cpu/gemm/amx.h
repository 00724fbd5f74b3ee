// Products on Intel's AMX tile registers, which only run if HasAmx(). Assembly, as in bfloat16_pairs.h.
// A tile is 16 rows of 64 bytes: 16 steps of 16 rows of the left operand, or of 16 columns of a panel.
#pragma once

#include "kernels/fused_moe/cpu/gemm/panels.h"
#include "kernels/fused_moe/cpu/gemm/prefetcher.h"

namespace pmo::PMO_ISA::amx {

constexpr int kSide = 16, kStripRows = 2 * kSide;
constexpr int kSumsStride = kBlockColumns + kSide;  // an odd number of cache lines
using StripSums = float[kStripRows][kSumsStride];

#ifdef __AVX512F__
#define PMO_LOAD_TILE(tile, from, row_bytes) \
  asm volatile("tileloadd (%0,%1), %%tmm" #tile::"r"(from), "r"(int64_t{row_bytes}) : "memory")
#define PMO_STORE_TILE(tile, to) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1)" ::"r"(to), "r"(int64_t{kSumsStride * 4}) : "memory")

// While it lives, this thread's eight tiles have their full size.
struct Tiles {
  Tiles() {
    alignas(kCacheLine) struct {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
    } shapes;
    asm volatile("ldtilecfg (%0)" ::"r"(&shapes) : "memory");
  }
  ~Tiles() { asm volatile("tilerelease"); }  // or each context switch would save 8 KiB
};

// sums = earlier + left @ panels, for 16 to 32 rows and a multiple of 16 steps. `earlier` may be null.
// With under 32 rows the two halves overlap, so that no tile reads beyond the operands.
PMO_INLINE void MultiplyStrip(cpu::Rows left, int rows, const Panel* panels, int64_t steps, int64_t width,
                              cpu::Rows earlier, StripSums& sums, Prefetcher& prefetcher) {
  constexpr int64_t kPanelRowBytes = sizeof(panels[0][0]);
  const int lower = rows - kSide;
  for (int64_t column = 0; column < RoundUp(width, kPanelColumns); column += 2 * kSide) {
    if (earlier.data) {
      PMO_LOAD_TILE(0, earlier.Row<float>(0) + column, earlier.stride * 4);
      PMO_LOAD_TILE(1, earlier.Row<float>(0) + column + kSide, earlier.stride * 4);
      PMO_LOAD_TILE(2, earlier.Row<float>(lower) + column, earlier.stride * 4);
      PMO_LOAD_TILE(3, earlier.Row<float>(lower) + column + kSide, earlier.stride * 4);
    } else {
      asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
    }
    for (int64_t step = 0; step < steps; step += kSide) {
      const uint32_t* const right = &panels[column / kPanelColumns][step][column % kPanelColumns];
      PMO_LOAD_TILE(4, left.Row<BFloat16>(0) + 2 * step, left.stride * 2);
      PMO_LOAD_TILE(6, right, kPanelRowBytes);
      asm volatile("tdpbf16ps %tmm6, %tmm4, %tmm0");
      PMO_LOAD_TILE(7, right + kSide, kPanelRowBytes);
      asm volatile("tdpbf16ps %tmm7, %tmm4, %tmm1");
      PMO_LOAD_TILE(5, left.Row<BFloat16>(lower) + 2 * step, left.stride * 2);
      asm volatile("tdpbf16ps %tmm6, %tmm5, %tmm2; tdpbf16ps %tmm7, %tmm5, %tmm3");
      prefetcher.Fetch();
    }
    PMO_STORE_TILE(0, &sums[0][column]);
    PMO_STORE_TILE(1, &sums[0][column + kSide]);
    PMO_STORE_TILE(2, &sums[lower][column]);
    PMO_STORE_TILE(3, &sums[lower][column + kSide]);
  }
}

#undef PMO_LOAD_TILE
#undef PMO_STORE_TILE
#else
// Named by templates that are never instantiated.
struct Tiles {
  Tiles();
};
void MultiplyStrip(cpu::Rows, int, const Panel*, int64_t, int64_t, cpu::Rows, StripSums&, Prefetcher&);
#endif

}  // namespace pmo::PMO_ISA::amx
