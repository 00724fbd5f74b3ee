#include <algorithm>

#include "kernels/combine/combine.h"
#include "kernels/common/gpu/pack.cuh"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kPacksInFlight = 2;
constexpr int kPacksPerLane = 8;  // at least, where a pair has several warps

template <typename P>
__device__ typename P::Sum WeightOf(const CombineInputs& in, int64_t pair) {
  return in.Weight<typename P::Element, typename P::Sum>(pair);
}

// Unlike a memset, a kernel overlaps with its neighbours in the stream.
__global__ void EmptyLists(RowLists lists, int64_t rows) {
  FollowPreviousKernel();
  if (ThreadInGrid() < rows) lists.first[ThreadInGrid()] = -1;
}

// The lists come out in no fixed order.
template <typename P>
__global__ void LinkPairs(CombineInputs in, RowLists lists) {
  FollowPreviousKernel();
  const int64_t pair = ThreadInGrid();
  if (pair >= in.tokens * in.top_k) return;
  const int32_t row = in.index[pair];
  lists.next[pair] = in.HasRow(row) && WeightOf<P>(in, pair) != 0 ? atomicExch(lists.first + row, pair) : -1;
}

// A group of warps serves one pair. A token's pairs are neighbours, so its gradient comes from memory once.
template <typename P, int kLanes>
__device__ void PairGrads(const CombineInputs& in, const CombineGrads& grads, RowLists lists, int64_t block) {
  using Sum = typename P::Sum;
  const int64_t pair = block * (kThreads / kLanes) + threadIdx.x / kLanes, packs = in.width / P::kSize;
  const bool exists = pair < in.tokens * in.top_k;
  const int lane = threadIdx.x % kLanes;
  const int32_t row = exists ? in.index[pair] : -1;
  const Sum weight = exists ? WeightOf<P>(in, pair) : 0;
  const bool ends_list = exists && lists.next[pair] < 0;  // HasOnly would load it one latency later
  Sum dot = 0;
  if (in.HasRow(row)) {
    const bool owns_row = lists.first[row] == pair && ends_list;
    const P* x = static_cast<const P*>(in.x) + row * packs + lane;
    const P* out_grad = static_cast<const P*>(grads.out) + static_cast<int32_t>(pair) / in.top_k * packs + lane;
    P* x_grad = static_cast<P*>(grads.x) + row * packs + lane;
    constexpr int kStep = kLanes * kPacksInFlight;
#pragma unroll 1
    for (int64_t left = packs - lane; left > 0; left -= kStep, x += kStep, out_grad += kStep, x_grad += kStep) {
      P values[kPacksInFlight], incoming[kPacksInFlight];
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        values[i] = LoadPackIf(kLanes * i < left, x + kLanes * i);
        incoming[i] = LoadPackIf(kLanes * i < left, out_grad + kLanes * i);
      }
#pragma unroll
      for (int i = 0; i < kPacksInFlight; ++i) {
        Sum scaled[P::kSize];
#pragma unroll
        for (int e = 0; e < P::kSize; ++e) {
          dot += values[i][e] * incoming[i][e];
          scaled[e] = weight * incoming[i][e];
        }
        if (owns_row && kLanes * i < left) StorePack(x_grad + kLanes * i, P::Rounded(scaled));
      }
    }
  }
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) dot += __shfl_xor_sync(kWholeWarp, dot, distance);
  if constexpr (kLanes > kWarpSize) {
    __shared__ Sum dots[kThreads / kWarpSize];
    const int warp = threadIdx.x / kWarpSize;
    if (lane % kWarpSize == 0) dots[warp] = dot;
    __syncthreads();
    for (int other = 1; lane == 0 && other < kLanes / kWarpSize; ++other) dot += dots[warp + other];
  }
  if (exists && lane == 0) in.StoreLikeWeight<typename P::Element>(grads.weights, pair, dot);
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
__device__ void RemainingRowGrads(const CombineInputs& in, const CombineGrads& grads, RowLists lists, int64_t blocks) {
  __shared__ int32_t sorted[kThreads];
  const int64_t my_row = blockIdx.x + threadIdx.x % 32 * blocks;
  const int32_t my_first = my_row < in.rows ? lists.first[my_row] : -1;
  const bool unowned = my_row < in.rows && (my_first < 0 || lists.next[my_first] >= 0);
  for (unsigned left = __ballot_sync(kWholeWarp, unowned); left; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const int32_t first = __shfl_sync(kWholeWarp, my_first, lane);
    const int count = first < 0 ? 0 : SortList(first, lists.next, sorted);
    SumPairs<P>(in, grads, blockIdx.x + lane * blocks, sorted, count);
  }
}

// One kernel for both, so that the few remaining rows do not have the device to themselves.
template <typename P, int kLanes>
__global__ void __launch_bounds__(kThreads, 5)
    Grads(CombineInputs in, CombineGrads grads, RowLists lists, int64_t row_blocks) {
  FollowPreviousKernel();
  if (blockIdx.x < row_blocks) return RemainingRowGrads<P>(in, grads, lists, row_blocks);
  PairGrads<P, kLanes>(in, grads, lists, blockIdx.x - row_blocks);
}

}  // namespace

void CombineGrad(const CombineInputs& in, const CombineGrads& grads, const Device& device) {
  const int64_t pairs = in.tokens * in.top_k, resident_blocks = 4 * PropertiesOf(device).multiprocessors;
  const int64_t row_blocks = std::max(CeilDiv(in.rows, 32), std::min(in.rows, resident_blocks));
  const RowLists lists{device.Scratch<int32_t>(in.rows), device.Scratch<int32_t>(pairs)};
  Launch(EmptyLists, CeilDiv(in.rows, kThreads), kThreads, 0, device, lists, in.rows);
  VisitPack(in.dtype, CommonAlignment(in.width * SizeOf(in.dtype), in.x, grads.out, grads.x), [&](auto pack) {
    using P = decltype(pack);
    Launch(LinkPairs<Pack<typename P::Element, 1>>, CeilDiv(pairs, kThreads), kThreads, 0, device, in, lists);
    // Short-lived blocks keep the accesses close together, and leave no long tail.
    const int64_t fitting = in.width / P::kSize / kPacksPerLane;
    const int lanes = fitting >= 128 ? 128 : fitting >= 64 ? 64 : 32;
    const auto kernel = lanes == 128 ? Grads<P, 128> : lanes == 64 ? Grads<P, 64> : Grads<P, 32>;
    Launch(kernel, row_blocks + CeilDiv(pairs * lanes, kThreads), kThreads, 0, device, in, grads, lists, row_blocks);
  });
}

}  // namespace pmo::gpu
