// The blocked product: pack a block of the right operand, then run every tile of rows over it.
#include "kernels/fused_moe/cpu/gemm/product.h"

#include "kernels/fused_moe/cpu/gemm/amx.h"
#include "kernels/fused_moe/cpu/gemm/panels.h"
#include "kernels/fused_moe/cpu/gemm/prefetcher.h"
#include "kernels/fused_moe/cpu/row_kernels.h"

namespace pmo::PMO_ISA {
namespace {

using cpu::Product;
using cpu::Rows;

// Rows of the left operand against a whole block: to[:, :width] = earlier + left @ panels, from `first_step` on.
struct Strip {
  Rows left;
  const Panel* panels;
  int64_t first_step, steps;
  Rows earlier;  // float32, or null
  Rows to;
  int64_t width;
  bool streams;

  PMO_INLINE Strip From(int row) const {
    return {left.From(row), panels, first_step, steps, earlier.data ? earlier.From(row) : earlier,
            to.From(row),   width,  streams};
  }
};

constexpr bool kCanStream = kPanelColumns * sizeof(float) >= kCacheLine;  // it pays only for whole lines

template <int kRows>
using Tile = Floats[kRows][kPanelVectors];

// All of `low`, then all of `high`, as bfloat16.
template <bool kPairs, size_t... kLane>
PMO_INLINE Words Narrowed(Floats low, Floats high, std::index_sequence<kLane...>) {
  if constexpr (kPairs) return RoundToHalves(low, high);
  return BitCast<Words>(__builtin_shufflevector(BitCast<Halves>(RoundToBFloat16(low)),
                                                BitCast<Halves>(RoundToBFloat16(high)), (2 * kLane + 1)...));
}

template <bool kPairs, int kRows>
PMO_INLINE void StoreBFloat16Tile(const Tile<kRows>& sums, Rows to) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int i = 0; i < kPanelVectors; i += 2) {
      StoreAs(to.Row<BFloat16>(row) + i * kLanes,
              Narrowed<kPairs>(sums[row][i], sums[row][i + 1], std::make_index_sequence<2 * kLanes>()));
    }
  }
}

template <bool kStreams = false, int kRows>
PMO_INLINE void StoreFloatTile(const Tile<kRows>& sums, Rows to) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < kPanelVectors; ++i) {
      float* const place = to.Row<float>(row) + i * kLanes;
      kStreams ? Stream(place, sums[row][i]) : Store(place, sums[row][i]);
    }
  }
}

template <bool kPairs, int kRows>
PMO_INLINE void StoreTile(const Tile<kRows>& sums, Rows to, int64_t width, bool streams) {
  if (width >= kPanelColumns && streams) return StoreFloatTile<true>(sums, to);
  if (width >= kPanelColumns && to.dtype == DType::kFloat32) return StoreFloatTile(sums, to);
  if (width >= kPanelColumns && to.dtype == DType::kBFloat16) return StoreBFloat16Tile<kPairs>(sums, to);
  float floats[kRows * kPanelColumns];
  const Rows tile{floats, DType::kFloat32, kPanelColumns};
  StoreFloatTile(sums, tile);
  for (int row = 0; row < kRows; ++row) CopyRow(tile.From(row), std::min<int64_t>(width, kPanelColumns), to.From(row));
}

template <bool kPairs, int kRows>
PMO_INLINE void AddStep(const char* factors, int64_t row_bytes, const uint32_t* words, Tile<kRows>& sums) {
  Floats right[kPanelVectors];
#pragma GCC unroll 4
  for (int i = 0; i < kPanelVectors; ++i) right[i] = LoadAs<Floats>(words + i * kLanes);
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    const Floats factor = Broadcast(LoadAs<float>(factors + row * row_bytes));
#pragma GCC unroll 4
    for (int i = 0; i < kPanelVectors; ++i) {
      if constexpr (kPairs) {
        sums[row][i] = AddPairProducts(factor, right[i], sums[row][i]);
      } else {
        sums[row][i] = MultiplyAdd(factor, right[i], sums[row][i]);
      }
    }
  }
}

// Not inlined, so that the loops around it do not compete for its registers.
template <bool kPairs, int kRows>
__attribute__((noinline)) void MultiplyStrip(const Strip& strip, Prefetcher& prefetcher) {
  const char* const factors = static_cast<const char*>(strip.left.data);
  const int64_t row_bytes = strip.left.stride * (kPairs ? 2 : 4), steps = strip.steps;
  const int size = SizeOf(strip.to.dtype);
  const Panel* panel = strip.panels;
  for (int64_t column = 0; column < strip.width; column += kPanelColumns, ++panel) {
    char* const to = static_cast<char*>(strip.to.data) + column * size;
    for (int i = 0; i < kPanelColumns * size && !strip.streams; i += kCacheLine) {
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) __builtin_prefetch(to + row * strip.to.stride * size + i, 1);
    }
    Tile<kRows> sums = {};
    int64_t step = strip.first_step;
    for (; step + kStepsPerFetch <= steps; step += kStepsPerFetch) {
      prefetcher.Fetch();
#pragma GCC unroll 4
      for (int i = 0; i < kStepsPerFetch; ++i)
        AddStep<kPairs>(factors + 4 * (step + i), row_bytes, (*panel)[step + i], sums);
    }
    if (step < steps) prefetcher.Fetch();
    for (; step < steps; ++step) AddStep<kPairs>(factors + 4 * step, row_bytes, (*panel)[step], sums);
    if (strip.earlier.data) {
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
        for (int i = 0; i < kPanelVectors; ++i)
          sums[row][i] += Load(strip.earlier.Row<float>(row) + column + i * kLanes);
      }
    }
    StoreTile<kPairs>(sums, {to, strip.to.dtype, strip.to.stride}, strip.width - column, strip.streams);
  }
}

// Calls body(first row, rows). The heights are even, because a strip of a row or two takes nearly as long as a full
// one.
template <typename Body>
PMO_INLINE void ForEachStrip(int rows, int most_rows, Body body) {
  for (int row = 0, strips_left = CeilDiv(rows, most_rows); strips_left > 0; --strips_left) {
    const int height = CeilDiv(rows - row, strips_left);
    body(row, height);
    row += height;
  }
}

template <bool kPairs>
void MultiplyOnVectors(const Strip& all, int rows, Prefetcher& prefetcher) {
  ForEachStrip(rows, kTileRows, [&](int row, int height) {
    VisitRows<kTileRows>(
        height, [&](auto constant) { MultiplyStrip<kPairs, decltype(constant)::value>(all.From(row), prefetcher); });
  });
}

// The vector kernel then adds the steps that fill no tile, and stores the sums in their dtype.
template <bool kPairs>
void MultiplyOnTiles(const Strip& all, int rows, Prefetcher& prefetcher) {
  alignas(kCacheLine) amx::StripSums sums;
  ForEachStrip(rows, amx::kStripRows, [&](int row, int height) {
    Strip rest = all.From(row);
    rest.first_step = rest.steps / amx::kSide * amx::kSide;
    amx::MultiplyStrip(rest.left, height, rest.panels, rest.first_step, rest.width, rest.earlier, sums, prefetcher);
    rest.earlier = {sums, DType::kFloat32, amx::kSumsStride};
    MultiplyOnVectors<kPairs>(rest, height, prefetcher);
  });
}

template <bool kPairs, bool kTiles = false>
void MultiplyBlocks(const Product& product) {
  Panel* const panels = static_cast<Panel*>(product.workspace);
  ForEachBlock(product, kBlockSteps * kStepDepth<kPairs>, [&](const Block& block, const Block& next) {
    Pack<kPairs>(product.right, block, panels);
    const int64_t steps = CeilDiv(block.depth, kStepDepth<kPairs>);
    const bool finishes = product.result.data && block.first_row + block.depth == product.right.depth;
    const int64_t column = block.first_column - product.first_column;
    const Rows sums = product.sums.From(0, column);
    const Strip all{product.left.From(0, block.first_row),
                    panels,
                    0,
                    steps,
                    product.accumulate || block.first_row > 0 ? sums : Rows{},
                    finishes ? product.result.From(0, column) : sums,
                    finishes ? block.width : RoundUp(block.width, kPanelColumns),
                    finishes && product.streams && kCanStream};
    // How often the loops will call Fetch: a strip of tiles does so twice a panel for each 16 steps.
    const int64_t fetches = kTiles ? CeilDiv(product.rows, amx::kStripRows) * 2 * CeilDiv(steps, amx::kSide)
                                   : CeilDiv(product.rows, kTileRows) * CeilDiv(steps, kStepsPerFetch);
    Prefetcher prefetcher(product.right, next, fetches * CeilDiv(block.width, kPanelColumns));
    if constexpr (kTiles) {
      MultiplyOnTiles<kPairs>(all, product.rows, prefetcher);
    } else {
      MultiplyOnVectors<kPairs>(all, product.rows, prefetcher);
    }
  });
  if (product.streams) FinishStreaming();
}

template <bool kPairs, typename T>
void TransposeRows(Rows from, int64_t rows, int64_t columns, Rows to) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes * kStepDepth<kPairs>) {
      Words square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        const int64_t k = row + i * kStepDepth<kPairs>;
        square[i] = StepOfColumns<kPairs>(from.Row<T>(k) + column, from.stride, rows - k, kLanes);
      }
      Transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) StoreAs(to.Row<T>(column + i) + row, square[i]);
    }
  }
}

}  // namespace

void Multiply(const Product& product) {
  if (product.left.dtype == DType::kFloat32) return MultiplyBlocks<false>(product);
  if constexpr (kCanPair) {
    if (product.rows < amx::kSide || !HasAmx()) return MultiplyBlocks<kCanPair>(product);
    [[maybe_unused]] const amx::Tiles tiles;
    MultiplyBlocks<kCanPair, kCanPair>(product);
  }
}

void TransposeOperand(Rows from, int64_t rows, int64_t columns, Rows to) {
  if (from.dtype == DType::kFloat32) return TransposeRows<false, float>(from, rows, columns, to);
  if constexpr (kCanPair) TransposeRows<kCanPair, BFloat16>(from, rows, columns, to);
}

}  // namespace pmo::PMO_ISA
