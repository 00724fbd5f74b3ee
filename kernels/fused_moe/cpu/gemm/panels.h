// Copies a block of a product's right operand into the order that the inner loop reads, for *.simd.cc files.
// A step along the depth is one 32-bit word: a float32 or, with kPairs, two neighbouring bfloat16.
#pragma once

#include <algorithm>
#include <utility>

#include "kernels/formats/decoders.h"
#include "kernels/fused_moe/cpu/gemm/bfloat16_pairs.h"
#include "kernels/fused_moe/cpu/gemm/product.h"

namespace pmo::PMO_ISA {

constexpr int kTileRows = 6, kPanelVectors = kLanes == 16 ? 4 : 2;  // a tile's sums fill the registers
constexpr int kPanelColumns = kPanelVectors * kLanes;
// A block, its source and the next block's source fit the second-level cache together.
constexpr int kBlockSteps = 256, kBlockColumns = 128, kNarrowBlockColumns = std::max(2 * kPanelColumns, 32);
// The spare step keeps the panels from starting in one cache set.
using Panel = uint32_t[kBlockSteps + 1][kPanelColumns];
static_assert(sizeof(Panel) * kBlockColumns / kPanelColumns <= cpu::kProductWorkspaceBytes);

struct Block {
  int64_t first_row, depth, first_column, width;
};

PMO_INLINE Block Transposed(const Block& block) {
  return {block.first_column, block.width, block.first_row, block.depth};
}

// Calls body(block, the next one) for each block of the right operand. The one after the last has no columns.
// Plain weights are crossed in narrow blocks, while the left operand's slice stays in the cache. Otherwise blocks are
// wide and follow the depth, which is the order of quantised weights, and writes a result in longer runs.
template <typename Body>
PMO_INLINE void ForEachBlock(const cpu::Product& product, int64_t block_depth, Body body) {
  const bool across = product.right.format == Format::kPlain && !product.result.data;
  const int64_t block_width = across ? kNarrowBlockColumns : kBlockColumns;
  const int64_t depth = product.right.depth, end = product.first_column + product.width;
  const auto block_at = [&](int64_t row, int64_t column) {
    if (row >= depth) row = 0, column += block_width;
    if (across && column >= end && row + block_depth < depth) row += block_depth, column = product.first_column;
    return Block{row, std::min(block_depth, depth - row), column, std::min(block_width, end - column)};
  };
  for (Block block = block_at(0, product.first_column), next; block.width > 0; block = next) {
    next = across ? block_at(block.first_row, block.first_column + block_width)
                  : block_at(block.first_row + block_depth, block.first_column);
    body(block, next);
  }
}

// Where a piece of a block goes.
struct PanelCursor {
  Panel* panels;
  int64_t first_step, first_column;

  PMO_INLINE uint32_t* operator()(uint64_t step, uint64_t column) const {
    column += first_column;
    return &panels[column / kPanelColumns][first_step + step][column % kPanelColumns];
  }
};

template <bool kPairs>
constexpr int kStepDepth = kPairs ? 2 : 1;

// The low or high halves of two vectors, interleaved in runs of kRun lanes, within each span of kSpan lanes.
template <int kHalf, int kRun = 1, int kSpan = kLanes, size_t... kLane>
PMO_INLINE Words Zip(Words a, Words b, std::index_sequence<kLane...>) {
  return __builtin_shufflevector(a, b,
                                 (kLane / kSpan * kSpan + kHalf * kSpan / 2 + kLane % kSpan / (2 * kRun) * kRun +
                                  kLane % kRun + kLane / kRun % 2 * kLanes)...);
}

// Transposes each square of kSpan rows and lanes, as one whose elements are runs of kRun lanes, in rows kRun apart.
template <int kRun, int kSpan>
PMO_INLINE void TransposeRuns(Words (&rows)[kLanes]) {
#pragma GCC unroll 2
  for (int round = kRun; round < kSpan; round *= 2) {
    Words zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      const int square = i / (kSpan / 2) * kSpan, row = i % (kSpan / 2), to = square + row + row / kRun * kRun;
      const Words a = rows[square + row], b = rows[square + row + kSpan / 2];
      zipped[to] = Zip<0, kRun, kSpan>(a, b, std::make_index_sequence<kLanes>());
      zipped[to + kRun] = Zip<1, kRun, kSpan>(a, b, std::make_index_sequence<kLanes>());
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// In two stages, because AVX2 has no single instruction that interleaves lanes across 128 bits.
PMO_INLINE void Transpose(Words (&rows)[kLanes]) {
  TransposeRuns<4, kLanes>(rows);
  TransposeRuns<1, 4>(rows);
}

// One step of kLanes columns. Only `depth` rows and `width` columns exist; the rest are zeros.
template <bool kPairs, typename T>
PMO_INLINE Words StepOfColumns(const T* from, int64_t stride, int64_t depth, int64_t width) {
  const Floats first = depth > 0 ? Load(from, width) : Floats{};
  const Floats second = kPairs && depth > 1 ? Load(from + stride, width) : Floats{};
  if constexpr (!kPairs) {
    return BitCast<Words>(first);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return BitCast<Words>(first) >> 16 | BitCast<Words>(second);
  } else {
    return RoundToPairs(first, second);
  }
}

// kLanes steps of one stored row, of which `depth` elements exist.
template <bool kPairs, typename T>
PMO_INLINE Words StepsOfRow(const T* from, int64_t depth) {
  if constexpr (!kPairs) {
    return BitCast<Words>(Load(from, depth));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    if (depth >= 2 * kLanes) return LoadAs<Words>(from);
    Words padded{};
    std::memcpy(&padded, from, depth * sizeof(T));
    return padded;
  } else {
    return RoundToHalves(Load(from, depth), Load(from + kLanes, depth - kLanes));
  }
}

template <bool kPairs, typename T>
PMO_INLINE void PackRows(const T* from, int64_t stride, int64_t depth, int64_t width, PanelCursor to) {
  for (int64_t k = 0; k < depth; k += kStepDepth<kPairs>, from += kStepDepth<kPairs> * stride) {
    int64_t column = 0;
    for (; column + kPanelColumns <= width && k + kStepDepth<kPairs> <= depth; column += kPanelColumns) {
      uint32_t* const words = to(k / kStepDepth<kPairs>, column);
      for (int i = 0; i < kPanelColumns; i += kLanes) {
        StoreAs(words + i, StepOfColumns<kPairs>(from + column + i, stride, 2, kLanes));
      }
    }
    for (; column < width; column += kLanes) {
      StoreAs(to(k / kStepDepth<kPairs>, column),
              StepOfColumns<kPairs>(from + column, stride, depth - k, width - column));
    }
  }
}

// `from` is [width, depth]. Whole squares are written, which kBlockSteps leaves room for.
template <bool kPairs, typename T>
PMO_INLINE void PackTransposed(const T* from, int64_t stride, int64_t depth, int64_t width, PanelCursor to) {
  constexpr int kSquareDepth = kLanes * kStepDepth<kPairs>;
  for (int64_t column = 0; column < width; column += kLanes) {
    for (int64_t k = 0; k < depth; k += kSquareDepth) {
      const T* const corner = from + column * stride + k;
      Words square[kLanes];
      if (column + kLanes <= width && k + kSquareDepth <= depth) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = StepsOfRow<kPairs>(corner + i * stride, kSquareDepth);
      } else {
        Words edge[kLanes] = {};
        for (int i = 0; i < kLanes && column + i < width; ++i)
          edge[i] = StepsOfRow<kPairs>(corner + i * stride, depth - k);
        std::memcpy(square, edge, sizeof(square));
      }
      Transpose(square);
      uint32_t* const words = to(k / kStepDepth<kPairs>, column);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) StoreAs(words + i * kPanelColumns, square[i]);
    }
  }
}

using DecodedTile = float[kGroupRows][kStripColumns];

template <typename Decoder>
void DecodeTile(const cpu::Matrix& matrix, int64_t group, int64_t column, bool permuted, DecodedTile& tile) {
  const int64_t rows = matrix.transposed ? matrix.columns : matrix.depth;
  const int64_t columns = matrix.transposed ? matrix.depth : matrix.columns;
  for (int lane = 0; lane < kStripColumns; lane += kLanes) {
    const Decoder decoder(matrix.format, matrix.stored.data, rows, columns, column + lane);
    decoder.Prefetch(group + rows / kGroupRows);
    decoder.ForEachWeight(group, [&](int p, Floats weight) __attribute__((always_inline)) {
      Store(&tile[permuted ? PermutedRow(p) : p][lane], weight);
    });
  }
}

template <bool kPairs>
void PackQuantized(const cpu::Matrix& matrix, const Block& block, Panel* panels) {
  const Block stored = matrix.transposed ? Transposed(block) : block;
  alignas(kCacheLine) DecodedTile tile;
  for (int64_t column = 0; column < stored.width; column += kStripColumns) {
    for (int64_t row = 0; row < stored.depth; row += kGroupRows) {
      VisitDecoder(matrix.format, matrix.stored.data, [&](auto tag, bool permuted) {
        const int64_t group = (stored.first_row + row) / kGroupRows;
        DecodeTile<typename decltype(tag)::Type>(matrix, group, stored.first_column + column, permuted, tile);
      });
      if (matrix.transposed) {
        const PanelCursor to{panels, column / kStepDepth<kPairs>, row};
        PackTransposed<kPairs>(tile[0], kStripColumns, kStripColumns, kGroupRows, to);
      } else {
        PackRows<kPairs>(tile[0], kStripColumns, kGroupRows, kStripColumns, {panels, row / kStepDepth<kPairs>, column});
      }
    }
  }
}

// A forward product gets the bare levels. In a transposed one the scales lie along the depth, so it gets the weights.
template <bool kPairs, typename Level>
void PackLevels(const cpu::Matrix& matrix, const Block& block, Panel* panels) {
  if (!matrix.transposed) {
    const ByteMatrix<Level> stored(matrix.stored.data, matrix.depth, matrix.columns);
    const Level* from = stored.levels + block.first_column * matrix.depth + block.first_row;
    return PackTransposed<kPairs>(from, matrix.depth, block.depth, block.width, {panels, 0, 0});
  }
  const ByteMatrix<Level> stored(matrix.stored.data, matrix.columns, matrix.depth);
  for (int64_t k = 0; k < block.depth; k += kStepDepth<kPairs>) {
    const int64_t row = block.first_row + k;
    for (int64_t column = 0; column < block.width; column += kLanes) {
      float weights[kStepDepth<kPairs>][kLanes];
      for (int i = 0; i < kStepDepth<kPairs>; ++i) {
        const Floats levels = Load(stored.levels + (row + i) * matrix.columns + block.first_column + column);
        Store(weights[i], levels * (Level::kLoadedUnit * stored.scales[row + i]));
      }
      StoreAs(PanelCursor{panels, 0, 0}(k / kStepDepth<kPairs>, column),
              StepOfColumns<kPairs>(weights[0], kLanes, 2, kLanes));
    }
  }
}

template <bool kPairs, typename T>
void PackPlain(const cpu::Matrix& matrix, const Block& block, Panel* panels) {
  const cpu::Rows& stored = matrix.stored;
  if (matrix.transposed) {
    const T* from = stored.Row<T>(block.first_column) + block.first_row;
    PackTransposed<kPairs>(from, stored.stride, block.depth, block.width, {panels, 0, 0});
  } else {
    const T* from = stored.Row<T>(block.first_row) + block.first_column;
    PackRows<kPairs>(from, stored.stride, block.depth, block.width, {panels, 0, 0});
  }
}

template <bool kPairs>
void Pack(const cpu::Matrix& matrix, const Block& block, Panel* panels) {
  if (block.width % kPanelColumns) std::memset(panels[block.width / kPanelColumns], 0, sizeof(Panel));
  if (IsEightBit(matrix.format)) {
    VisitLevel(matrix.format, [&](auto level) { PackLevels<kPairs, decltype(level)>(matrix, block, panels); });
  } else if (matrix.format != Format::kPlain) {
    PackQuantized<kPairs>(matrix, block, panels);
  } else if constexpr (kPairs) {
    PackPlain<kPairs, BFloat16>(matrix, block, panels);
  } else {
    VisitFloat(matrix.stored.dtype, [&](auto type) { PackPlain<kPairs, decltype(type)>(matrix, block, panels); });
  }
}

}  // namespace pmo::PMO_ISA
