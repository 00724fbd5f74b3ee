// The passes of encode.simd.cc, with one thread for each group of each column. They write the stored layout
// themselves, since the host could not pack words as fast as they are found.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "kernels/common/gpu/runtime.h"
#include "kernels/quantize/byte_search.cuh"
#include "kernels/quantize/group.h"
#include "kernels/quantize/quantize.h"
#include "kernels/quantize/stored.cuh"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kMostChoices = 2 * ByteSearch::kMaps;  // of a column: choice c has map c / 2, and is negative if odd
constexpr int64_t kBatchWeights = 1 << 28;           // or one expert; scratch is a quarter of a byte for each

// Some of the experts. Threads and scratch count columns fastest, then groups, then experts.
struct Batch : StackedQuantizeArgs {
  QuantizedLayout layout;
  Tuning tuning;
  float* largest_steps;  // [experts, columns]
  int* choices;          // [experts, columns]
  float* errors;         // [experts, groups, columns, kMostChoices]
};

struct Place {
  int64_t index, expert, group, column;
  int64_t of_column;  // into [experts, columns]

  __device__ Place(const Batch& batch, int64_t groups)
      : index(int64_t{blockIdx.x} * kThreads + threadIdx.x),
        expert(index / batch.columns / groups),
        group(index / batch.columns % groups),
        column(index % batch.columns),
        of_column(expert * batch.columns + column) {}
};

template <typename T>
PMO_LANES void LoadGroupOf(const Batch& batch, const Place& at, float* weights) {
  const T* from = static_cast<const T*>(batch.weights);
  from += (at.expert * batch.rows + at.group * kGroupRows) * batch.columns + at.column;
#pragma unroll
  for (int p = 0; p < kGroupRows; ++p) weights[p] = from[(batch.permuted ? PermutedRow(p) : p) * batch.columns];
}

PMO_LANES void LoadGroup(const Batch& batch, const Place& at, float* weights) {
  if (batch.dtype == DType::kFloat32) return LoadGroupOf<float>(batch, at, weights);
  if (batch.dtype == DType::kFloat16) return LoadGroupOf<__half>(batch, at, weights);
  LoadGroupOf<__nv_bfloat16>(batch, at, weights);
}

template <typename Codes>
PMO_LANES float SuperScale(const Batch& batch, const Place& at, int choice) {
  const float size = SuperScaleSize(batch.largest_steps[at.of_column], batch.dtype, batch.tuning, Codes::kBits);
  return choice % 2 ? -size : size;
}

__global__ void __launch_bounds__(kThreads) FindLargestSteps(const Batch batch) {
  FollowPreviousKernel();
  const Place at(batch, batch.layout.groups);
  if (at.expert >= batch.experts) return;
  float weights[kGroupRows];
  LoadGroup(batch, at, weights);
  bool finite = true;
  for (const float weight : weights) finite &= isfinite(weight);
  if (!finite) batch.not_finite[at.expert] = 1;
  // Steps are not negative, so their bits order as they do.
  atomicMax(reinterpret_cast<int*>(batch.largest_steps + at.of_column), BitCast<int>(ModelStep(weights, batch.tuning)));
}

template <typename Codes>
__global__ void __launch_bounds__(kThreads) TryChoices(const Batch batch) {
  if constexpr (Codes::kMaps > 1) Codes::FillTable();
  FollowPreviousKernel();
  const Place at(batch, batch.layout.groups);
  if (at.expert >= batch.experts) return;
#pragma unroll 1
  for (int choice = 0; choice < 2 * Codes::kMaps; ++choice) {
    float weights[kGroupRows];
    LoadGroup(batch, at, weights);
    const Group group(weights, SuperScale<Codes>(batch, at, choice), batch.tuning);
    batch.errors[at.index * kMostChoices + choice] = group.LikelyError(Codes(choice / 2));
  }
}

// One thread a column. It also writes all that is not a group's.
template <typename Codes>
__global__ void __launch_bounds__(kThreads) Choose(const Batch batch) {
  FollowPreviousKernel();
  const Place at(batch, 1);
  if (at.expert >= batch.experts) return;
  const int64_t groups = batch.layout.groups;
  int best = 0;
  float least_error = INFINITY;
  for (int choice = 0; choice < 2 * Codes::kMaps; ++choice) {
    const float* errors = batch.errors + (at.expert * groups * batch.columns + at.column) * kMostChoices + choice;
    float error = 0;
    for (int64_t group = 0; group < groups; ++group) error += errors[group * batch.columns * kMostChoices];
    if (error < least_error) best = choice, least_error = error;
  }
  batch.choices[at.of_column] = best;

  uint8_t* const expert = batch.stored + at.expert * batch.layout.expert_bytes;
  float* const values = reinterpret_cast<float*>(expert + batch.layout.columns_offset) + at.column;
  values[0] = SuperScale<Codes>(batch, at, best);
  if (batch.format == Format::kWint2) {
    values[batch.layout.strips * kStripColumns] = CodeScale(best / 2);
    values[2 * batch.layout.strips * kStripColumns] = CodeZp(best / 2);
  }
  if (at.column == 0) {
    *reinterpret_cast<QuantizedHeader*>(expert) = {kLayoutVersion,           batch.format,   int32_t(batch.rows),
                                                   int32_t(batch.columns),   batch.permuted, CodeKind::kInteger,
                                                   int32_t(DType::kBFloat16)};
  }
}

template <Format kFormat>
PMO_LANES void StoreGroup(const Batch& batch, const Place& at, int scale, int* codes) {
  constexpr int kWords = QuantizedLayout(kFormat, 0, 0).words_per_group, kCodes = kFormat == Format::kWint2_5 ? 2 : 4;
  const int64_t record = at.column / kStripColumns * batch.layout.groups + at.group;
  const int column = at.column % kStripColumns;
  uint8_t* const expert = batch.stored + at.expert * batch.layout.expert_bytes;
  uint8_t* const tail = expert + batch.layout.tails_offset + record * batch.layout.tail_bytes;
  if constexpr (kFormat == Format::kWint2) {
    atomicOr(reinterpret_cast<uint32_t*>(tail) + column / 8, uint32_t(scale) << column % 8 * 4);
  } else {
    codes[CodeWords(kFormat) - 1] |= scale;
  }
  if constexpr (kFormat == Format::kWint2_75) reinterpret_cast<uint16_t*>(tail)[column] = codes[20] | codes[21] << 8;

  uint32_t* const words = FirstWord(expert, batch.layout, at.group, at.column);
  for (int word = 0; word < kWords; ++word) {
    uint32_t bits = 0;
    for (int i = 0; i < kCodes; ++i) bits |= uint32_t(codes[word * kCodes + i]) << 32 / kCodes * i;
    words[word * kWordStride] = bits;
  }
}

template <Format kFormat, typename Codes>
__global__ void __launch_bounds__(kThreads) EncodeGroups(const Batch batch) {
  if constexpr (Codes::kMaps > 1) Codes::FillTable();
  FollowPreviousKernel();
  const Place at(batch, batch.layout.groups);
  if (at.expert >= batch.experts) return;
  float weights[kGroupRows];
  LoadGroup(batch, at, weights);
  const int choice = batch.choices[at.of_column];
  int codes[CodeWords(kFormat)];
  const int scale = Group(weights, SuperScale<Codes>(batch, at, choice), batch.tuning).Encode(Codes(choice / 2), codes);
  StoreGroup<kFormat>(batch, at, scale, codes);
}

template <Format kFormat, typename Codes>
void Encode(const StackedQuantizeArgs& args, const Tuning& tuning, const Device& device) {
  const QuantizedLayout layout(kFormat, args.rows, args.columns);
  const int64_t expert_weights = args.rows * args.columns;
  const int64_t most = std::clamp<int64_t>(kBatchWeights / expert_weights, 1, args.experts);
  Batch batch{args,
              layout,
              tuning,
              device.Scratch<float>(most * args.columns),
              device.Scratch<int>(most * args.columns),
              device.Scratch<float>(most * layout.groups * args.columns * kMostChoices)};
  FillBytes(args.stored, 0, args.experts * layout.expert_bytes, device);
  FillBytes(args.not_finite, 0, args.experts * sizeof(int32_t), device);
  for (int64_t first = 0; first < args.experts; first += most) {
    batch.experts = std::min(most, args.experts - first);
    batch.weights = static_cast<const char*>(args.weights) + first * expert_weights * SizeOf(args.dtype);
    batch.stored = args.stored + first * layout.expert_bytes;
    batch.not_finite = args.not_finite + first;
    const int64_t columns = batch.experts * args.columns, blocks = CeilDiv(columns * layout.groups, kThreads);
    FillBytes(batch.largest_steps, 0, columns * sizeof(float), device);
    Launch(FindLargestSteps, blocks, kThreads, 0, device, batch);
    Launch(TryChoices<Codes>, blocks, kThreads, 0, device, batch);
    Launch(Choose<Codes>, CeilDiv(columns, kThreads), kThreads, 0, device, batch);
    Launch(EncodeGroups<kFormat, Codes>, blocks, kThreads, 0, device, batch);
  }
}

}  // namespace

void Quantize(const StackedQuantizeArgs& args, const Device& device) {
  if (args.format == Format::kWint2) return Encode<Format::kWint2, ByteSearch>(args, kWint2, device);
  if (args.format == Format::kWint2_5) return Encode<Format::kWint2_5, Wint2_5Search>(args, kWint2_5, device);
  Encode<Format::kWint2_75, Wint2_75Search>(args, kWint2_75, device);
}

}  // namespace pmo::gpu
