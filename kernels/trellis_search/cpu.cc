#include "kernels/common/cpu/threads.h"
#include "kernels/trellis_search/trellis_search.h"

namespace pmo::cpu {

void EncodeTrellis(const TrellisArgs& args, const Device& device) {
  const int width = PMO_FOR_BEST_ISA(TrellisColumns)();
  const int64_t thread_bytes = (args.rows + args.rows / kGroupRows) * width * sizeof(float);
  char* scratch = device.Scratch<char>(ThreadCount() * thread_bytes + kCacheLine);
  scratch += -reinterpret_cast<uintptr_t>(scratch) % kCacheLine;
  ParallelFor(CeilDiv(args.columns, width), [&](int64_t task, int thread) {
    PMO_FOR_BEST_ISA(EncodeTrellisColumns)(args, task * width, scratch + thread * thread_bytes);
  });
}

}  // namespace pmo::cpu
