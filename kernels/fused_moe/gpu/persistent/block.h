// A whole block for a few tokens in one launch, with a thread block on each multiprocessor.
//
// The chosen experts' intermediate columns are cut into slices, which are dealt to the thread blocks. Each takes its
// slices through both products, so the blocks wait for each other only twice: for the logits, and to sum their results.
// The shared expert's weights stream in while the router is at work.
#pragma once

#include "kernels/fused_moe/block.h"

namespace pmo::gpu::persistent {

constexpr int kMostTokens = 8, kMostExperts = 512, kMostGroups = 32;
constexpr int kLeastBlocks = 64, kMostBlocks = 256;
constexpr int kLeastHidden = 256, kHiddenUnit = 64;
constexpr int kSliceWidth = 32, kMostSlices = 40;  // of one thread block

// If no two tokens choose the same expert.
inline int64_t MostSlices(const Block& block) {
  const MoeInputs& in = block.routed;
  const int64_t routed = std::min<int64_t>(in.pairs(), in.experts) * in.intermediate();
  return (routed + (block.shared ? block.shared->intermediate() : 0)) / kSliceWidth;
}

// Does what RunBlock does, if the plan says so. Otherwise it launches nothing, and gives false.
bool TryBlock(const Block& block, void* y, const BlockResults& results, const Device& device);

}  // namespace pmo::gpu::persistent
