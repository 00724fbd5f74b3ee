#include "kernels/common/base/ranges.h"
#include "kernels/dot_interaction/samples.h"

namespace pmo::cpu {
namespace {

// Calls body(scratch, begin, end) on ranges of samples.
template <typename Body>
void ForSamples(const Features& in, const Device& device, Body&& body) {
  if (in.batch == 0) return;
  const int64_t count = RoundUp(in.count, kSamplePadding), width = RoundUp(in.width, kSamplePadding);
  const int64_t bytes = count * (2 * width + count) * std::max(SizeOf(in.dtype), 4);
  char* scratch = device.Scratch<char>(bytes * ThreadCount());
  ParallelRanges(in.batch, (in.SampleSize() + in.Outputs()) * SizeOf(in.dtype),
                 [&](int64_t begin, int64_t end, int thread) { body(scratch + thread * bytes, begin, end); });
}

}  // namespace

void DotInteraction(const Features& in, const InteractionOut& to, const Device& device) {
  ForSamples(in, device, [&](void* scratch, int64_t begin, int64_t end) {
    PMO_FOR_BEST_ISA(InteractSamples)(in, to, scratch, begin, end);
  });
}

void DotInteractionGrad(const Features& in, const InteractionGrads& grads, const Device& device) {
  ForSamples(in, device, [&](void* scratch, int64_t begin, int64_t end) {
    PMO_FOR_BEST_ISA(InteractSampleGrads)(in, grads, scratch, begin, end);
  });
}

}  // namespace pmo::cpu
