// The team that multiplies. Its warps divide the first product along K and the second by columns. Each streams its own
// tiles of weights through shared memory, and they are the left operand, so the tokens need fill only 8 columns.
#pragma once

#include "kernels/fused_moe/gpu/persistent/work.cuh"
#include "kernels/route/logits.cuh"

namespace pmo::gpu::persistent {

constexpr int kStages = 2;  // with more in flight, the router's loads wait for longer and nothing streams faster

// A tile of the first product is a slice's gate columns, then their partners. One of the second has a slice's rows.
constexpr int kTileRows = kSliceWidth, kTileColumns = 2 * kSliceWidth, kTilePacks = kTileColumns / kPack;
static_assert(kTileColumns == kHiddenUnit && kWarps * kTileRows == kLeastHidden);

// The right operand of a tile. The padding spreads the tokens over the banks.
template <typename T>
using TokenRows = T[kMostTokens][kTileRows + kPack];

// A lane's sum number i is of this token and this column of the tile.
constexpr int kSums = kTileColumns / 4;
using Sums = float[kSums];
__device__ inline int TokenOfSum(int i) { return threadIdx.x % 4 * 2 + i % 2; }
__device__ inline int ColumnOfSum(int i) { return i / 2 * 8 + threadIdx.x % kWarpSize / 4; }

template <typename T>
class Tile {
 public:
  // `source(row, column)` is where a pack comes from.
  template <typename Source>
  __device__ void StartLoading(Source source) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int first = 0; first < kTileRows; first += kWarpSize / kTilePacks) {
      const int row = first + lane / kTilePacks, pack = lane % kTilePacks;
      StartCopy(weights_ + Offset(row, pack), source(row, pack * kPack));
    }
  }

  __device__ void Multiply(const TokenRows<T>& values, Sums& sums) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int k = 0; k < kTileRows; k += 16) {
      const auto* pairs = reinterpret_cast<const uint32_t*>(values[lane / 4] + k) + lane % 4;
      const uint2 right{pairs[0], pairs[4]};
#pragma unroll
      for (int i = 0; i < kTileColumns / 16; ++i) {
        MultiplyAdd(weights_ + Offset(k + lane / 16 * 8 + lane % 8, 2 * i + lane / 8 % 2), right, sums + 4 * i);
      }
    }
  }

 private:
  // Swizzled, so that 8 rows of a pack lie in different banks.
  __device__ static int Offset(int row, int pack) { return row * kTileColumns + (pack ^ row % 8) * kPack; }

  T weights_[kTileRows * kTileColumns];
};

template <typename T>
struct alignas(kPackBytes) Stage {
  Tile<T> tile;
  TokenRows<T> x;
};

template <typename T>
struct MultiplyingRoom {
  Stage<T> rings[kWarps][kStages];
  float sums[kWarps][kMostTokens][kTileColumns + 4];
  TokenRows<T> activations[kMostSlices];
};

// A warp's tiles in the order of their use: the first product's by slice, then the second's by column.
template <typename T>
class TileStream {
 public:
  __device__ TileStream(const Args<T>& args, const Hand<T>& hand, Stage<T>* ring)
      : args_(args), hand_(hand), ring_(ring), slices_(Dealt(args.shared.width / kSliceWidth, args.busy_blocks)) {
    for (int ahead = 1; ahead < kStages; ++ahead) LoadNext();
  }

  // It grows once, by the time that the last of the shared expert's tiles is given out.
  __device__ int slices() const { return slices_; }

  __device__ const Stage<T>& Next() {
    __syncwarp();
    LoadNext();
    AwaitAllCopiesBut<kStages - 1>();
    __syncwarp();
    return ring_[stage_];
  }

 private:
  __device__ void LoadNext() {
    if (!routed_ && slice_ == slices_) {
      hand_.routed.Await();
      routed_ = true, slices_ = hand_.count;
    }
    if (!second_product_ && slice_ == slices_) second_product_ = true, slice_ = 0, position_ = warp_ * kTileColumns;
    if (!second_product_) {
      LoadW1(hand_.slices[slice_], ring_[stage_]);
      position_ += kWarps * kTileRows;
      if (position_ >= args_.hidden) ++slice_, position_ = warp_ * kTileRows;
    } else if (slices_ && position_ < args_.hidden) {
      const T* const corner = hand_.slices[slice_].w2_rows + position_;
      ring_[stage_].tile.StartLoading([&](int row, int column) { return corner + row * args_.hidden + column; });
      if (++slice_ == slices_) slice_ = 0, position_ += kWarps * kTileColumns;
    }
    EndGroupOfCopies();
    stage_ = (stage_ + 1) % kStages;
  }

  __device__ void LoadW1(const Slice<T>& slice, Stage<T>& stage) const {
    const int width = slice.expert_width, token = threadIdx.x % kWarpSize / 4, k = threadIdx.x % 4 * kPack;
    const T* const corner = slice.gate_columns + int64_t{position_} * 2 * width;
    stage.tile.StartLoading(
        [&](int row, int column) { return corner + (2 * row + column / kSliceWidth) * width + column % kSliceWidth; });
    if (token < args_.tokens) StartCopy(stage.x[token] + k, args_.x + token * args_.hidden + position_ + k);
  }

  const Args<T>& args_;
  const Hand<T>& hand_;
  Stage<T>* const ring_;
  const int warp_ = threadIdx.x / kWarpSize;
  int slices_, slice_ = 0, stage_ = 0, position_ = warp_ * kTileRows;
  bool routed_ = false, second_product_ = false;
};

template <typename T>
__device__ void ActivateSlice(const Args<T>& args, TileStream<T>& tiles, MultiplyingRoom<T>& room, int slice) {
  const int warp = threadIdx.x / kWarpSize;
  Sums sums = {};
  for (int k = warp * kTileRows; k < args.hidden; k += kWarps * kTileRows) {
    const Stage<T>& stage = tiles.Next();
    stage.tile.Multiply(stage.x, sums);
  }
#pragma unroll
  for (int i = 0; i < kSums; ++i) room.sums[warp][TokenOfSum(i)][ColumnOfSum(i)] = sums[i];
  Meet<kMultiplying, kTeam>();
  const int token = warp, column = threadIdx.x % kWarpSize;
  float gate = 0, up = 0;
#pragma unroll
  for (const auto& part : room.sums) gate += part[token][column], up += part[token][kSliceWidth + column];
  room.activations[slice][token][column] = static_cast<T>(gate * Sigmoid(gate) * up);
  Meet<kMultiplying, kTeam>();
}

// Leaves this block's part of a tile's columns of y.
template <typename T>
__device__ void SumColumns(const Args<T>& args, TileStream<T>& tiles, const MultiplyingRoom<T>& room,
                           const Hand<T>& hand, int first_column) {
  Sums total = {};
  for (int slice = 0; slice < tiles.slices(); ++slice) {
    Sums sums = {};
    tiles.Next().tile.Multiply(room.activations[slice], sums);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      // An expert's NaN must not reach a token that did not choose it.
      if (const float weight = hand.slices[slice].weights[TokenOfSum(i)]; weight != 0) total[i] += weight * sums[i];
    }
  }
  float* const part = args.parts + blockIdx.x * args.tokens * args.hidden + first_column;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if (TokenOfSum(i) < args.tokens) part[TokenOfSum(i) * args.hidden + ColumnOfSum(i)] = total[i];
  }
}

template <typename T>
__device__ void MultiplySlices(const Args<T>& args, MultiplyingRoom<T>& room, const Hand<T>& hand) {
  const int warp = threadIdx.x / kWarpSize;
  TileStream<T> tiles(args, hand, room.rings[warp]);
  for (int slice = 0; slice < tiles.slices(); ++slice) ActivateSlice(args, tiles, room, slice);
  Meet<kBothTeams, 2 * kTeam>();  // for the shared expert's routing weights
  for (int column = warp * kTileColumns; column < args.hidden; column += kWarps * kTileColumns) {
    SumColumns(args, tiles, room, hand, column);
  }
}

}  // namespace pmo::gpu::persistent
