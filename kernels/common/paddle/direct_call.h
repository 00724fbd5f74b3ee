// Lets Python call an op's function without Paddle's dispatcher, which copies the description of every custom op in
// each call, and so takes longer than all the rest. It records no gradient. `call_for_results` is the other side.
#pragma once

#include <functional>
#include <tuple>

#include "kernels/common/paddle/checks.h"

namespace pmo::direct {

// The Python tuple of a call's arguments. Only direct_call.cc sees Python's headers, which are slow to compile.
struct Arguments;

// Each says whether the argument is one that needs no help from the dispatcher.
bool Read(Arguments* arguments, size_t place, Tensor& value);
bool Read(Arguments* arguments, size_t place, OptionalTensor& value);
bool Read(Arguments* arguments, size_t place, bool& value);
bool Read(Arguments* arguments, size_t place, int& value);
bool Read(Arguments* arguments, size_t place, float& value);
bool Read(Arguments* arguments, size_t place, std::vector<int64_t>& value);
bool Read(Arguments* arguments, size_t place, std::vector<float>& value);

// Lets Python's other threads run meanwhile. Gives nothing if `body` throws.
std::vector<Tensor> WithoutGil(const std::function<std::vector<Tensor>()>& body);

// A new Python function that returns body's tensors as a list.
void* NewFunction(const char* name, std::vector<Tensor> (*body)(Arguments*));

// Gives nothing if the dispatcher must take the call: to copy a strided tensor, say, or to raise the op's error.
template <typename... Parameters>
std::vector<Tensor> Call(std::vector<Tensor> (*function)(Parameters...), Arguments* arguments) {
  std::tuple<std::decay_t<Parameters>...> values;
  size_t place = 0;
  if (!std::apply([&](auto&... value) { return (Read(arguments, place++, value) && ...); }, values)) return {};
  return WithoutGil([&] { return std::apply(function, values); });
}

}  // namespace pmo::direct

// Exports the maker of a Python function. That is quicker to call than ctypes.
#define PMO_EXPORT_DIRECT_CALL(op, function)                                                                          \
  PMO_EXPORT void* op##_function() {                                                                                  \
    return pmo::direct::NewFunction(#op, [](pmo::direct::Arguments* in) { return pmo::direct::Call(function, in); }); \
  }
