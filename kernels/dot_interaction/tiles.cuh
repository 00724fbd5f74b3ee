// Both GPU kernels cut a sample's square matrix into tiles of 32 by 32.
#pragma once

#include "kernels/dot_interaction/dot_interaction.h"

namespace pmo::gpu {

constexpr int kTile = 32;

struct Corner {
  int64_t sample;
  int row, column;  // of the tile's first entry
};

// The forward pass computes the tiles on and below the diagonal.
PMO_HOST_DEVICE int64_t LowerTiles(const Features& in) {
  const int64_t side = CeilDiv(in.count, kTile);
  return side * (side + 1) / 2;
}

__device__ inline Corner LowerTile(const Features& in, int64_t task) {
  const int64_t tiles = LowerTiles(in), sample = task / tiles;
  int64_t column = task - sample * tiles;
  int row = 0;
  while (column > row) column -= ++row;
  return {sample, row * kTile, static_cast<int>(column) * kTile};
}

// The gradient cuts x's gradient into tiles of kTile rows and `columns` columns.
PMO_HOST_DEVICE int64_t GradTiles(const Features& in, int columns) {
  return CeilDiv(in.count, kTile) * CeilDiv(in.width, columns);
}

__device__ inline Corner GradTile(const Features& in, int columns, int64_t task) {
  const int64_t tiles = GradTiles(in, columns), sample = task / tiles;
  const unsigned tile = task - sample * tiles, across = CeilDiv(in.width, columns);
  return {sample, static_cast<int>(tile / across) * kTile, static_cast<int>(tile % across) * columns};
}

// What fills a sample's first outputs.
template <typename T>
__device__ const T* Lead(const Features& in, const InteractionOut& to, int64_t sample) {
  return to.bottom ? static_cast<const T*>(to.bottom) + sample * in.width
                   : static_cast<const T*>(in.x) + sample * in.SampleSize();
}

// A warp writes a tile's share of the triangle. product(r) is the entry in the tile's row r and the lane's column.
template <typename T, typename Product>
__device__ void StoreProducts(const Features& in, Corner at, T* out, Product product) {
  const int column = at.column + threadIdx.x % kTile;
  T* target = out + in.Position(at.row, column);
#pragma unroll
  for (int r = 0; r < kTile; ++r) {
    const int row = at.row + r;
    const T value = product(r);
    if (row < in.count && column < row) *target = value;
    target += row;
  }
}

// An entry of the symmetric matrix whose lower triangle is a sample's output gradient; zero on the diagonal and
// outside.
template <typename T>
__device__ T Symmetric(const Features& in, const T* out_grad, int i, int j) {
  const int high = max(i, j), low = min(i, j);
  return high != low && high < in.count ? out_grad[in.Position(high, low)] : T{0};
}

}  // namespace pmo::gpu
