// Levels are multiplied as they are, and the scales of the rows and columns are applied to the finished sums.
#include "kernels/fused_moe/cpu/gemm/eight_bit.h"

#include "kernels/fused_moe/cpu/gemm/panels.h"
#include "kernels/fused_moe/cpu/gemm/prefetcher.h"

namespace pmo::PMO_ISA {
namespace {

using cpu::Product;
using cpu::Rows;
using cpu::RowScale;

// Each of these multiplies kDepth levels at once.
template <typename Left, typename Right>
struct FloatArithmetic {
  using Level = Right;
  using Sums = Floats;
  static constexpr int kDepth = kLanes;

  static PMO_INLINE Floats LoadLeft(Rows left, int row, int64_t k) { return Load(left.Row<Left>(row) + k); }
  static PMO_INLINE Floats LoadRight(const Level* from) { return Load(from); }
  static PMO_INLINE Floats Add(Floats left, Floats right, Floats sums) { return MultiplyAdd(left, right, sums); }
};

// AVX512-VNNI, as assembly for the reason that pairs.h gives. It wants one operand unsigned, so weights get 128 added,
// which ScaleSums takes off again. Sums may wrap meanwhile.
struct ByteArithmetic {
  using Level = Int8;
  using Sums = Words;
  static constexpr int kDepth = 4 * kLanes;

  static PMO_INLINE Words LoadLeft(Rows left, int row, int64_t k) {
    return LoadAs<Words>(left.Row<float>(row) + k / 4);
  }
  static PMO_INLINE Words LoadRight(const Level* from) { return LoadAs<Words>(from) ^ 0x80808080; }
  static PMO_INLINE Words Add([[maybe_unused]] Words left, [[maybe_unused]] Words right, Words sums) {
#ifdef __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(left));
#endif
    return sums;
  }
};

// Lane i of the result is the sum of the lanes of vectors[i], which is overwritten.
template <typename Vector>
PMO_INLINE Vector SumEach(Vector (&vectors)[kLanes]) {
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < half; ++i) {
      const Words a = BitCast<Words>(vectors[i]), b = BitCast<Words>(vectors[i + half]);
      vectors[i] = BitCast<Vector>(Zip<0>(a, b, std::make_index_sequence<kLanes>())) +
                   BitCast<Vector>(Zip<1>(a, b, std::make_index_sequence<kLanes>()));
    }
  }
  return vectors[0];
}

// With few rows, each sum is a dot product with a column as it is stored.
template <typename Arithmetic, int kRows = cpu::kFewRows>
void DotColumns(const Product& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return DotColumns<Arithmetic, kRows - 1>(product);
  }
  constexpr int kTogether = kLanes == 16 || kRows <= 2 ? 4 : 2;
  const int64_t depth = product.right.depth;
  const Rows left = product.left;
  const ByteMatrix<typename Arithmetic::Level> matrix(product.right.stored.data, depth, product.right.columns);
  for (int64_t column = 0; column < product.width; column += kLanes) {
    typename Arithmetic::Sums lanes[kRows][kLanes];
    for (int first = 0; first < kLanes; first += kTogether) {
      const auto* const levels = matrix.levels + (product.first_column + column + first) * depth;
      typename Arithmetic::Sums sums[kRows][kTogether] = {};
      for (int64_t line = 0; line < depth; line += kCacheLine) {
        for (int i = 0; i < kTogether; ++i)
          __builtin_prefetch(levels + (2 * kTogether) * depth + line * kTogether + i * kCacheLine);
#pragma GCC unroll 4
        for (int64_t k = line; k < line + kCacheLine; k += Arithmetic::kDepth) {
#pragma GCC unroll 4
          for (int i = 0; i < kTogether; ++i) {
            const auto right = Arithmetic::LoadRight(levels + i * depth + k);
#pragma GCC unroll 4
            for (int row = 0; row < kRows; ++row) {
              sums[row][i] = Arithmetic::Add(Arithmetic::LoadLeft(left, row, k), right, sums[row][i]);
            }
          }
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kTogether; ++i) {
        lanes[i / kTogether][first + i % kTogether] = sums[i / kTogether][i % kTogether];
      }
    }
    for (int row = 0; row < kRows; ++row) StoreAs(product.sums.Row<float>(row) + column, SumEach(lanes[row]));
  }
}

// A step of these panels is four bytes of a column.
void PackBytes(const Int8* levels, int64_t stride, const Block& block, PanelCursor to) {
  for (int64_t column = 0; column < RoundUp(block.width, kPanelColumns); column += kLanes) {
    for (int64_t k = 0; k < block.depth; k += ByteArithmetic::kDepth) {
      Words square[kLanes] = {};
      if (column < block.width) {
        const Int8* const corner = levels + (block.first_column + column) * stride + block.first_row + k;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = ByteArithmetic::LoadRight(corner + i * stride);
      }
      Transpose(square);
      uint32_t* const words = to(k / 4, column);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) StoreAs(words + i * kPanelColumns, square[i]);
    }
  }
}

template <int kRows = kTileRows>
PMO_INLINE void MultiplyByteTile(int rows, Rows left, const Panel& panel, int64_t steps, Rows to, bool accumulate,
                                 Prefetcher& prefetcher) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyByteTile<kRows - 1>(rows, left, panel, steps, to, accumulate, prefetcher);
  }
  Words sums[kRows][kPanelVectors] = {};
  for (int64_t step = 0; step < steps;) {
    prefetcher.Fetch();
    for (const int64_t end = std::min(steps, step + kStepsPerFetch); step < end; ++step) {
      Words right[kPanelVectors];
#pragma GCC unroll 4
      for (int i = 0; i < kPanelVectors; ++i) right[i] = LoadAs<Words>(&panel[step][i * kLanes]);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Words factor = Words{} + LoadAs<uint32_t>(left.Row<float>(row) + step);
#pragma GCC unroll 4
        for (int i = 0; i < kPanelVectors; ++i) sums[row][i] = ByteArithmetic::Add(factor, right[i], sums[row][i]);
      }
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int i = 0; i < kPanelVectors; ++i) {
      float* const place = to.Row<float>(row) + i * kLanes;
      StoreAs(place, accumulate ? sums[row][i] + LoadAs<Words>(place) : sums[row][i]);
    }
  }
}

void MultiplyByteBlocks(const Product& product) {
  const int64_t depth = product.right.depth;
  const ByteMatrix<Int8> matrix(product.right.stored.data, depth, product.right.columns);
  Panel* const panels = static_cast<Panel*>(product.workspace);
  ForEachBlock(product, 4 * kBlockSteps, [&](const Block& block, const Block& next) {
    PackBytes(matrix.levels, depth, block, {panels, 0, 0});
    const int64_t steps = block.depth / 4, panel_count = CeilDiv(block.width, kPanelColumns);
    const int64_t tiles = CeilDiv(product.rows, kTileRows) * panel_count;
    Prefetcher prefetcher(product.right, next, tiles * CeilDiv(steps, kStepsPerFetch));
    for (int row = 0; row < product.rows; row += kTileRows) {
      for (int panel = 0; panel < panel_count; ++panel) {
        const Rows sums = product.sums.From(row, block.first_column - product.first_column + panel * kPanelColumns);
        MultiplyByteTile(product.rows - row, product.left.From(row, block.first_row / 4), panels[panel], steps, sums,
                         block.first_row > 0, prefetcher);
      }
    }
  });
}

template <typename Level>
void ScaleSums(const Product& product, const RowScale* scales, bool integers) {
  const ByteMatrix<Level> matrix(product.right.stored.data, product.right.depth, product.right.columns);
  const float* const column_scales = matrix.scales + product.first_column;
  for (int row = 0; row < product.rows; ++row) {
    float* const sums = product.sums.Row<float>(row);
    const float scale = scales[row].scale;
    const uint32_t excess = 128u * scales[row].level_sum;
    for (int64_t column = 0, width = product.width; column < width; column += kLanes) {
      const Floats sum = integers ? ToFloats(BitCast<Ints>(LoadAs<Words>(sums + column) - excess))
                                  : Load(sums + column) * Level::kLoadedUnit;
      Store(sums + column, sum * Load(column_scales + column) * scale);
    }
  }
}

}  // namespace

void MultiplyLevels(const Product& product, const RowScale* scales, bool bytes) {
  VisitLevel(product.right.format, [&](auto level) {
    using Level = decltype(level);
    const bool few = product.rows <= cpu::kFewRows;
    if (kCanPair && bytes) {
      few ? DotColumns<ByteArithmetic>(product) : MultiplyByteBlocks(product);
    } else if (!few) {
      Multiply(product);
    } else if (kCanPair && product.left.dtype == DType::kBFloat16) {
      DotColumns<FloatArithmetic<BFloat16, Level>>(product);
    } else {
      DotColumns<FloatArithmetic<float, Level>>(product);
    }
    ScaleSums<Level>(product, scales, bytes);
  });
}

}  // namespace pmo::PMO_ISA
