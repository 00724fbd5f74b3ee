// The passes of encode.simd.cc, with one block for each column. Between searches a warp holds a group: lane i has the
// rows 2i and 2i + 1. It writes the stored layout itself, since the host could not pack words as fast as they are
// found.
#include <cuda_bf16.h>

#include <algorithm>

#include "kernels/quantize/stored.cuh"
#include "kernels/trellis_search/beam.cuh"
#include "kernels/trellis_search/scales.h"
#include "kernels/trellis_search/trellis_search.h"

namespace pmo::gpu {
namespace {

constexpr int64_t kBatchWeights = 1 << 25;  // scratch is a float for each
constexpr int kSlices = kBeamThreads / (kGroupRows / 4);

// Some columns, which are numbered through all experts.
struct Batch : StackedQuantizeArgs {
  const float* metric;
  QuantizedLayout layout;
  float* rotated;  // [columns of the batch, K]: the weights, until their errors take their place
  float* squares;  // [columns of the batch, K / 64]
  int64_t first;
};

PMO_LANES float WarpSum(float value) {
  for (int span = 1; span < kWarpSize; span *= 2) value += __shfl_xor_sync(kWholeWarp, value, span);
  return value;
}

PMO_LANES float Dot(float2 a, float2 b) { return WarpSum(a.x * b.x + a.y * b.y); }

PMO_LANES float2 Hadamard(float2 rows) {
  rows = {(rows.x + rows.y) / 8, (rows.x - rows.y) / 8};
  for (int span = 1; span < kWarpSize; span *= 2) {
    const float sign = threadIdx.x & span ? -1 : 1;
    rows = {__shfl_xor_sync(kWholeWarp, rows.x, span) + sign * rows.x,
            __shfl_xor_sync(kWholeWarp, rows.y, span) + sign * rows.y};
  }
  return rows;
}

// Of sizes, which order as their bits do. NaN is the largest of all.
PMO_LANES float WarpLargest(float size) {
  uint32_t bits = BitCast<uint32_t>(size);
  for (int span = 1; span < kWarpSize; span *= 2) bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, span));
  return BitCast<float>(bits);
}

// Copies a column, with the rotation's signs, and returns its peak.
PMO_LANES float LoadColumn(const Batch& batch, int64_t start, float* rows) {
  __shared__ uint32_t peaks[kBeamThreads / kWarpSize];
  uint32_t peak = BitCast<uint32_t>(FLT_MIN);
  for (int64_t row = threadIdx.x; row < batch.rows; row += kBeamThreads) {
    const int64_t i = start + row * batch.columns;
    const float weight = batch.dtype == DType::kFloat32   ? static_cast<const float*>(batch.weights)[i]
                         : batch.dtype == DType::kFloat16 ? float(static_cast<const __half*>(batch.weights)[i])
                                                          : float(static_cast<const __nv_bfloat16*>(batch.weights)[i]);
    rows[row] = kTrellisSigns >> row % kGroupRows & 1 ? -weight : weight;
    peak = max(peak, BitCast<uint32_t>(weight) & 0x7fffffff);
  }
  peak = BitCast<uint32_t>(WarpLargest(BitCast<float>(peak)));
  if (threadIdx.x % kWarpSize == 0) peaks[threadIdx.x / kWarpSize] = peak;
  __syncthreads();
  for (const uint32_t other : peaks) peak = max(peak, other);
  return BitCast<float>(peak);
}

PMO_LANES void Rotate(float2* pairs, int groups, float peak, float* squares) {
  for (int i = threadIdx.x; i < groups * kSteps; i += kBeamThreads) {
    const float2 rotated = Hadamard({pairs[i].x / peak, pairs[i].y / peak});
    const float square = Dot(rotated, rotated) / kGroupRows;
    pairs[i] = rotated;
    if (i % kSteps == 0) squares[i / kSteps] = square;
  }
  __syncthreads();
}

template <typename Code>
PMO_LANES float ChooseSuited(const float* squares, int groups) {
  __shared__ float errors[Scales<Code>::kTrials];
  float largest = 0;
  for (int group = 0; group < groups; ++group) largest = fmaxf(largest, squares[group]);
  if (threadIdx.x < Scales<Code>::kTrials) {
    const float suited = Scales<Code>::Trial(largest, threadIdx.x);
    float error = 0, zeros;
    for (int group = 0; group < groups; ++group) error += Scales<Code>::Error(squares[group], suited, zeros);
    errors[threadIdx.x] = error;
  }
  __syncthreads();
  int best = 0;
  for (int trial = 1; trial < Scales<Code>::kTrials; ++trial) best = errors[trial] < errors[best] ? trial : best;
  return Scales<Code>::Trial(largest, best);
}

// How far a group's weights must move to cancel the errors of the rows before it. Only the first warp gets the result.
// `sums` is shared memory, with room for every thread.
PMO_LANES float2 Correction(const float* strip, const float* errors, int first_row, float4* sums) {
  float4 sum{};
#pragma unroll 4
  for (int row = threadIdx.x / (kGroupRows / 4); row < first_row; row += kSlices) {
    const float4 shares =
        __ldg(reinterpret_cast<const float4*>(strip + row * kGroupRows) + threadIdx.x % (kGroupRows / 4));
    const float error = errors[row];
    sum = {sum.x + error * shares.x, sum.y + error * shares.y, sum.z + error * shares.z, sum.w + error * shares.w};
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  float2 shifts{};
  if (threadIdx.x >= kWarpSize) return shifts;
  for (int slice = 0; slice < kSlices; ++slice) {
    const float2 part = reinterpret_cast<const float2*>(sums)[slice * kSteps + threadIdx.x];
    shifts = {shifts.x + part.x, shifts.y + part.y};
  }
  const float2* const own = reinterpret_cast<const float2*>(strip + first_row * kGroupRows) + threadIdx.x;
#pragma unroll 8
  for (int row = 0; row < kGroupRows; ++row) {
    const float2 shares = __ldg(own + row * kSteps);
    const float shift = __shfl_sync(kWholeWarp, row % 2 ? shifts.y : shifts.x, row / 2);
    shifts.x -= 2 * threadIdx.x > row ? shares.x * shift : 0;
    shifts.y -= 2 * threadIdx.x + 1 > row ? shares.y * shift : 0;
  }
  return shifts;
}

PMO_LANES float Target(float levels) {
  return fmaxf(fminf(levels, kLargestTarget / kUnit), -kLargestTarget / kUnit) * kLevel;
}

template <typename Code>
__global__ void __launch_bounds__(kBeamThreads, Code::kWindowBits > 12 ? 2 : 3) EncodeColumns(const Batch batch) {
  __shared__ BeamMemory<Code> memory;
  __shared__ int shared_zeros;
  FollowPreviousKernel();
  const int64_t expert = (batch.first + blockIdx.x) / batch.columns,
                column = (batch.first + blockIdx.x) % batch.columns;
  const int groups = batch.layout.groups;
  uint8_t* const stored = batch.stored + expert * batch.layout.expert_bytes;
  float *const rows = batch.rotated + blockIdx.x * batch.rows, *const squares = batch.squares + blockIdx.x * groups;
  float2* const pairs = reinterpret_cast<float2*>(rows);

  const float peak = LoadColumn(batch, expert * batch.rows * batch.columns + column, rows);
  if (!(peak <= FLT_MAX)) {
    batch.not_finite[expert] = 1;
    return;
  }
  Rotate(pairs, groups, peak, squares);
  const float suited = ChooseSuited<Code>(squares, groups), scale = Scales<Code>::Scale(suited);

  Beam<Code> beam(memory);
  float agreement = 0, energy = 0, decoded_peak = 0;
#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
    const float* const strip = batch.metric ? batch.metric + group * batch.rows * kGroupRows : nullptr;
    float4* const idle = reinterpret_cast<float4*>(memory.targets);  // between searches
    const float2 shifts = strip ? Correction(strip, rows, group * kGroupRows, idle) : float2{};
    float2& weights = pairs[group * kSteps + threadIdx.x % kSteps];
    if (threadIdx.x < kWarpSize) {
      const float2 wanted{weights.x + shifts.x, weights.y + shifts.y};
      float zeros;
      Scales<Code>::Error(Dot(wanted, wanted) / kGroupRows, suited, zeros);
      const float inverse = 1 / (TrellisGain(fmaxf(zeros, 0)) * scale);
      reinterpret_cast<float2*>(memory.weights)[threadIdx.x] = {Target(wanted.x * inverse), Target(wanted.y * inverse)};
      if (threadIdx.x == 0) shared_zeros = zeros;
    }
    __syncthreads();
    if (const int zeros = shared_zeros; zeros != kSilent) {
      beam.Search(strip ? strip + group * kGroupRows * kGroupRows : nullptr, Code::SeamsOf(zeros));
      if (threadIdx.x < kWarpSize) {
        const float2 found = Beam<Code>::Levels(memory.windows[threadIdx.x]);
        const float gain = TrellisGain(zeros) / kLevel;
        const float2 levels{found.x * gain, found.y * gain}, decoded = Hadamard(levels);
        agreement += Dot(weights, levels), energy += Dot(levels, levels);
        decoded_peak = fmaxf(decoded_peak, WarpLargest(fmaxf(fabsf(decoded.x), fabsf(decoded.y))));
        weights = {weights.x - levels.x * scale, weights.y - levels.y * scale};
      }
      if (threadIdx.x < Code::kStepBits) {
        FirstWord(stored, batch.layout, group, column)[threadIdx.x * kWordStride] =
            Code::Word(memory.windows, threadIdx.x);
      }
    }
    __syncthreads();
  }

  if (threadIdx.x > 0) return;
  const float fitted = batch.metric ? scale : agreement / energy;
  reinterpret_cast<float*>(stored + batch.layout.columns_offset)[column] =
      StoredScale(fitted * peak, decoded_peak, batch.dtype);
  if (column > 0) return;
  *reinterpret_cast<QuantizedHeader*>(stored) = {kLayoutVersion,          batch.format, int32_t(batch.rows),
                                                 int32_t(batch.columns),  false,        CodeKind::kInteger,
                                                 int32_t(DType::kFloat32)};
}

}  // namespace

void EncodeTrellis(const StackedQuantizeArgs& args, const float* metric, const Device& device) {
  const QuantizedLayout layout(args.format, args.rows, args.columns);
  const int64_t columns = args.experts * args.columns,
                most = std::clamp<int64_t>(kBatchWeights / args.rows, 1, columns);
  Batch batch{
      args, metric, layout, device.Scratch<float>(most * args.rows), device.Scratch<float>(most * layout.groups), 0};
  FillBytes(args.stored, 0, args.experts * layout.expert_bytes, device);
  FillBytes(args.not_finite, 0, args.experts * sizeof(int32_t), device);
  VisitTrellis(args.format, [&](auto code) {
    for (; batch.first < columns; batch.first += most) {
      Launch(EncodeColumns<decltype(code)>, std::min(most, columns - batch.first), kBeamThreads, 0, device, batch);
    }
  });
}

}  // namespace pmo::gpu
