#include "kernels/combine/combine.h"
#include "kernels/common/gpu/pack.cuh"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsInFlight = 4;

// A thread sums one pack of one token.
template <typename P>
__global__ void __launch_bounds__(kThreads) SumRows(CombineInputs in, P* out) {
  using Sum = typename P::Sum;
  FollowPreviousKernel();
  const int64_t packs = in.width / P::kSize, at = ThreadInGrid(), token = at / packs;
  if (token >= in.tokens) return;
  const P* column = static_cast<const P*>(in.x) + (at - token * packs);
  Sum sums[P::kSize] = {};
#pragma unroll 1
  for (int slot = 0; slot < in.top_k; slot += kRowsInFlight) {
    int32_t rows[kRowsInFlight];
    Sum weights[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      // Reading the last pair again instead of branching lets all these loads start together.
      const int64_t pair = token * in.top_k + min(slot + i, in.top_k - 1);
      rows[i] = in.index[pair];
      weights[i] = in.Weight<typename P::Element, Sum>(pair);
    }
    P values[kRowsInFlight];
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (slot + i >= in.top_k || !in.HasRow(rows[i])) weights[i] = 0;
      values[i] = LoadPackIf(weights[i] != 0, column + rows[i] * packs);
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) sums[e] += weights[i] * values[i][e];
    }
  }
  StorePack(out + at, P::Rounded(sums));
}

}  // namespace

void Combine(const CombineInputs& in, void* out, const Device& device) {
  VisitPack(in.dtype, CommonAlignment(in.width * SizeOf(in.dtype), in.x, out), [&](auto pack) {
    using P = decltype(pack);
    Launch(SumRows<P>, CeilDiv(in.tokens * (in.width / P::kSize), kThreads), kThreads, 0, device, in,
           static_cast<P*>(out));
  });
}

}  // namespace pmo::gpu
