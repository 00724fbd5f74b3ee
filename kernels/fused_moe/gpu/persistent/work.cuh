// What the persistent kernel is given, and what the warps of a thread block share.
#pragma once

#include "kernels/fused_moe/gpu/persistent/block.h"
#include "kernels/fused_moe/gpu/persistent/instructions.cuh"

namespace pmo::gpu::persistent {

constexpr int kWarps = 8, kTeam = kWarps * kWarpSize;  // of each team: one multiplies, and the other routes
constexpr int kPack = kPackBytes / 2;                  // of 16-bit values
enum Meeting { kMultiplying = 1, kRouting, kBothTeams };

template <typename T>
struct Experts {
  const T *w1, *w2;
  int width;  // 0 if there are none
};

template <typename T>
struct Args {
  const T* x;
  int tokens, hidden;
  int busy_blocks;  // those that are dealt slices
  Experts<T> shared, routed;
  RouterInputs router, gate;  // the gate's weight may be null
  RouteArgs choice;
  float* parts;  // [blocks, tokens, hidden]
  T* y;
};

// kSliceWidth of an expert's intermediate columns.
template <typename T>
struct Slice {
  const T *gate_columns, *w2_rows;
  int expert_width;
  float weights[kMostTokens];  // 0 for a token that did not choose the expert
};

// The shared expert's slices, then those of each chosen expert, are dealt to the blocks in turn. These are one block's.
template <typename T>
struct Hand {
  Slice<T> slices[kMostSlices];
  Event routed;  // until then only the shared expert's are there, without `weights`
  int count;
};

// How many of the first so many slices this block is dealt.
__device__ inline int Dealt(int slices, int busy_blocks) {
  return blockIdx.x < busy_blocks ? (slices + busy_blocks - 1 - blockIdx.x) / busy_blocks : 0;
}

template <typename T>
__device__ void Place(Slice<T>& slice, const Experts<T>& experts, int64_t expert, int column, int hidden) {
  const int64_t first_row = expert * experts.width;
  slice.gate_columns = experts.w1 + 2 * first_row * hidden + column;
  slice.w2_rows = experts.w2 + (first_row + column) * hidden;
  slice.expert_width = experts.width;
}

}  // namespace pmo::gpu::persistent
