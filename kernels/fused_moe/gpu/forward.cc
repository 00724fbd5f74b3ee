// The fused layer's launches. For each chunk of tokens:
//
//   sort ->                  up             ->                  product        -> combine   plain or expanded weights
//   sort -> quantize_rows -> up             -> quantize_rows -> product        -> combine   w8a8 and fp8
//   sort -> stage         -> decode_product -> activate      -> decode_product -> combine   decoded in registers
//   sort -> quantize_rows -> spread -> block_product -> quantize_rows -> block_product -> combine fp8_block
//
// But for the last, the two products take their paths separately, so formats mix freely. With adapters, `shrink` and
// `add_low_rank` follow each product, or `shrink` and `adapt` follow `up`. If the plan folds them, `shrink` comes
// before each product, which does the rest.
#include "kernels/fused_moe/gpu/adapters.h"
#include "kernels/fused_moe/gpu/weights.h"
#include "kernels/fused_moe/gpu/workspace.h"
#include "kernels/fused_moe/triton/activate_kernel.h"
#include "kernels/fused_moe/triton/combine_kernel.h"
#include "kernels/fused_moe/triton/decode_product_kernel.h"
#include "kernels/fused_moe/triton/hopper/block_product_kernel.h"
#include "kernels/fused_moe/triton/quantize_rows_kernel.h"
#include "kernels/fused_moe/triton/spread_kernel.h"
#include "kernels/fused_moe/triton/stage_kernel.h"
#include "kernels/fused_moe/triton/up_kernel.h"

namespace pmo::gpu {
namespace {

struct Chunk {
  const MoeInputs& in;
  const MoeOutputs& out;
  const Plan& plan;
  const Workspace& workspace;
  const WeightSource weights;
  const Device& device;
  const SortedPairs sorted;

  void Run() const {
    plan.blocks ? MultiplyByBlocks() : MultiplyEach();
    CombineParts();
  }

  void MultiplyByBlocks() const {
    const Rows tokens = Quantized(0);
    SpreadTokens(tokens);
    MultiplyBlocks(0, {workspace.parts[1], tokens.scales});
    MultiplyBlocks(1, Quantized(1));
  }

  void MultiplyEach() const {
    if (plan.Decodes(in.w1)) {
      StageRows(0);
      Decode(0);
    } else {
      const Rows tokens = in.w1.eight_bit() && !in.x_scale ? Quantized(0) : Rows{in.x, in.x_scale};
      if (plan.spread) SpreadTokens(tokens);
      const Folded folded = FoldedAdapter(0);
      weights.ForEachChunk(in.w1, sorted, [&](const Matrices& w) { MultiplyUp(tokens, w, folded); });
    }
    if (plan.AddsAdapters(in)) AddAdapter(0);
    if (plan.Decodes(in.w1)) ActivateParts();
    if (plan.Decodes(in.w2)) {
      if (!plan.ActivateStages(in)) StageRows(1);
      Decode(1);
    } else {
      const Rows hidden = in.w2.eight_bit() ? Quantized(1) : Rows{workspace.hidden};
      weights.Multiply(hidden, in.w2, /*transposed=*/false, {workspace.parts[1], nullptr, EarlyWeights()}, sorted,
                       FoldedAdapter(1));
    }
    if (plan.AddsAdapters(in)) AddAdapter(1);
  }

  Sums PartsOf(int product) const {
    const ExpertWeights& w = in.WeightsOf(product);
    return {workspace.parts[product], plan.parts[product], plan.Decodes(w) ? PaddedColumns(w) : w.columns,
            plan.splits[product]};
  }

  // Where `up` leaves its sums, if they are needed again.
  void* UpSums() const { return out.preactivation ? out.preactivation : workspace.parts[0]; }
  float* Lows(int product) const { return out.lows ? in.LowsOf(product, out.lows) : workspace.lows; }

  WideRows InputOf(int product) const { return {product ? workspace.hidden : in.x, /*by_token=*/!product}; }

  Folded FoldedAdapter(int product) const {
    if (!plan.fold_adapters) return {};
    return Adapters{in, plan, sorted, device}.Fold(product, Pass::kForward, InputOf(product), Lows(product),
                                                   workspace.folding);
  }

  // After the product. What follows `up` must activate anew.
  void AddAdapter(int product) const {
    const Adapters adapters{in, plan, sorted, device};
    adapters.ShrinkRows(product, Pass::kForward, InputOf(product), Lows(product), /*may_overlap=*/true);
    if (product || plan.Decodes(in.w1)) {
      adapters.AddTo(product, Pass::kForward, PartsOf(product), Lows(product), product ? EarlyWeights() : nullptr);
    } else {
      adapters.AddAndActivate(UpSums(), Lows(0), out.preactivation, workspace.hidden);
    }
  }

  // An expert's result may be beyond float16 when its share of the sum is not, so it is weighted before it is rounded.
  const float* EarlyWeights() const { return in.dtype == DType::kFloat16 ? in.topk_weights : nullptr; }

  void StageRows(int product) const {
    const ExpertWeights& w = in.WeightsOf(product);
    const Scaled into = workspace.inputs[product];
    Stage::Launch(device, {in.dtype, plan.staging[product].warps},
                  {.source = product ? workspace.hidden : in.x,
                   .order = product ? sorted.order : nullptr,
                   .topk_weights = product ? EarlyWeights() : nullptr,
                   .staged = into.values,
                   .staged_scales = into.scales,
                   .ids = product ? in.topk_ids : nullptr,
                   .wide_ids = in.wide_ids,
                   .experts = in.experts,
                   .weights = w.data,
                   .format = static_cast<int>(w.format),
                   .width = w.rows,
                   .rows = product ? in.pairs() : in.tokens});
  }

  void Decode(int product) const {
    const ExpertWeights& w = in.WeightsOf(product);
    const QuantizedLayout stored = w.layout();
    const Folded folded = FoldedAdapter(product);
    DecodeProduct::Launch(device, {static_cast<int>(w.format), plan.BlockM(in, w)},
                          {.staged = workspace.inputs[product].values,
                           .staged_scales = workspace.inputs[product].scales,
                           .weights = w.data,
                           .out = workspace.parts[product],
                           .tiles = sorted.tiles,
                           .order = product ? nullptr : sorted.order,
                           .ids = in.topk_ids,
                           .wide_ids = in.wide_ids,
                           .experts = in.experts,
                           .max_tiles = sorted.max_tiles,
                           .rows_per_pair = CeilDiv(1 << 30, product ? 1 : in.top_k),
                           .expert_words = stored.expert_bytes / 4,
                           .tails_offset = stored.tails_offset / 4,
                           .columns_offset = stored.columns_offset / 4,
                           .groups = stored.groups,
                           .strips = stored.strips,
                           .splits = plan.splits[product],
                           .steps_each = CeilDiv(CeilDiv(w.rows, kStepRows), plan.splits[product]),
                           .out_type = static_cast<int>(plan.parts[product]),
                           .lows = folded.exact_lows,
                           .factor = folded.exact_factor,
                           .rank = folded.rank,
                           .width = w.columns});
  }

  void MultiplyBlocks(int product, Rows rows) const {
    const ExpertWeights& w = in.WeightsOf(product);
    const QuantizedLayout stored = w.layout();
    BlockProduct::Launch(device, {in.dtype, /*up=*/!product},
                         {.source_map = triton::RaggedRows(rows.values, in.pairs(), w.rows),
                          .row_scales = rows.scales,
                          .weights = w.data,
                          .bias = in.b1,
                          .out = product ? workspace.parts[1] : workspace.hidden,
                          .topk_weights = product ? EarlyWeights() : nullptr,
                          .order = sorted.order,
                          .tiles = sorted.tiles,
                          .tile_starts = sorted.tile_starts,
                          .counter = sorted.counter,
                          .experts = in.experts,
                          .top_k = in.top_k,
                          .expert_words = stored.expert_bytes / 4,
                          .tails_offset = stored.tails_offset / 4,
                          .groups = stored.groups,
                          .strips = stored.strips,
                          .activation = static_cast<int>(in.activation.kind),
                          .parameter_a = in.activation.parameters[0],
                          .parameter_b = in.activation.parameters[1]});
  }

  void ActivateParts() const {
    Activate::Launch(device, {in.dtype, plan.parts[0], plan.staging[1].whole_rows, plan.staging[1].warps},
                     {.parts = workspace.parts[0],
                      .bias = in.b1,
                      .preactivation = out.preactivation,
                      .hidden = workspace.hidden,
                      .order = sorted.order,
                      .topk_weights = EarlyWeights(),
                      .staged = plan.ActivateStages(in) ? workspace.inputs[1].values : nullptr,
                      .staged_scales = workspace.inputs[1].scales,
                      .weights = in.w2.data,
                      .format = static_cast<int>(in.w2.format),
                      .ids = in.topk_ids,
                      .wide_ids = in.wide_ids,
                      .experts = in.experts,
                      .splits = plan.splits[0],
                      .part_width = PaddedColumns(in.w1),
                      .width = in.intermediate(),
                      .gated = in.gated(),
                      .activation = static_cast<int>(in.activation.kind),
                      .parameter_a = in.activation.parameters[0],
                      .parameter_b = in.activation.parameters[1],
                      .pairs = in.pairs(),
                      .rows_each = plan.activated_rows});
  }

  Rows Quantized(int product) const {
    const ExpertWeights& w = in.WeightsOf(product);
    const Scaled into = workspace.inputs[product];
    QuantizeRows::Launch(
        device, {static_cast<int>(plan.blocks ? Format::kFp8 : w.format), in.dtype, plan.aligned, plan.few_rows},
        {.source = product ? workspace.hidden : in.x,
         .smooth_scale = product ? in.smooth_scale : nullptr,
         .out = into.values,
         .out_scales = into.scales,
         .order = product ? sorted.order : nullptr,
         .ids = product ? in.topk_ids : nullptr,
         .wide_ids = in.wide_ids,
         .experts = in.experts,
         .width = w.rows,
         .rows = product ? in.pairs() : in.tokens});
    return {into.values, into.scales};
  }

  // Into the second product's result, which is free until then. Two bytes travel as one 16-bit value.
  void SpreadTokens(Rows tokens) const {
    Spread::Launch(device, {DType::kFloat16, plan.aligned},
                   {.source = tokens.values,
                    .rows = sorted.rows,
                    .out = workspace.parts[1],
                    .top_k = in.top_k,
                    .width = in.hidden() / (tokens.scales ? 2 : 1),
                    .tokens = in.tokens});
  }

  void MultiplyUp(Rows tokens, const Matrices& w, const Folded& folded) const {
    const int64_t width = in.intermediate();
    const auto hidden = triton::RaggedRows(workspace.hidden, in.pairs(), width);
    const auto sorted_x = triton::RaggedRows(workspace.parts[1], in.pairs(), in.hidden());
    const auto kept = [&](int64_t column) {
      const void* start = Advanced(UpSums(), column * SizeOf(in.dtype));
      return start ? triton::RaggedRows(start, in.pairs(), width, in.w1.columns) : hidden;  // then never used
    };
    Up::Launch(device, {w.format, in.dtype, in.gated(), plan.aligned, plan.BlockM(in, in.w1), plan.wide},
               {.x = plan.spread ? nullptr : tokens.values,
                .sorted_x_map = sorted_x,
                .x_scales = tokens.scales,
                .w = w.view.data,
                .w_map = w.view,
                .w_scales = w.scales,
                .bias = in.b1,
                .preactivation = UpSums(),
                .kept_gate_map = kept(0),
                .kept_up_map = kept(in.w1.columns - width),
                .hidden = workspace.hidden,
                .hidden_map = hidden,
                .tiles = sorted.tiles,
                .tile_starts = sorted.tile_starts,
                .order = sorted.order,
                .counter = sorted.counter,
                .ids = in.topk_ids,
                .wide_ids = in.wide_ids,
                .experts = in.experts,
                .first_expert = w.first_expert,
                .end_expert = w.end_expert,
                .pairs = in.pairs(),
                .top_k = in.top_k,
                .expert_stride = w.view.strides[0],
                .depth = in.hidden(),
                .width = width,
                .activation = static_cast<int>(in.activation.kind),
                .parameter_a = in.activation.parameters[0],
                .parameter_b = in.activation.parameters[1],
                .lows_map = folded.LowsOr(sorted_x),
                .factor_map = folded.FactorOr(w.view),
                .low_steps = folded.steps,
                .max_tiles = sorted.max_tiles});
  }

  void CombineParts() const {
    if (out.adds_to_y) JoinAside();
    Combine::Launch(device, {in.dtype, plan.parts[1], plan.aligned, plan.splits[1] > 1},
                    {.parts = workspace.parts[1],
                     .rows = sorted.rows,
                     .bias = in.b2,
                     .topk_weights = in.topk_weights,
                     .part_weights = EarlyWeights() ? nullptr : in.topk_weights,
                     .y = out.y,
                     .adds_to_y = out.adds_to_y,
                     .ids = in.topk_ids,
                     .wide_ids = in.wide_ids,
                     .experts = in.experts,
                     .top_k = in.top_k,
                     .splits = plan.splits[1],
                     .part_width = PartsOf(1).width,
                     .width = in.hidden(),
                     .pieces = CombinePieces(in, plan.splits[1], PropertiesOf(device)),
                     .tokens = in.tokens});
  }
};

void RunChunks(const MoeInputs& all_in, const MoeOutputs& all_out, const Device& device) {
  const Plan plan = ChoosePlan(all_in, all_out, PropertiesOf(device));
  Report(Pass::kForward, plan);
  const Workspace workspace(all_in, all_out, plan, device);
  void* const expanded = WeightSource::Allocate(all_in, plan, device);
  for (int64_t token = 0; token < all_in.tokens; token += plan.chunk_tokens) {
    const int64_t pair = token * all_in.top_k, element = SizeOf(all_in.dtype);
    MoeInputs in = all_in;
    in.tokens = std::min(plan.chunk_tokens, all_in.tokens - token);
    in.x = Advanced(in.x, token * in.hidden() * (in.x_scale ? 1 : element));
    in.x_scale = Advanced(in.x_scale, token * sizeof(float));
    in.topk_weights += pair;
    in.topk_ids = Advanced(in.topk_ids, pair * (in.wide_ids ? 8 : 4));
    MoeOutputs out = all_out;
    out.y = Advanced(out.y, token * in.hidden() * element);
    const SortedPairs sorted = plan.sorted ? SortByExpert(in.topk_ids, in.wide_ids, in.pairs(), in.experts,
                                                          plan.tile_rows, device, workspace.sort)
                                           : SortedPairs{.max_tiles = in.top_k};
    Chunk{in, out, plan, workspace, {in, plan, device, expanded}, device, sorted}.Run();
  }
}

}  // namespace

void FusedMoe(const MoeInputs& in, const MoeOutputs& out, const Device& device) {
  LaunchTogether([&] { RunChunks(in, out, device); });
}

}  // namespace pmo::gpu
