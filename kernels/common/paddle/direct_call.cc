// Only functions of Python's stable ABI are called here, so the library serves any version of Python.
#include <Python.h>

// With CUDA, Paddle's header would pull in libraries that a build machine need not have.
#undef PADDLE_WITH_CUDA
#include "kernels/common/paddle/direct_call.h"
#include "paddle/utils/pybind.h"

namespace pmo::direct {
namespace {

using Body = std::vector<Tensor>(Arguments*);

// Null if there are too few.
PyObject* Item(Arguments* arguments, size_t place) {
  PyObject* const tuple = reinterpret_cast<PyObject*>(arguments);
  return static_cast<Py_ssize_t>(place) < PyTuple_Size(tuple) ? PyTuple_GetItem(tuple, place) : nullptr;
}

bool Converted() {
  if (!PyErr_Occurred()) return true;
  PyErr_Clear();
  return false;
}

template <typename Convert, typename T>
bool ReadList(PyObject* list, Convert convert, std::vector<T>& values) {
  if (!list) return false;
  values.resize(std::max<Py_ssize_t>(PyList_Size(list), 0));
  for (size_t i = 0; i < values.size(); ++i) values[i] = convert(PyList_GetItem(list, i));
  return Converted();
}

PyObject* CallBody(PyObject* body, PyObject* tuple) {
  const auto outputs = reinterpret_cast<Body*>(PyLong_AsVoidPtr(body))(reinterpret_cast<Arguments*>(tuple));
  PyObject* list = PyList_New(outputs.size());
  for (size_t place = 0; list && place < outputs.size(); ++place) {
    PyList_SetItem(list, place, paddle::pybind::ToPyObject(outputs[place]));
  }
  return list;
}

}  // namespace

bool Read(Arguments* arguments, size_t place, Tensor& value) {
  PyObject* const object = Item(arguments, place);
  if (!object || !paddle::pybind::PyCheckTensor(object)) return false;
  value = paddle::pybind::CastPyArg2Tensor(object, place);
  return value.is_dense_tensor() && value.initialized() && IsContiguous(value);
}

bool Read(Arguments* arguments, size_t place, OptionalTensor& value) {
  if (Item(arguments, place) == Py_None) return true;
  value = Tensor();
  return Read(arguments, place, *value);
}

bool Read(Arguments* arguments, size_t place, bool& value) {
  value = Item(arguments, place) == Py_True;
  return value || Item(arguments, place) == Py_False;
}

bool Read(Arguments* arguments, size_t place, int& value) {
  const long long wide = PyLong_AsLongLong(Item(arguments, place));
  value = static_cast<int>(wide);
  return Converted() && value == wide;
}

bool Read(Arguments* arguments, size_t place, float& value) {
  value = PyFloat_AsDouble(Item(arguments, place));
  return Converted();
}

bool Read(Arguments* arguments, size_t place, std::vector<int64_t>& value) {
  return ReadList(Item(arguments, place), PyLong_AsLongLong, value);
}

bool Read(Arguments* arguments, size_t place, std::vector<float>& value) {
  return ReadList(Item(arguments, place), PyFloat_AsDouble, value);
}

std::vector<Tensor> WithoutGil(const std::function<std::vector<Tensor>()>& body) {
  std::vector<Tensor> outputs;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    outputs = body();
  } catch (const std::exception&) {  // the dispatcher will meet it again, and knows how to raise it
  }
  // Not in a destructor: at exit, Python ends a daemon thread here by unwinding its stack.
  PyEval_RestoreThread(thread);
  return outputs;
}

void* NewFunction(const char* name, Body* body) {
  auto* const method = new PyMethodDef{name, CallBody, METH_VARARGS, nullptr};  // made once, and kept
  return PyCFunction_NewEx(method, PyLong_FromVoidPtr(reinterpret_cast<void*>(body)), nullptr);
}

}  // namespace pmo::direct
