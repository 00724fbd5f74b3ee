// The stable sort of (token, slot) pairs by expert, on the GPU.
#pragma once

#include <algorithm>

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"

namespace pmo::gpu {

// Up to `tile_rows` neighbouring sorted rows of one expert.
struct alignas(16) Tile {
  int32_t expert, first_row, rows, unused;
};

// Pairs whose id is outside [0, experts) are left out. Only the counts are known to the host.
struct SortedPairs {
  int32_t* order;        // [pairs] the pair in each row, rising within an expert; -1 after the last
  int32_t* rows;         // [pairs] the row of each pair; -1 if it is left out
  int32_t* row_starts;   // [experts + 1] each expert's first row, then the number of rows
  int32_t* tile_starts;  // [experts + 1] each expert's first tile, then the number of tiles
  Tile* tiles;           // [max_tiles] by rising row; all zero after the last
  int32_t* counter;      // zero; a kernel may hand out its work with it, and then puts it back
  int max_tiles;
};

constexpr int kMaxSortBlocks = 64;  // every thread block reads every block's counts

// Each expert with a pair needs one tile, and one more for every tile_rows pairs after its first.
inline int MaxTiles(int pairs, int experts, int tile_rows) {
  const int busy = std::min(pairs, experts);
  return busy + (pairs - busy) / tile_rows;
}

// The scratch for sorting up to this many pairs: the result, then each block's counts.
inline int64_t SortBytes(int pairs, int experts, int tile_rows) {
  const int64_t blocks = std::min<int64_t>(CeilDiv(pairs, 32), kMaxSortBlocks);
  const int64_t counts = 2 * int64_t{pairs} + 2 * (experts + 1) + 1 + blocks * experts;
  return sizeof(Tile) * MaxTiles(pairs, experts, tile_rows) + sizeof(int32_t) * counts;
}

inline SortedPairs LayOutSort(void* scratch, int pairs, int experts, int tile_rows) {
  SortedPairs out;
  out.max_tiles = MaxTiles(pairs, experts, tile_rows);
  out.tiles = static_cast<Tile*>(scratch);
  out.order = reinterpret_cast<int32_t*>(out.tiles + out.max_tiles);
  out.rows = out.order + pairs;
  out.row_starts = out.rows + pairs;
  out.tile_starts = out.row_starts + experts + 1;
  out.counter = out.tile_starts + experts + 1;
  return out;
}

// ids are int32, or int64 if wide_ids. With no `scratch`, it takes some from the device.
SortedPairs SortByExpert(const void* ids, bool wide_ids, int pairs, int experts, int tile_rows, const Device& device,
                         void* scratch = nullptr);

}  // namespace pmo::gpu
