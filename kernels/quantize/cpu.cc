#include "kernels/common/threads.h"
#include "kernels/quantize/quantize.h"

namespace pmo::cpu {

void Quantize(const QuantizeArgs& args) {
  const auto encode = PMO_FOR_BEST_ISA(EncodeColumns);
  const int width = PMO_FOR_BEST_ISA(EncoderColumns)();
  ParallelFor(CeilDiv(args.columns, width), [&](int64_t task, int) { encode(args, task * width); });
}

}  // namespace pmo::cpu
