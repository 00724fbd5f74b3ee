#include "kernels/common/gradient_node.h"

#include <dlfcn.h>

#include <algorithm>

#include "kernels/common/op_gradients.h"
#include "kernels/common/paddle_autograd.h"

namespace pmo {
namespace {

// What the backward pass needs. Copies of a node share it.
struct Call {
  std::vector<std::unique_ptr<egr::TensorWrapper>> kept;
  BackwardFunction backward;
};

// It has one slot for the result, and one for each wanted gradient.
class GradientNode final : public egr::GradNodeBase {
 public:
  GradientNode(const char* name, unsigned wanted, std::shared_ptr<Call> call)
      : GradNodeBase(1, __builtin_popcount(wanted)), name_(name), wanted_(wanted), call_(std::move(call)) {}

  egr::Slots operator()(egr::Slots& incoming, bool, bool) override {
    RequireKept(call_ != nullptr);
    const Tensor gradient = Contiguous(ApplyGradientHooks(incoming)[0][0]);
    std::vector<Tensor> kept;
    for (const auto& tensor : call_->kept) {
      kept.push_back(tensor ? Contiguous(egr::EagerUtils::RecoverTensorWrapper(tensor.get())) : Tensor());
    }
    std::vector<Tensor> gradients = call_->backward(kept, gradient);
    egr::Slots outgoing;
    for (size_t place = 0; place < gradients.size(); ++place) {
      if (!(wanted_ >> place & 1)) continue;
      egr::EagerUtils::autograd_meta(&gradients[place]);
      outgoing.push_back({gradients[place]});
    }
    return outgoing;
  }

  void ClearTensorWrappers() override { call_.reset(); }
  std::shared_ptr<GradNodeBase> Copy() const override { return std::make_shared<GradientNode>(*this); }
  std::string name() override { return std::string(name_) + "_grad"; }

 private:
  const char* name_;
  unsigned wanted_;
  std::shared_ptr<Call> call_;
};

}  // namespace

bool CanRecordGradients() {
  static const bool can = std::all_of(std::begin(egr::kInlineSymbols), std::end(egr::kInlineSymbols),
                                      [](const char* symbol) { return dlsym(RTLD_DEFAULT, symbol); });
  return can;
}

void RecordGradient(const char* name, Tensor& result, std::initializer_list<const Tensor*> kept, unsigned wanted,
                    BackwardFunction backward) {
  const auto call = std::make_shared<Call>();
  call->backward = std::move(backward);
  call->kept.reserve(kept.size());
  const std::shared_ptr<egr::GradNodeBase> node = std::make_shared<GradientNode>(name, wanted, call);
  size_t slot = 0;
  for (const Tensor* tensor : kept) {
    if (wanted >> call->kept.size() & 1) node->SetGradOutMeta(*tensor, slot++);
    call->kept.push_back(tensor ? std::make_unique<egr::TensorWrapper>(*tensor, false) : nullptr);
  }
  node->SetGradInMeta(result, 0);  // before the result has an AutogradMeta, which starts with stop_gradient set
  egr::AutogradMeta* const meta = egr::EagerUtils::autograd_meta(&result);
  egr::EagerUtils::SetOutRankWithSlot(meta, 0);
  egr::EagerUtils::SetHistory(meta, node);
}

}  // namespace pmo
