// The fused layer's launches. For each chunk of tokens:
//
//   sort -> up                                  -> product        -> combine     plain or expanded weights
//   sort -> stage -> decode_product -> activate -> decode_product -> combine     weights decoded in registers
//
// The two products take their paths separately, so formats mix freely.
#include <utility>

#include "kernels/fused_moe/activate_kernel.h"
#include "kernels/fused_moe/combine_kernel.h"
#include "kernels/fused_moe/decode_product_kernel.h"
#include "kernels/fused_moe/gpu_plain_weights.h"
#include "kernels/fused_moe/stage_kernel.h"
#include "kernels/fused_moe/up_kernel.h"

namespace pmo::gpu {
namespace {

template <typename Pointer>
Pointer Advanced(Pointer pointer, int64_t bytes) {
  return pointer ? reinterpret_cast<Pointer>(reinterpret_cast<uintptr_t>(pointer) + bytes) : nullptr;
}

int64_t PaddedColumns(const ExpertWeights& w) { return RoundUp(w.columns, kStripColumns); }

// A product's input in the form of staging.py.
struct Staged {
  void* values = nullptr;
  float* scales = nullptr;
};

// Sized for the largest chunk, and cut from one allocation, since each costs the host microseconds.
struct Workspace {
  Staged staged[2];
  void* hidden = nullptr;  // [sorted rows, intermediate], unless both products decode
  void* parts[2] = {};     // [pairs, splits, columns] of a product that decodes; else the second's sorted rows

  Workspace(const MoeInputs& in, const Plan& plan, const Device& device) {
    Cut(in, plan, static_cast<char*>(device.allocate(Cut(in, plan, nullptr))));
  }

 private:
  int64_t Cut(const MoeInputs& in, const Plan& plan, char* base) {
    int64_t used = 0;
    const auto take = [&](int64_t bytes) { return Advanced(base, std::exchange(used, used + RoundUp(bytes, 256))); };
    const int64_t pairs = plan.chunk_tokens * in.top_k;
    for (const int product : {0, 1}) {
      const ExpertWeights& w = product ? in.w2 : in.w1;
      if (!plan.Decodes(w)) continue;
      const int64_t steps = (product ? pairs : plan.chunk_tokens) * CeilDiv(w.rows, kStepRows);
      staged[product] = {take(steps * kStepRows * 2), reinterpret_cast<float*>(take(steps * sizeof(float)))};
      parts[product] = take(pairs * plan.splits[product] * PaddedColumns(w) * sizeof(float));
    }
    if (!plan.Decodes(in.w1) || !plan.Decodes(in.w2)) hidden = take(pairs * in.intermediate() * SizeOf(in.dtype));
    if (!plan.Decodes(in.w2)) parts[1] = take(pairs * in.hidden() * SizeOf(in.dtype));
    return used;
  }
};

struct Chunk {
  const MoeInputs& in;
  const MoeOutputs& out;
  const Plan& plan;
  const Workspace& workspace;
  const PlainWeightSource& plain_weights;
  const Device& device;
  const SortedPairs sorted;

  void Run() const {
    if (plan.Decodes(in.w1)) {
      StageRows(in.x, in.tokens, nullptr, in.w1, workspace.staged[0]);
      Decode(0);
      ActivateParts();
    } else {
      plain_weights.ForEachChunk(in.w1, sorted, [&](const PlainWeights& w) { MultiplyUp(w); });
      if (plan.Decodes(in.w2)) StageRows(workspace.hidden, in.pairs(), sorted.order, in.w2, workspace.staged[1]);
    }
    if (plan.Decodes(in.w2)) {
      Decode(1);
    } else {
      plain_weights.Multiply(workspace.hidden, in.w2, /*transposed=*/false, workspace.parts[1], sorted);
    }
    CombineParts();
  }

  void StageRows(const void* source, int64_t rows, const int32_t* order, const ExpertWeights& w, Staged into) const {
    Stage::Launch(device, {in.dtype},
                  {.source = source,
                   .order = order,
                   .staged = into.values,
                   .staged_scales = into.scales,
                   .weights = w.data,
                   .format = static_cast<int>(w.format),
                   .width = w.rows,
                   .rows = rows});
  }

  void Decode(int product) const {
    const ExpertWeights& w = product ? in.w2 : in.w1;
    DecodeProduct::Launch(device, {static_cast<int>(w.format), plan.tile_rows},
                          {.staged = workspace.staged[product].values,
                           .staged_scales = workspace.staged[product].scales,
                           .weights = w.data,
                           .out = workspace.parts[product],
                           .tiles = sorted.tiles,
                           .order = sorted.order,
                           .ids = in.topk_ids,
                           .wide_ids = in.wide_ids,
                           .experts = in.experts,
                           .pairs_per_row = product ? 1 : in.top_k,
                           .expert_words = w.layout().expert_bytes / 4,
                           .groups = w.layout().groups,
                           .strips = w.layout().strips,
                           .splits = plan.splits[product],
                           .max_tiles = sorted.max_tiles});
  }

  void ActivateParts() const {
    Activate::Launch(device, {in.dtype},
                     {.parts = workspace.parts[0],
                      .bias = in.b1,
                      .preactivation = out.preactivation,
                      .hidden = workspace.hidden,
                      .order = workspace.hidden ? sorted.order : nullptr,
                      .staged = workspace.staged[1].values,
                      .staged_scales = workspace.staged[1].scales,
                      .weights = in.w2.data,
                      .format = static_cast<int>(in.w2.format),
                      .ids = in.topk_ids,
                      .wide_ids = in.wide_ids,
                      .experts = in.experts,
                      .splits = plan.splits[0],
                      .part_width = PaddedColumns(in.w1),
                      .width = in.intermediate(),
                      .gated = in.gated(),
                      .activation = static_cast<int>(in.activation),
                      .pairs = in.pairs()});
  }

  void MultiplyUp(const PlainWeights& w) const {
    Up::Launch(device, {in.dtype, in.gated(), plan.aligned, plan.plain_block_m},
               {.x = in.x,
                .w = w.view.data,
                .w_map = w.view,
                .bias = in.b1,
                .preactivation = out.preactivation,
                .hidden = workspace.hidden,
                .hidden_map = triton::RaggedRows(workspace.hidden, in.dtype, in.pairs(), in.intermediate()),
                .tiles = sorted.tiles,
                .tile_starts = sorted.tile_starts,
                .order = sorted.order,
                .ids = in.topk_ids,
                .wide_ids = in.wide_ids,
                .experts = in.experts,
                .first_expert = w.first_expert,
                .end_expert = w.end_expert,
                .pairs = in.pairs(),
                .top_k = in.top_k,
                .depth = in.hidden(),
                .width = in.intermediate(),
                .activation = static_cast<int>(in.activation),
                .next_weights = in.w2.data,
                .next_expert_bytes = in.w2.rows * in.w2.columns * SizeOf(in.dtype),
                .ahead = plan.ahead,
                .max_tiles = sorted.max_tiles});
  }

  void CombineParts() const {
    const bool decoded = plan.Decodes(in.w2);
    Combine::Launch(device, {in.dtype, decoded ? DType::kFloat32 : in.dtype, plan.aligned, plan.splits[1] > 1},
                    {.parts = workspace.parts[1],
                     .rows = decoded ? nullptr : sorted.rows,
                     .bias = in.b2,
                     .topk_weights = in.topk_weights,
                     .y = out.y,
                     .ids = in.topk_ids,
                     .wide_ids = in.wide_ids,
                     .experts = in.experts,
                     .top_k = in.top_k,
                     .splits = plan.splits[1],
                     .part_width = decoded ? PaddedColumns(in.w2) : in.hidden(),
                     .width = in.hidden(),
                     .tokens = in.tokens});
  }
};

}  // namespace

void FusedMoe(const MoeInputs& all_in, const MoeOutputs& all_out, const Device& device) {
  const Plan plan = ChoosePlan(all_in, Use(device));
  const Workspace workspace(all_in, plan, device);
  MoeInputs in = all_in;
  const PlainWeightSource plain_weights(in, plan, device);
  for (int64_t token = 0; token < all_in.tokens; token += plan.chunk_tokens) {
    const int64_t pair = token * all_in.top_k, element = SizeOf(all_in.dtype);
    in = all_in;
    in.tokens = std::min(plan.chunk_tokens, all_in.tokens - token);
    in.x = Advanced(in.x, token * in.hidden() * element);
    in.topk_weights += pair;
    in.topk_ids = Advanced(in.topk_ids, pair * (in.wide_ids ? 8 : 4));
    const MoeOutputs out{Advanced(all_out.y, token * in.hidden() * element),
                         Advanced(all_out.preactivation, pair * in.w1.columns * element)};
    const SortedPairs sorted =
        plan.sorted ? SortByExpert(in.topk_ids, in.wide_ids, in.pairs(), in.experts, plan.tile_rows, device)
                    : SortedPairs{.max_tiles = in.top_k};
    Chunk{in, out, plan, workspace, plain_weights, device, sorted}.Run();
  }
}

}  // namespace pmo::gpu
