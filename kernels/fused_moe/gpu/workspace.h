// The forward pass's scratch on the GPU.
#pragma once

#include <utility>

#include "kernels/fused_moe/gpu/adapters.h"
#include "kernels/pairs/sort.h"

namespace pmo::gpu {

template <typename Pointer>
Pointer Advanced(Pointer pointer, int64_t bytes) {
  return pointer ? reinterpret_cast<Pointer>(reinterpret_cast<uintptr_t>(pointer) + bytes) : nullptr;
}

inline int64_t PaddedColumns(const ExpertWeights& w) { return RoundUp(w.columns, kStripColumns); }

// A product's input in the form of staging.py, or quantised to 8 bits.
struct Scaled {
  void* values = nullptr;
  float* scales = nullptr;
};

// Sized for the largest chunk, and cut from one allocation, since each costs the host microseconds.
struct Workspace {
  void* sort = nullptr;
  Scaled inputs[2];
  void* hidden = nullptr;  // [sorted rows, intermediate], unless the staged form is enough
  void* parts[2] = {};     // [sorted rows, splits, columns] of the second product, and of a first that another finishes
  float* lows = nullptr;   // each product's in turn, unless MoeOutputs keeps them
  void* folding = nullptr;

  Workspace(const MoeInputs& in, const MoeOutputs& out, const Plan& plan, const Device& device) {
    Cut(in, out, plan, static_cast<char*>(device.allocate(Cut(in, out, plan, nullptr))));
  }

 private:
  int64_t Cut(const MoeInputs& in, const MoeOutputs& out, const Plan& plan, char* base) {
    int64_t used = 0;
    const auto take = [&](int64_t bytes) { return Advanced(base, std::exchange(used, used + RoundUp(bytes, 256))); };
    const auto take_floats = [&](int64_t count) { return reinterpret_cast<float*>(take(count * sizeof(float))); };
    const int64_t pairs = plan.chunk_tokens * in.top_k;
    if (plan.sorted) sort = take(SortBytes(pairs, in.experts, plan.tile_rows));
    for (const int product : {0, 1}) {
      const ExpertWeights& w = in.WeightsOf(product);
      const int64_t rows = product ? pairs : plan.chunk_tokens, steps = rows * CeilDiv(w.rows, kStepRows);
      if (plan.Decodes(w)) {
        inputs[product] = {take(steps * kStepRows * 2), take_floats(steps)};
        parts[product] = take(pairs * plan.splits[product] * PaddedColumns(w) * SizeOf(plan.parts[product]));
      } else if (plan.Quantizes(w) && (product || !in.x_scale)) {
        inputs[product] = {take(rows * w.rows), take_floats(rows)};
      }
    }
    if (in.adapted() && !out.preactivation) {
      lows = take_floats(plan.low_splits * pairs * in.largest_rank());
    }
    if (plan.AddsAdapters(in) && !plan.Decodes(in.w1) && !out.preactivation) {
      parts[0] = take(pairs * in.w1.columns * SizeOf(in.dtype));
    }
    folding = take(Adapters::FoldingBytes(in, plan));
    if (!plan.ActivateStages(in) || in.adapted()) hidden = take(pairs * in.intermediate() * SizeOf(in.dtype));
    if (!plan.Decodes(in.w2)) parts[1] = take(pairs * in.hidden() * SizeOf(in.dtype));
    return used;
  }
};

}  // namespace pmo::gpu
