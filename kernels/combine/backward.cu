#include <algorithm>

#include "kernels/combine/combine.h"
#include "kernels/common/pack.cuh"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksInFlight = 4;

template <typename P>
__device__ typename P::Sum WeightOf(const CombineInputs& in, int64_t pair) {
  return in.Weight<typename P::Element, typename P::Sum>(pair);
}

// The lists come out in no fixed order.
template <typename P>
__global__ void LinkPairs(CombineInputs in, RowLists lists) {
  FollowPreviousKernel();
  const int64_t pair = ThreadInGrid();
  if (pair >= in.tokens * in.top_k) return;
  const int32_t row = in.index[pair];
  if (in.HasRow(row) && WeightOf<P>(in, pair) != 0) lists.next[pair] = atomicExch(lists.first + row, pair);
}

// A warp serves one pair. A token's pairs are neighbours, so its gradient comes from memory once.
template <typename P>
__global__ void __launch_bounds__(kThreads) PairGrads(CombineInputs in, CombineGrads grads, RowLists lists) {
  using Sum = typename P::Sum;
  FollowPreviousKernel();
  const int64_t pair = ThreadInGrid() / 32, packs = in.width / P::kSize;
  if (pair >= in.tokens * in.top_k) return;
  const int lane = threadIdx.x % 32;
  const int32_t row = in.index[pair];
  const Sum weight = WeightOf<P>(in, pair);
  Sum dot = 0;
  if (in.HasRow(row)) {
    const bool owns_row = lists.HasOnly(row, pair);
    const P* x = static_cast<const P*>(in.x) + row * packs;
    const P* out_grad = static_cast<const P*>(grads.out) + static_cast<int32_t>(pair) / in.top_k * packs;
    P* x_grad = static_cast<P*>(grads.x) + row * packs;
#pragma unroll 1
    for (int64_t at = lane; at < packs; at += 32 * kPacksInFlight) {
      P values[kPacksInFlight], incoming[kPacksInFlight];
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        values[i] = LoadPackIf(at + 32 * i < packs, x + at + 32 * i);
        incoming[i] = LoadPackIf(at + 32 * i < packs, out_grad + at + 32 * i);
      }
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        Sum scaled[P::kSize];
#pragma unroll
        for (int e = 0; e < P::kSize; ++e) {
          dot += values[i][e] * incoming[i][e];
          scaled[e] = weight * incoming[i][e];
        }
        if (owns_row && at + 32 * i < packs) StorePack(x_grad + at + 32 * i, P::Rounded(scaled));
      }
    }
  }
  for (int distance = 16; distance > 0; distance /= 2) dot += __shfl_xor_sync(kWholeWarp, dot, distance);
  if (lane == 0) in.StoreLikeWeight<typename P::Element>(grads.weights, pair, dot);
}

// The block puts a list in rising order and returns its length, or -1 if it has more than kThreads pairs.
__device__ int SortList(int32_t first, const int32_t* next, int32_t* sorted) {
  __shared__ int32_t linked[kThreads];
  __shared__ int length;
  __syncthreads();
  if (threadIdx.x == 0) {
    int count = 0;
    for (; first >= 0 && count < kThreads; first = next[first]) linked[count++] = first;
    length = first < 0 ? count : -1;
  }
  __syncthreads();
  const int count = length;
  if (static_cast<int>(threadIdx.x) < count) {
    int rank = 0;
#pragma unroll 1
    for (int i = 0; i < count; ++i) rank += linked[i] < linked[threadIdx.x];
    sorted[rank] = linked[threadIdx.x];
  }
  __syncthreads();
  return count;
}

// The block sums a row's pairs in rising order, so that the bits do not depend on the order of linking.
template <typename P>
__device__ void SumPairs(const CombineInputs& in, const CombineGrads& grads, int64_t row, const int32_t* sorted,
                         int count) {
  const int64_t packs = in.width / P::kSize, pairs = in.tokens * in.top_k;
  for (int64_t start = 0; start < packs; start += kThreads) {
    const int64_t at = start + threadIdx.x;
    typename P::Sum sums[P::kSize] = {};
    const auto add = [&](int32_t pair) {
      const P incoming = LoadPackIf(at < packs, static_cast<const P*>(grads.out) + pair / in.top_k * packs + at);
      const auto weight = WeightOf<P>(in, pair);
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) sums[e] += weight * incoming[e];
    };
#pragma unroll 1
    for (int i = 0; i < count; ++i) add(sorted[i]);
    // Few rows can have lists too long to sort, so these may search all the pairs.
#pragma unroll 1
    for (int64_t base = 0; count < 0 && base < pairs; base += 32) {
      const int64_t pair = base + threadIdx.x % 32;
      const bool here = pair < pairs && in.index[pair] == row && WeightOf<P>(in, pair) != 0;
      for (unsigned found = __ballot_sync(kWholeWarp, here); found; found &= found - 1) add(base + __ffs(found) - 1);
    }
    if (at < packs) StorePack(static_cast<P*>(grads.x) + row * packs + at, P::Rounded(sums));
  }
}

// A block looks at up to 32 rows, far apart because unused rows come in runs, and writes those that no pair owns.
template <typename P>
__global__ void __launch_bounds__(kThreads) RemainingRowGrads(CombineInputs in, CombineGrads grads, RowLists lists) {
  __shared__ int32_t sorted[kThreads];
  FollowPreviousKernel();
  const int64_t my_row = blockIdx.x + int64_t{threadIdx.x % 32} * gridDim.x;
  const int32_t my_first = my_row < in.rows ? lists.first[my_row] : -1;
  const bool unowned = my_row < in.rows && (my_first < 0 || lists.next[my_first] >= 0);
  for (unsigned left = __ballot_sync(kWholeWarp, unowned); left; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const int32_t first = __shfl_sync(kWholeWarp, my_first, lane);
    const int count = first < 0 ? 0 : SortList(first, lists.next, sorted);
    SumPairs<P>(in, grads, blockIdx.x + int64_t{lane} * gridDim.x, sorted, count);
  }
}

}  // namespace

void CombineGrad(const CombineInputs& in, const CombineGrads& grads, const Device& device) {
  const int64_t pairs = in.tokens * in.top_k, resident_blocks = 4 * Use(device).multiprocessors;
  const int64_t row_blocks = std::max(CeilDiv(in.rows, 32), std::min(in.rows, resident_blocks));
  const RowLists lists{device.Scratch<int32_t>(in.rows), device.Scratch<int32_t>(pairs)};
  FillBytes(lists.first, 0xff, in.rows * sizeof(int32_t), device);
  VisitPack(in.dtype, CommonAlignment(in.width * SizeOf(in.dtype), in.x, grads.out, grads.x), [&](auto pack) {
    using P = decltype(pack);
    Launch(LinkPairs<Pack<typename P::Element, 1>>, CeilDiv(pairs, kThreads), kThreads, 0, device, in, lists);
    Launch(PairGrads<P>, CeilDiv(pairs * 32, kThreads), kThreads, 0, device, in, grads, lists);
    Launch(RemainingRowGrads<P>, row_blocks, kThreads, 0, device, in, grads, lists);
  });
}

}  // namespace pmo::gpu
