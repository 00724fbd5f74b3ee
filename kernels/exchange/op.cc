// The op pmo_plan_exchange. It is never stored in a graph: the host reads its counts.
#include "kernels/common/paddle/checks.h"
#include "kernels/exchange/exchange.h"
#include "kernels/route/route.h"

namespace pmo {
namespace {

std::vector<Tensor> Forward(const Tensor& ids, int experts, int ranks) {
  return Guarded([&]() -> std::vector<Tensor> {
    const paddle::DataType type = paddle::DataType::INT32;
    const Shape shape = ids.shape();
    Require(ids.dtype() == type && shape.size() == 2 && Present(ids) && ids.numel() < 1 << 30, "ids is ", ids.dtype(),
            " of shape ", Printed{shape}, " but must be int32 of shape [tokens, k], with 1 to 2^30 - 1 elements");
    Require(ranks >= 1 && ranks <= experts && experts <= kMaxExperts, "there are ", experts, " experts and ", ranks,
            " ranks, but there must be at most ", kMaxExperts, " experts, and one or more for each rank");
    const Tensor tokens = NewOutput({ids.numel()}, type, ids.place()), rows = NewOutput(shape, type, ids.place());
    const Tensor counts = NewOutput({ranks}, type, ids.place());
    const ExchangeArgs args{
        Data<int32_t>(ids),    static_cast<int>(ids.numel()), static_cast<int>(shape[1]), experts, ranks,
        Data<int32_t>(tokens), Data<int32_t>(rows),           Data<int32_t>(counts)};
    PMO_ON_DEVICE_OF(ids, PlanExchange(args, DeviceOf(ids, "ids")));
    return {tokens, rows, counts};
  });
}

}  // namespace
}  // namespace pmo

PD_BUILD_OP(pmo_plan_exchange)
    .Inputs({"Ids"})
    .Outputs({"Tokens", "Rows", "Counts"})
    .Attrs({"experts: int", "ranks: int"})
    .SetKernelFn(PD_KERNEL(pmo::Forward));
