#include <algorithm>

#include "kernels/common/cpu/threads.h"
#include "kernels/fused_moe/cpu/adapters.h"
#include "kernels/fused_moe/cpu/row_kernels.h"
#include "kernels/fused_moe/cpu/waves.h"
#include "kernels/fused_moe/cpu/weight_gradient.h"

namespace pmo::cpu {
namespace {

// totals[expert] += the sum of its rows, each times its pair's weight unless `weights` is null.
void AddBiasGradient(const Wave& wave, Rows rows, int64_t width, const float* weights, Rows totals) {
  ParallelFor(wave.segments.size(), [&](int64_t task, int) {
    const Segment& segment = wave.segments[task];
    for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
      PMO_FOR_BEST_ISA(AddRow)(rows.From(row), width, weights ? weights[wave.pairs[row]] : 1,
                               totals.Row<float>(segment.expert));
    }
  });
}

// totals[expert] += the sum over its rows of left[row] * (right(row) - bias[expert]). The bias may be null.
template <typename Right>
void AddColumnGradient(const Wave& wave, Rows left, Right right, Rows bias, Rows totals) {
  ParallelFor(wave.segments.size(), [&](int64_t task, int) {
    const Segment& segment = wave.segments[task];
    for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
      PMO_FOR_BEST_ISA(AddProducts)(left.From(row), right(row), bias.data ? bias.From(segment.expert) : bias,
                                    totals.stride, totals.Row<float>(segment.expert));
    }
  });
}

// A wave's rows. Those that no wanted gradient needs are null.
struct Buffers {
  Rows tokens, y_grad, weighted_activation, preactivation_grad;
  Rows sums;  // first y_grad @ w2^T, then the rows of x's gradient
};

void Smooth(const MoeInputs& in, const Wave& wave, Rows sums) {
  ForEachRow(wave, in.intermediate(), [&](int64_t row) {
    const float* const factors = SmoothScaleOf(in, ExpertOf(in, wave.pairs[row]));
    float* const values = sums.Row<float>(row);
    std::transform(values, values + in.intermediate(), factors, values, std::multiplies());
  });
}

void CopyRows(const Wave& wave, Rows from, int64_t width, Rows to) {
  ForEachRow(wave, width, [&](int64_t row) { PMO_FOR_BEST_ISA(CopyRow)(from.From(row), width, to.From(row)); });
}

void DifferentiateActivation(const MoeInputs& in, const MoeGradients& gradients, const Wave& wave,
                             const Buffers& buffers) {
  const auto row_of = [](Rows rows, int64_t row) { return rows.data ? rows.From(row) : rows; };
  ForEachRow(wave, in.w1.columns, [&](int64_t row) {
    const int64_t pair = wave.pairs[row];
    const ActivationGradRow args{RowsOf(gradients.preactivation, in.dtype, in.w1.columns).From(pair),
                                 row_of(buffers.sums, row).Row<float>(0), in.topk_weights[pair],
                                 row_of(buffers.weighted_activation, row), row_of(buffers.preactivation_grad, row)};
    float weight_grad = PMO_FOR_BEST_ISA(ActivateRowGrad)(in, args);
    if (!gradients.topk_weights) return;
    if (in.b2) {
      const Rows bias = RowsOf(in.b2, in.dtype, in.hidden()).From(ExpertOf(in, pair));
      weight_grad += PMO_FOR_BEST_ISA(DotRows)(buffers.y_grad.From(row), bias, in.hidden());
    }
    gradients.topk_weights[pair] = weight_grad;
  });
}

// What follows DifferentiateActivation, once the sums hold the rows of x's gradient, if that is wanted.
void FinishAdapters(const MoeInputs& in, const MoeGradients& gradients, const Stages& stages, const Wave& wave,
                    const Buffers& buffers, const Adapters& adapters) {
  if (gradients.adapters[1].a) {
    CopyRows(wave, buffers.weighted_activation, in.intermediate(), adapters.rows());
    adapters.AddGradientOfA(wave, 1, gradients);
  }
  CopyRows(wave, buffers.preactivation_grad, in.w1.columns, adapters.rows());
  adapters.BackThroughB(wave, 0, gradients);
  if (gradients.x) adapters.BackThroughA(wave, 0, buffers.sums);
  if (gradients.adapters[0].a) {
    stages.Gather(wave, in.x, adapters.rows());
    adapters.AddGradientOfA(wave, 0, gradients);
  }
}

// Overwrites the sums.
void DifferentiateColumns(const MoeInputs& in, const MoeGradients& gradients, const Stages& stages, const Wave& wave,
                          const Buffers& buffers) {
  const Rows preactivation = RowsOf(gradients.preactivation, in.dtype, in.w1.columns);
  AddColumnGradient(
      wave, buffers.preactivation_grad, [&](int row) { return preactivation.From(wave.pairs[row]); },
      RowsOf(in.b1, in.dtype, in.w1.columns), RowsOf(gradients.w1_columns, DType::kFloat32, in.w1.columns));
  stages.Project(wave, buffers.weighted_activation, in.w2, false, buffers.sums);
  AddColumnGradient(
      wave, buffers.y_grad, [&](int row) { return buffers.sums.From(row); }, Rows{},
      RowsOf(gradients.w2_columns, DType::kFloat32, in.hidden()));
}

}  // namespace

// Tokens are not cut into chunks here: that would need a float32 copy of every expert's gradient.
void FusedMoeGrad(const MoeInputs& in, const MoeGradients& gradients, const Device& device) {
  const bool through_activation = gradients.through_activation();
  const bool through_w2 = through_activation || gradients.topk_weights;
  if (!through_w2 && !gradients.w2 && !gradients.b2) return;
  const Stages stages(in, device);
  const Adapters adapters(in, stages, /*backward=*/true);
  const bool needs_activation = gradients.w2 || gradients.w2_columns || gradients.adapters[1].a;
  const Buffers buffers{gradients.w1 ? stages.Operand(in.hidden()) : Rows{}, stages.Operand(in.hidden()),
                        needs_activation ? stages.Operand(in.intermediate()) : Rows{},
                        through_activation ? stages.Operand(in.w1.columns) : Rows{},
                        through_w2 ? stages.Sums(std::max(in.intermediate(), in.hidden())) : Rows{}};
  const WeightGradient w1(in, stages, in.w1, gradients.w1), w2(in, stages, in.w2, gradients.w2);
  const Totals x(stages, RowsOf(gradients.x, in.dtype, in.hidden()), in.tokens);
  const Totals b1(stages, RowsOf(gradients.b1, in.dtype, in.w1.columns), in.experts);
  const Totals b2(stages, RowsOf(gradients.b2, in.dtype, in.hidden()), in.experts);
  const Rows x_totals = x.Open(0, in.tokens, gradients.adds_to_x);
  const Rows b1_totals = b1.Open(0, in.experts), b2_totals = b2.Open(0, in.experts);
  adapters.ZeroGradients(gradients);
  if (gradients.topk_weights) std::fill_n(gradients.topk_weights, in.pairs(), 0.f);
  if (gradients.w1_columns) {
    std::fill_n(gradients.w1_columns, in.experts * in.w1.columns, 0.f);
    std::fill_n(gradients.w2_columns, in.experts * in.hidden(), 0.f);
  }

  stages.ForEachWave(0, in.tokens, [&](const Wave& wave) {
    stages.ForEachPart(wave, [&](const Wave& part) {
      stages.Gather(part, gradients.y_grad, buffers.y_grad);
      if (through_w2) stages.Project(part, buffers.y_grad, in.w2, true, buffers.sums);
      if (through_w2 && in.smooth_scale) Smooth(in, part, buffers.sums);
      if (through_w2 && in.adapted()) {
        stages.Gather(part, gradients.y_grad, adapters.rows());
        adapters.BackThroughB(part, 1, gradients);
        adapters.BackThroughA(part, 1, buffers.sums);
      }
      if (through_w2 || gradients.w2) DifferentiateActivation(in, gradients, part, buffers);
      if (gradients.w2) w2.Add(part, buffers.weighted_activation, buffers.y_grad);
      if (gradients.b2) AddBiasGradient(part, buffers.y_grad, in.hidden(), in.topk_weights, b2_totals);
      if (gradients.b1) AddBiasGradient(part, buffers.preactivation_grad, in.w1.columns, nullptr, b1_totals);
      if (gradients.w1_columns) DifferentiateColumns(in, gradients, stages, part, buffers);
      if (gradients.x) stages.Project(part, buffers.preactivation_grad, in.w1, true, buffers.sums);
      if (through_activation && in.adapted()) FinishAdapters(in, gradients, stages, part, buffers, adapters);
      if (gradients.w1) {
        stages.Gather(part, in.x, buffers.tokens);
        w1.Add(part, buffers.tokens, buffers.preactivation_grad);
      }
    });
    if (gradients.x) stages.Combine(wave, buffers.sums, nullptr, nullptr, 0, x_totals);
  });
  x.Close(0, in.tokens);
  b1.Close(0, in.experts);
  b2.Close(0, in.experts);
}

}  // namespace pmo::cpu
