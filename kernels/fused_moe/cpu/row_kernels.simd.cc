#include "kernels/fused_moe/cpu/row_kernels.h"

#include "kernels/activations/activate.h"

namespace pmo::PMO_ISA {
namespace {

using cpu::Rows;

// The dtype is the same all along a row, so these branches are always predicted.
PMO_INLINE Floats LoadAt(Rows row, int64_t column, int64_t count) {
  if (row.dtype == DType::kFloat32) return Load(row.Row<float>(0) + column, count);
  if (row.dtype == DType::kBFloat16) return Load(row.Row<BFloat16>(0) + column, count);
  return Load(row.Row<Float16>(0) + column, count);
}

PMO_INLINE void StoreAt(Rows row, int64_t column, Floats values, int64_t count) {
  if (row.dtype == DType::kFloat32) return Store(row.Row<float>(0) + column, values, count);
  if (row.dtype == DType::kBFloat16) return Store(row.Row<BFloat16>(0) + column, values, count);
  Store(row.Row<Float16>(0) + column, values, count);
}

// Calls body(column, lanes that exist), with a constant for all but the last vector.
template <typename Body>
PMO_INLINE void ForEachVector(int64_t count, Body body) {
  int64_t column = 0;
  for (; column + kLanes <= count; column += kLanes) body(column, std::integral_constant<int64_t, kLanes>());
  if (column < count) body(column, count - column);
}

}  // namespace

void CopyRow(Rows from, int64_t count, Rows to) {
  if (from.dtype == to.dtype) {
    std::memcpy(to.data, from.data, count * SizeOf(to.dtype));
  } else {
    ForEachVector(count, [=](int64_t i, auto lanes) { StoreAt(to, i, LoadAt(from, i, lanes), lanes); });
  }
}

void AddRow(Rows from, int64_t count, float factor, float* sums) {
  ForEachVector(count, [=](int64_t i, auto lanes) {
    Store(sums + i, MultiplyAdd(Broadcast(factor), LoadAt(from, i, lanes), Load(sums + i, lanes)), lanes);
  });
}

void AddProducts(Rows a, Rows b, Rows offset, int64_t count, float* sums) {
  ForEachVector(count, [=](int64_t i, auto lanes) {
    const Floats right = LoadAt(b, i, lanes) - (offset.data ? LoadAt(offset, i, lanes) : Floats{});
    Store(sums + i, MultiplyAdd(LoadAt(a, i, lanes), right, Load(sums + i, lanes)), lanes);
  });
}

float DotRows(Rows a, Rows b, int64_t count) {
  Floats sum{};
  ForEachVector(count, [&](int64_t i, auto lanes) { sum += LoadAt(a, i, lanes) * LoadAt(b, i, lanes); });
  return Sum(sum);
}

void ActivateRow(const MoeInputs& in, const float* preactivation, Rows activation) {
  const int64_t width = in.intermediate();
  ForEachVector(width, [=, kind = in.activation, gated = in.gated()](int64_t i, auto lanes) {
    const auto [gate, up] =
        Activate(kind, Load(preactivation + i, lanes), gated ? Load(preactivation + width + i, lanes) : Broadcast(1));
    StoreAt(activation, i, gate.value * up.value, lanes);
  });
}

float ActivateRowGrad(const MoeInputs& in, const cpu::ActivationGradRow& row) {
  const int64_t width = in.intermediate();
  Floats sum{};
  ForEachVector(width, [=, &sum, kind = in.activation, gated = in.gated()](int64_t i, auto lanes) {
    const auto [gate, up] = Activate(kind, LoadAt(row.preactivation, i, lanes),
                                     gated ? LoadAt(row.preactivation, width + i, lanes) : Broadcast(1));
    const Floats activation = gate.value * up.value;
    if (row.weighted_activation.data) StoreAt(row.weighted_activation, i, row.weight * activation, lanes);
    if (!row.upstream) return;
    const Floats upstream = Load(row.upstream + i, lanes), weighted = row.weight * upstream;
    sum += upstream * activation;
    if (!row.preactivation_grad.data) return;
    StoreAt(row.preactivation_grad, i, weighted * gate.slope * up.value, lanes);
    if (gated) StoreAt(row.preactivation_grad, width + i, weighted * gate.value * up.slope, lanes);
  });
  return Sum(sum);
}

}  // namespace pmo::PMO_ISA
