// Cuts a wave's products into tasks for the threads.
#pragma once

#include <vector>

#include "kernels/fused_moe/cpu/waves.h"

namespace pmo::cpu {

struct Share {
  int expert, first_row, rows;
  int slice;  // of the depth
  int64_t first_column, width;
};

// Of a product, for each column: reading the weights costs about eight rows.
constexpr int CostOfRows(int rows) { return rows + 8; }

// Shares shrink towards the end: wide ones read memory best, and narrow ones let the threads finish together. Cuts
// along the rows and the depth decide the order of sums, so only those along the columns depend on the number of
// threads. `element_bytes` is the size of a weight that few rows would read in place, row by row; otherwise 0.
std::vector<Share> ShareOut(const Wave& wave, int slices, int64_t columns, int element_bytes);

}  // namespace pmo::cpu
