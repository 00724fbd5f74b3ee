#include <algorithm>

#include "kernels/common/cpu/huge_pages.h"
#include "kernels/fused_moe/cpu/adapters.h"
#include "kernels/fused_moe/cpu/operand.h"
#include "kernels/fused_moe/cpu/row_kernels.h"
#include "kernels/fused_moe/cpu/waves.h"

namespace pmo::cpu {
namespace {

// Long batches are cut into chunks of tokens, whose float32 totals and sorted pairs take at most this much.
constexpr int64_t kChunkBytes = 64 << 20;

void Activate(const MoeInputs& in, const Wave& wave, Rows sums, void* preactivation, const Operand& activation,
              const Adapters& adapters) {
  const int64_t width = in.w1.columns;
  ForEachRow(wave, width, [&](int64_t row) {
    const int64_t pair = wave.pairs[row];
    if (in.b1) {
      PMO_FOR_BEST_ISA(AddRow)(RowsOf(in.b1, in.dtype, width).From(ExpertOf(in, pair)), width, 1, sums.Row<float>(row));
    }
    if (preactivation)
      PMO_FOR_BEST_ISA(CopyRow)(sums.From(row), width, RowsOf(preactivation, in.dtype, width).From(pair));
    activation.Activate(row, ExpertOf(in, pair), sums.Row<float>(row));
    if (in.adapted()) PMO_FOR_BEST_ISA(ActivateRow)(in, sums.Row<float>(row), adapters.rows().From(row));
  });
}

}  // namespace

void FusedMoe(const MoeInputs& in, const MoeOutputs& out, const Device& device) {
  const int64_t token_bytes = in.hidden() * sizeof(float) + in.top_k * sizeof(int64_t);
  const int64_t chunk = CeilDiv(in.tokens, CeilDiv(in.tokens * token_bytes, kChunkBytes));
  const Stages stages(in, device);
  const Operand tokens(in, stages, in.w1, device), activation(in, stages, in.w2, device);
  const Adapters adapters(in, stages, /*backward=*/false);
  const Rows sums = stages.Sums(std::max(in.w1.columns, in.hidden()));
  const Totals y(stages, RowsOf(out.y, in.dtype, in.hidden()), chunk);
  if (out.preactivation) FaultIn(out.preactivation, in.pairs() * in.w1.columns * SizeOf(in.dtype));
  for (int64_t begin = 0; begin < in.tokens; begin += chunk) {
    const int64_t end = std::min(in.tokens, begin + chunk);
    const Rows totals = y.Open(begin, end, out.adds_to_y);
    stages.ForEachWave(begin, end, [&](const Wave& wave) {
      stages.ForEachPart(wave, [&](const Wave& part) {
        tokens.Gather(part);
        tokens.Project(part, sums);
        if (in.adapted()) {
          stages.Gather(part, in.x, adapters.rows());
          adapters.Add(part, 0, sums, out.lows);
        }
        Activate(in, part, sums, out.preactivation, activation, adapters);
        activation.Project(part, sums);
        if (in.adapted()) adapters.Add(part, 1, sums, out.lows);
      });
      stages.Combine(wave, sums, in.b2, in.topk_weights, begin, totals);
    });
    y.Close(begin, end);
  }
}

}  // namespace pmo::cpu
