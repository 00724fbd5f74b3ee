// The stable sort of (token, slot) pairs by expert, on the GPU.
#pragma once

#include <cstdint>

#include "kernels/common/base/device.h"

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

// The scratch for sorting up to this many pairs.
int64_t SortBytes(int pairs, int experts, int tile_rows);

// ids are int32, or int64 if wide_ids. With no `scratch`, it takes some from the device.
SortedPairs SortByExpert(const void* ids, bool wide_ids, int pairs, int experts, int tile_rows, const Device& device,
                         void* scratch = nullptr);

}  // namespace pmo::gpu
