// Plans as text: the ones that ran, and the one that any GPU would get.
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <sstream>

#include "kernels/fused_moe/plan.h"

namespace pmo::gpu {
namespace {

thread_local Plan last_plans[2];

// Words like name=value. One that has a value for each product gives both, with a comma between.
std::string Describe(const Plan& plan) {
  std::ostringstream text;
  text << "persistent=" << plan.persistent << " decode=" << plan.decode << " quantize=" << plan.quantize
       << " blocks=" << plan.blocks << " tile_rows=" << plan.tile_rows << " splits=" << plan.splits[0] << ','
       << plan.splits[1] << " chunk_tokens=" << plan.chunk_tokens << " hopper=" << plan.hopper
       << " aligned=" << plan.aligned << " sorted=" << plan.sorted << " spread=" << plan.spread << " wide=" << plan.wide
       << " narrow=" << plan.narrow << " few_rows=" << plan.few_rows << " fuse_gradient=" << plan.fuse_gradient
       << " exact_gradient=" << plan.exact_gradient << " fold_adapters=" << plan.fold_adapters
       << " low_splits=" << plan.low_splits << " activated_rows=" << plan.activated_rows
       << " part_bytes=" << SizeOf(plan.parts[0]) << ',' << SizeOf(plan.parts[1])
       << " staging_warps=" << plan.staging[0].warps << ',' << plan.staging[1].warps;
  return text.str();
}

const char* ForPython(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

void Report(Pass pass, const Plan& plan) {
  last_plans[static_cast<int>(pass)] = plan;
  static const bool printing = std::getenv("PADDLE_MOE_OPS_PRINT_PLAN");
  if (!printing) return;
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::lock_guard lock(mutex);
  const auto [line, is_new] = printed.insert((pass == Pass::kForward ? "forward: " : "backward: ") + Describe(plan));
  if (is_new) std::fprintf(stderr, "fused_moe %s\n", line->c_str());
}

// The plan of this thread's last call on a GPU.
PMO_EXPORT const char* pmo_last_plan(Pass pass) { return ForPython(Describe(last_plans[static_cast<int>(pass)])); }

// The plan for a block of SwiGLU experts whose two weights have one format, or why there is none.
PMO_EXPORT const char* pmo_plan_for(Pass pass, int arch, int multiprocessors, DType dtype, Format format, int tokens,
                                    int hidden, int intermediate, int experts, int top_k) {
  const MoeInputs in{.dtype = dtype,
                     .w1 = {nullptr, format, hidden, 2 * intermediate},
                     .w2 = {nullptr, format, intermediate, hidden},
                     .tokens = tokens,
                     .experts = experts,
                     .top_k = top_k,
                     .activation = {ActivationKind::kSilu},
                     .all_experts = experts};
  const GpuProperties gpu{arch, multiprocessors};
  try {
    const MoeGradients of_x{.x = last_plans};  // any address says that it is wanted
    Plan plan = pass == Pass::kForward ? ChoosePlan(in, {}, gpu) : ChooseGradientPlan(in, of_x, gpu);
    plan.persistent = pass == Pass::kForward && WorthPersisting({.routed = in, .router = RouterInputs{}}, gpu);
    return ForPython(Describe(plan));
  } catch (const std::invalid_argument& error) {
    return ForPython(error.what());
  }
}

}  // namespace pmo::gpu
