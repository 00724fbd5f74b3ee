#include "kernels/common/cpu/threads.h"
#include "kernels/shuffle/shuffle.h"

namespace pmo::cpu {

void Shuffle(const ShuffleArgs& args, const Device&) {
  VisitFloat(args.scale_type, [&](auto type) {
    ParallelFor(args.experts, [&](int64_t expert, int) {
      for (int64_t number = 0; number < CeilDiv(args.columns, kStripColumns); ++number) {
        const ShuffledStrip<decltype(type)> strip(args, expert, number);
        bool changed = !args.refresh;
        for (int lane = 0; lane < kStripColumns && !changed; ++lane) changed = strip.Changed(lane);
        if (changed) strip.Write(0, 1);
      }
    });
  });
}

}  // namespace pmo::cpu
