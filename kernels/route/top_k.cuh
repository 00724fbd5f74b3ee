// A warp picks the largest of up to 32 * kPerLane values. Lane l holds values l, l + 32, ...
#pragma once

#include <cstdint>

#include "kernels/common/gpu/runtime.h"

namespace pmo::gpu {

constexpr uint32_t kNeverChosen = 0;  // below the key of every float

// An integer that orders as the float does, with NaN as -inf and -0 as 0.
__device__ inline uint32_t RankKey(float value) {
  const uint32_t bits = __float_as_uint(value != value ? -INFINITY : value + 0.0f);
  return bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

// Returns, in lane j < count, the position of the j-th largest key. Ties go to the lower position.
template <int kPerLane>
__device__ int TopK(uint32_t (&keys)[kPerLane], int count) {
  const int lane = threadIdx.x % kWarpSize;
  int mine = 0;
  for (int slot = 0; slot < count; ++slot) {
    uint32_t best = keys[0], where = lane;
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      if (keys[i] > best) best = keys[i], where = i * kWarpSize + lane;
    }
    const uint32_t largest = __reduce_max_sync(kWholeWarp, best);
    const int winner = __reduce_min_sync(kWholeWarp, best == largest ? where : UINT32_MAX);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (winner == i * kWarpSize + lane) keys[i] = kNeverChosen;
    }
    if (lane == slot) mine = winner;
  }
  return mine;
}

template <typename T>
__device__ T WarpSum(T value) {
  for (int distance = kWarpSize / 2; distance; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// Ignores NaN.
__device__ inline float WarpMax(float value) {
  const uint32_t key = __reduce_max_sync(kWholeWarp, RankKey(value));
  return __uint_as_float(key & 0x80000000 ? key ^ 0x80000000 : ~key);
}

}  // namespace pmo::gpu
