#include "kernels/common/cpu/threads.h"
#include "kernels/quantize/quantize.h"

namespace pmo::cpu {

void Quantize(const QuantizeArgs& args, const Device& device) {
  const int width = PMO_FOR_BEST_ISA(EncoderColumns)();
  const int64_t thread_bytes = args.metric ? 2 * args.rows * width * sizeof(float) : 0;
  char* scratch = device.Scratch<char>(ThreadCount() * thread_bytes + kCacheLine);
  scratch += -reinterpret_cast<uintptr_t>(scratch) % kCacheLine;
  ParallelFor(CeilDiv(args.columns, width), [&](int64_t task, int thread) {
    if (!args.metric) return PMO_FOR_BEST_ISA(EncodeColumns)(args, task * width);
    PMO_FOR_BEST_ISA(EncodeColumnsWithFeedback)(args, task * width, scratch + thread * thread_bytes);
  });
}

}  // namespace pmo::cpu
