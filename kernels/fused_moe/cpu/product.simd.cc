// The blocked product: pack a block of the right operand, then run every tile of rows over it.
#include "kernels/fused_moe/cpu/product.h"

#include "kernels/fused_moe/cpu/panels.h"
#include "kernels/fused_moe/cpu/prefetcher.h"
#include "kernels/fused_moe/cpu/row_kernels.h"

namespace pmo::PMO_ISA {
namespace {

using cpu::Product;
using cpu::Rows;

// Where a tile's sums go: to[:, :width] = earlier + sums.
struct TileOutput {
  Rows earlier;  // float32, or null
  Rows to;
  int64_t width;
  bool uncached;  // `to` is a tensor, so its lines are fetched while the tile is multiplied
};

// All of `low`, then all of `high`, as bfloat16.
template <bool kPairs, size_t... kLane>
PMO_INLINE Words Narrowed(Floats low, Floats high, std::index_sequence<kLane...>) {
  if constexpr (kPairs) return RoundToHalves(low, high);
  return BitCast<Words>(__builtin_shufflevector(BitCast<Halves>(RoundToBFloat16(low)),
                                                BitCast<Halves>(RoundToBFloat16(high)), (2 * kLane + 1)...));
}

template <bool kPairs, int kRows>
PMO_INLINE void StoreBFloat16Tile(const Floats (&sums)[kRows][kPanelVectors], Rows to) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 2
    for (int i = 0; i < kPanelVectors; i += 2) {
      StoreAs(to.Row<BFloat16>(row) + i * kLanes,
              Narrowed<kPairs>(sums[row][i], sums[row][i + 1], std::make_index_sequence<2 * kLanes>()));
    }
  }
}

template <int kRows>
PMO_INLINE void StoreFloatTile(const Floats (&sums)[kRows][kPanelVectors], Rows to) {
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < kPanelVectors; ++i) Store(to.Row<float>(row) + i * kLanes, sums[row][i]);
  }
}

void StoreAnyTile(const float* sums, int rows, const TileOutput& output) {
  for (int row = 0; row < rows; ++row) {
    CopyRow({const_cast<float*>(sums) + row * kPanelColumns, DType::kFloat32, 0}, output.width, output.to.From(row));
  }
}

template <bool kPairs, int kRows = kTileRows>
PMO_INLINE void MultiplyTile(int rows, Rows left, const Panel& panel, int64_t steps, const TileOutput& output,
                             Prefetcher& prefetcher) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyTile<kPairs, kRows - 1>(rows, left, panel, steps, output, prefetcher);
  }
  const char* const factors = static_cast<const char*>(left.data);
  const int64_t row_bytes = left.stride * (kPairs ? 2 : 4);
  for (int row = 0; row < kRows && output.uncached; ++row) {
    const char* const to = static_cast<const char*>(output.to.From(row).data);
    for (int i = 0; i < kPanelColumns * SizeOf(output.to.dtype); i += kCacheLine) __builtin_prefetch(to + i, 1);
  }
  Floats sums[kRows][kPanelVectors] = {};
  const auto add = [&](int64_t step) __attribute__((always_inline)) {
    Floats right[kPanelVectors];
#pragma GCC unroll 4
    for (int i = 0; i < kPanelVectors; ++i) right[i] = LoadAs<Floats>(&panel[step][i * kLanes]);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = Broadcast(LoadAs<float>(factors + row * row_bytes + 4 * step));
#pragma GCC unroll 4
      for (int i = 0; i < kPanelVectors; ++i) {
        if constexpr (kPairs) {
          sums[row][i] = AddPairProducts(factor, right[i], sums[row][i]);
        } else {
          sums[row][i] = MultiplyAdd(factor, right[i], sums[row][i]);
        }
      }
    }
  };
  int64_t step = 0;
  for (; step + kStepsPerFetch <= steps; step += kStepsPerFetch) {
    prefetcher.Fetch();
#pragma GCC unroll 4
    for (int i = 0; i < kStepsPerFetch; ++i) add(step + i);
  }
  if (step < steps) prefetcher.Fetch();
  for (; step < steps; ++step) add(step);
  if (output.earlier.data) {
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int i = 0; i < kPanelVectors; ++i) sums[row][i] += Load(output.earlier.Row<float>(row) + i * kLanes);
    }
  }
  if (output.width == kPanelColumns && output.to.dtype == DType::kFloat32) return StoreFloatTile(sums, output.to);
  if (output.width == kPanelColumns && output.to.dtype == DType::kBFloat16)
    return StoreBFloat16Tile<kPairs>(sums, output.to);
  float tile[kRows * kPanelColumns];
  StoreFloatTile(sums, {tile, DType::kFloat32, kPanelColumns});
  StoreAnyTile(tile, kRows, output);
}

template <bool kPairs>
void MultiplyBlocks(const Product& product) {
  const int64_t depth = product.right.depth;
  Panel* const panels = static_cast<Panel*>(product.workspace);
  ForEachBlock(product, kBlockSteps * kStepDepth<kPairs>, [&](const Block& block, const Block& next) {
    Pack<kPairs>(product.right, block, panels);
    const int64_t steps = CeilDiv(block.depth, kStepDepth<kPairs>), panel_count = CeilDiv(block.width, kPanelColumns);
    const int64_t tiles = CeilDiv(product.rows, kTileRows) * panel_count;
    const bool finishes = product.result.data && block.first_row + block.depth == depth;
    Prefetcher prefetcher(product.right, next, tiles * CeilDiv(steps, kStepsPerFetch));
    for (int row = 0; row < product.rows; row += kTileRows) {
      for (int panel = 0; panel < panel_count; ++panel) {
        const int64_t column = block.first_column - product.first_column + panel * kPanelColumns;
        const Rows sums = product.sums.From(row, column);
        const TileOutput output{product.accumulate || block.first_row > 0 ? sums : Rows{},
                                finishes ? product.result.From(row, column) : sums,
                                finishes ? std::min<int64_t>(kPanelColumns, product.width - column) : kPanelColumns,
                                finishes};
        MultiplyTile<kPairs>(product.rows - row, product.left.From(row, block.first_row), panels[panel], steps, output,
                             prefetcher);
      }
    }
  });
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
  if constexpr (kCanPair) MultiplyBlocks<kCanPair>(product);
}

void TransposeOperand(Rows from, int64_t rows, int64_t columns, Rows to) {
  if (from.dtype == DType::kFloat32) return TransposeRows<false, float>(from, rows, columns, to);
  if constexpr (kCanPair) TransposeRows<kCanPair, BFloat16>(from, rows, columns, to);
}

}  // namespace pmo::PMO_ISA
