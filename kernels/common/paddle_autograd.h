// What gradient_node.cc needs of Paddle's eager autograd, for which Paddle ships no headers. These declarations must
// match its binary, so only the versions in OWN_NODES (_library.py) may use them. They are weak: any version must load.
#pragma once

#include <memory>
#include <string>

#include "kernels/common/paddle_op.h"
#include "paddle/utils/small_vector.h"

asm(".weak _ZTIN3egr12GradNodeBaseE");  // its typeinfo

namespace egr {

class AutogradMeta;
using Slots = paddle::small_vector<std::vector<paddle::Tensor>, 15>;

// Paddle calls the virtual functions by their order here.
class GradNodeBase {
 public:
  [[gnu::weak]] GradNodeBase(size_t incoming_slots, size_t outgoing_slots);
  [[gnu::weak]] GradNodeBase(const GradNodeBase&);
  [[gnu::weak]] virtual ~GradNodeBase();
  virtual Slots operator()(Slots& incoming, bool create_graph, bool is_new_grad) = 0;
  virtual void ClearTensorWrappers() = 0;
  virtual std::shared_ptr<GradNodeBase> Copy() const = 0;
  virtual std::string name() = 0;

  [[gnu::weak]] void SetGradInMeta(const paddle::Tensor& result, size_t slot);
  [[gnu::weak]] void SetGradOutMeta(const paddle::Tensor& input, size_t slot);
  [[gnu::weak]] Slots ApplyGradientHooks(const Slots& incoming);

 private:
  alignas(16) char room_for_its_members_[2048];  // they take under 1024
};

// A tensor kept for the backward pass. It serves saved_tensors_hooks, and notices a later change in place.
class TensorWrapper {
 public:
  [[gnu::weak]] TensorWrapper(const paddle::Tensor& tensor, bool shape_only);
  TensorWrapper(const TensorWrapper&) = delete;
  [[gnu::weak]] ~TensorWrapper();

 private:
  alignas(16) char room_for_its_members_[384];  // they take 128
};

struct EagerUtils {
  [[gnu::weak]] static AutogradMeta* autograd_meta(paddle::Tensor* tensor);  // makes one if there is none
  [[gnu::weak]] static void SetOutRankWithSlot(AutogradMeta* meta, size_t slot);
  [[gnu::weak]] static void SetHistory(AutogradMeta* meta, const std::shared_ptr<GradNodeBase>& node);
  [[gnu::weak]] static paddle::Tensor RecoverTensorWrapper(TensorWrapper* kept);
};

// Those of the above that are inline in Paddle's source, which a build of it may not export.
constexpr const char* kInlineSymbols[] = {"_ZN3egr12GradNodeBaseC2ERKS0_", "_ZN3egr12GradNodeBaseD2Ev",
                                          "_ZN3egr13TensorWrapperC1ERKN6paddle6TensorEb", "_ZN3egr13TensorWrapperD1Ev"};

}  // namespace egr
