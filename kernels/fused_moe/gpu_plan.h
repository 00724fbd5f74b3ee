// Every choice of kernel and tile for the fused layer on the GPU. It depends on sizes alone, never on the routing.
#pragma once

#include "kernels/common/gpu.h"
#include "kernels/fused_moe/fused_moe_grad.h"

namespace pmo::gpu {

constexpr int kStepRows = 256;                         // STEP in staging.py
constexpr int64_t kWorkspaceBytes = int64_t{2} << 30;  // longer batches are cut into chunks of tokens
constexpr int64_t kExpandedBytes = 512 << 20;          // expanded experts held at once, unless one alone is larger
constexpr int64_t kMostGradientPairs = 1 << 30;        // the gradient takes all tokens at once

struct Plan {
  int64_t chunk_tokens;
  bool aligned;       // every row starts on 16 bytes, so loads can be vectors
  bool decode;        // quantised weights are unpacked inside the product; otherwise they are expanded first
  bool sorted;        // a single token's pairs need no sort
  int tile_rows;      // the most pairs in a tile
  int plain_block_m;  // the variant for plain or expanded weights; at least tile_rows
  int splits[2];      // along K, for each product that decodes
  int64_t ahead;      // bytes of each chosen expert's w2 that the first product brings into L2

  bool Decodes(const ExpertWeights& w) const { return w.quantized() && decode; }
  bool Expands(const ExpertWeights& w) const { return w.quantized() && !decode; }
};

Plan ChoosePlan(const MoeInputs& in, const Properties& gpu);
Plan ChooseGradientPlan(const MoeInputs& in, const MoeGradients& gradients);

// How many experts of w to expand at a time.
int ExpandedExperts(const MoeInputs& in, const ExpertWeights& w);

}  // namespace pmo::gpu

// For tests and tuning: forces these choices in all later calls, where the inputs allow. 0 leaves one free.
// `decode` is 1 to decode and -1 to expand.
extern "C" __attribute__((visibility("default"))) void pmo_override_plan(int decode, int tile_rows, int first_splits,
                                                                         int second_splits, int chunk_tokens);
