#include "kernels/fused_moe/cpu/shares.h"

#include <algorithm>

namespace pmo::cpu {
namespace {

constexpr int kRowsPerProduct = 288;
// The processor fetches beyond the end of each run, so runs of 512 bytes take more than twice as long as whole rows.
constexpr int kLongRunBytes = 4096;

}  // namespace

std::vector<Share> ShareOut(const Wave& wave, int slices, int64_t columns, int element_bytes) {
  std::vector<Share> blocks, shares;
  int64_t cost_left = 0;
  for (const Segment& segment : wave.segments) {
    const int step = CeilDiv(segment.rows, CeilDiv(segment.rows, kRowsPerProduct));
    for (int row = 0; row < segment.rows; row += step) {
      for (int slice = 0; slice < slices; ++slice) {
        blocks.push_back({segment.expert, segment.first_row + row, std::min(step, segment.rows - row), slice, 0, 0});
        cost_left += CostOfRows(blocks.back().rows) * columns;
      }
    }
  }
  const int threads = wave.threads;
  const bool long_runs = element_bytes && static_cast<int>(blocks.size()) >= threads;
  for (Share share : blocks) {
    const int64_t narrowest = long_runs && share.rows <= kFewPlainRows ? kLongRunBytes / element_bytes
                                                                       : (share.rows <= kFewRows ? 4 : 2) * kColumnUnit;
    for (; share.first_column < columns; share.first_column += share.width) {
      const int64_t fair = threads == 1 ? columns : cost_left / CostOfRows(share.rows) / (threads + 1);
      share.width = std::min(std::max(fair / narrowest, int64_t{1}) * narrowest, columns - share.first_column);
      cost_left -= CostOfRows(share.rows) * share.width;
      shares.push_back(share);
    }
  }
  return shares;
}

}  // namespace pmo::cpu
