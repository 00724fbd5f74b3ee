// Lets Python call an op's function without Paddle's dispatcher, which copies the description of every custom op in
// each call, and so takes longer than all the rest. `call_for_results` and `call_recording` are the other side.
#pragma once

#include <tuple>

#include "kernels/common/op_checks.h"

using PyObject = struct _object;

namespace pmo::direct {

// Each reads one of the call's arguments, and says whether it is one that needs no help from the dispatcher.
bool Read(PyObject* object, Tensor& value);
bool Read(PyObject* object, OptionalTensor& value);
bool Read(PyObject* object, bool& value);
bool Read(PyObject* object, int& value);
bool Read(PyObject* object, float& value);
bool Read(PyObject* object, std::vector<int64_t>& value);

bool CanCall(PyObject* arguments, size_t count);
PyObject* Item(PyObject* arguments, size_t place);
PyObject* NewList(const std::vector<Tensor>& tensors);
void RaiseInPython();  // in a catch block
PyObject* NewFunction(const char* name, PyObject* (*body)(PyObject*, PyObject* arguments));

// While it lives, Python's other threads may run, as they may under the dispatcher.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();

 private:
  void* const thread_;
};

// Takes a tuple, and returns a list of the outputs. That is empty if the dispatcher must take the call instead: for
// a strided or empty tensor, or if the function gives nothing.
template <typename... Parameters>
PyObject* Call(std::vector<Tensor> (*function)(Parameters...), PyObject* arguments) {
  try {
    std::tuple<std::decay_t<Parameters>...> values;
    size_t place = 0;
    const auto read = [&](auto&... value) { return (Read(Item(arguments, place++), value) && ...); };
    std::vector<Tensor> outputs;
    if (CanCall(arguments, sizeof...(Parameters)) && std::apply(read, values)) {
      const WithoutGil released;
      outputs = std::apply(function, values);
    }
    return NewList(outputs);
  } catch (...) {
    RaiseInPython();
    return nullptr;
  }
}

}  // namespace pmo::direct

// Exports the maker of a Python function. That is quicker to call than ctypes.
#define PMO_EXPORT_DIRECT_CALL(op, function)                                                         \
  extern "C" __attribute__((visibility("default"))) PyObject* op##_function() {                      \
    return pmo::direct::NewFunction(                                                                 \
        #op, [](PyObject*, PyObject* arguments) { return pmo::direct::Call(function, arguments); }); \
  }
