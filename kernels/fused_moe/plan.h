// Every choice of kernel and tile for the fused layer on the GPU. It depends on sizes alone, never on the routing.
// Nothing here needs CUDA, so every build has it.
#pragma once

#include "kernels/fused_moe/block.h"

namespace pmo::gpu {

constexpr int kStepRows = 256;                         // STEP in staging.py
constexpr int kTermColumns = 128;                      // HALF_N in hopper/pipeline.py
constexpr int64_t kWorkspaceBytes = int64_t{2} << 30;  // longer batches are cut into chunks, unless they are trained on
constexpr int64_t kExpandedBytes = 512 << 20;          // expanded experts held at once, unless one alone is larger

// One of the PROGRAMS in staging.py.
struct Staging {
  bool whole_rows;
  int warps;
};

struct Plan {
  int64_t chunk_tokens;
  bool persistent;      // one kernel is the whole block, and no other choice applies
  bool hopper;          // sm_90, which has kernels of its own
  bool aligned;         // every row starts on 16 bytes, so loads can be vectors
  bool decode;          // weight-only formats are unpacked inside the product; otherwise they are expanded first
  bool quantize;        // rows are quantised to meet 8-bit weights; otherwise those are expanded too
  bool blocks;          // so they are for fp8_block's, which block_product_kernel.py then multiplies
  bool sorted;          // a single token's pairs need no sort
  bool spread;          // tokens are copied to sorted rows before the first product, which then need not gather
  bool wide;            // the first product takes twice the columns in a program
  bool narrow;          // the second takes half
  bool few_rows;        // so a program quantises its row all at once
  bool fuse_gradient;   // the activation's gradient is taken inside the product before it
  bool exact_gradient;  // it is not, and that product's result stays in float32
  bool fold_adapters;   // their second halves are further steps of the products, not kernels of their own
  int tile_rows;        // the most pairs in a tile
  int activated_rows;   // by one program of activate_kernel.py
  int low_splits = 1;   // along K, of the first half of an adapter
  // For each product:
  int splits[2];       // along K
  DType parts[2];      // of the sums that it leaves to the next kernel
  Staging staging[2];  // what makes its input

  bool Decodes(const ExpertWeights& w) const { return w.quantized() && !w.eight_bit() && decode; }
  bool Quantizes(const ExpertWeights& w) const { return blocks || (w.eight_bit() && quantize); }
  bool Expands(const ExpertWeights& w) const { return w.quantized() && !Decodes(w) && !Quantizes(w); }
  bool AddsAdapters(const MoeInputs& in) const { return in.adapted() && !fold_adapters; }
  // Whether activate_kernel.py stages the second product's input.
  bool ActivateStages(const MoeInputs& in) const { return Decodes(in.w1) && Decodes(in.w2); }
  // The variant of a product with w that holds tile_rows.
  int BlockM(const MoeInputs& in, const ExpertWeights& w) const;
};

Plan ChoosePlan(const MoeInputs& in, const MoeOutputs& out, const GpuProperties& gpu);
Plan ChooseGradientPlan(const MoeInputs& in, const MoeGradients& gradients, const GpuProperties& gpu);

// Whether gpu/persistent can run this block's forward pass, and is the faster.
bool WorthPersisting(const Block& block, const GpuProperties& gpu);

// Into how many programs combine_kernel.py cuts a token's row.
int64_t CombinePieces(const MoeInputs& in, int splits, const GpuProperties& gpu);

// How many experts of w to expand at a time.
int ExpandedExperts(const MoeInputs& in, const ExpertWeights& w);

enum class Path { kExpand = -1, kFree, kDecode, kBlocks, kPersistent };
enum class Pass { kForward, kBackward };

// Notes that this plan runs now. With PADDLE_MOE_OPS_PRINT_PLAN set, prints each new one.
void Report(Pass pass, const Plan& plan);

}  // namespace pmo::gpu

// For tests and tuning: forces these choices in all later calls, where the inputs allow. 0 leaves one free.
PMO_EXPORT void pmo_override_plan(pmo::gpu::Path path, int tile_rows, int first_splits, int second_splits,
                                  int chunk_tokens);
