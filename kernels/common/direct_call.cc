#include "kernels/common/direct_call.h"

#include <sys/types.h>

// From Python's stable ABI. Declaring them spares a build machine Python's headers.
extern "C" {
extern PyObject _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
struct PyMethodDef {
  const char* name;
  PyObject* (*body)(PyObject*, PyObject*);
  int flags;
  const char* doc;
};
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
PyObject* PyErr_Occurred();
void PyErr_Clear();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLong(PyObject*);
PyObject* PyList_GetItem(PyObject*, ssize_t);
PyObject* PyList_New(ssize_t);
int PyList_SetItem(PyObject*, ssize_t, PyObject*);
ssize_t PyList_Size(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
ssize_t PyTuple_Size(PyObject*);
}

// From Paddle's Python module. They are weak, so that under a Paddle without them every call takes the dispatcher.
namespace paddle::pybind {
[[gnu::weak]] bool PyCheckTensor(PyObject*);
[[gnu::weak]] Tensor& CastPyArg2Tensor(PyObject*, ssize_t);
[[gnu::weak]] PyObject* ToPyObject(const Tensor&, bool);
[[gnu::weak]] void ThrowExceptionToPython(std::exception_ptr);
}  // namespace paddle::pybind

namespace pmo::direct {
namespace {

using namespace paddle::pybind;

bool Converted() {
  if (!PyErr_Occurred()) return true;
  PyErr_Clear();
  return false;
}

}  // namespace

bool Read(PyObject* object, Tensor& value) {
  if (!PyCheckTensor(object)) return false;
  value = CastPyArg2Tensor(object, 0);
  return value.initialized() && value.is_dense_tensor() && IsContiguous(value);
}

bool Read(PyObject* object, OptionalTensor& value) {
  if (object == &_Py_NoneStruct) return true;
  value = Tensor();
  return Read(object, *value);
}

bool Read(PyObject* object, bool& value) {
  value = object == &_Py_TrueStruct;
  return value || object == &_Py_FalseStruct;
}

bool Read(PyObject* object, int& value) {
  const long long wide = PyLong_AsLongLong(object);
  value = static_cast<int>(wide);
  return Converted() && value == wide;
}

bool Read(PyObject* object, float& value) {
  value = PyFloat_AsDouble(object);
  return Converted();
}

bool Read(PyObject* object, std::vector<int64_t>& value) {
  value.resize(std::max<ssize_t>(PyList_Size(object), 0));
  for (size_t place = 0; place < value.size(); ++place) value[place] = PyLong_AsLongLong(PyList_GetItem(object, place));
  return Converted();
}

bool CanCall(PyObject* arguments, size_t count) {
  return PyCheckTensor && CastPyArg2Tensor && ToPyObject && ThrowExceptionToPython &&
         PyTuple_Size(arguments) == static_cast<ssize_t>(count);
}

PyObject* Item(PyObject* arguments, size_t place) { return PyTuple_GetItem(arguments, place); }

PyObject* NewList(const std::vector<Tensor>& tensors) {
  PyObject* list = PyList_New(tensors.size());
  for (size_t place = 0; list && place < tensors.size(); ++place) {
    PyList_SetItem(list, place, ToPyObject(tensors[place], false));
  }
  return list;
}

void RaiseInPython() { ThrowExceptionToPython(std::current_exception()); }

WithoutGil::WithoutGil() : thread_(PyEval_SaveThread()) {}
WithoutGil::~WithoutGil() { PyEval_RestoreThread(thread_); }

PyObject* NewFunction(const char* name, PyObject* (*body)(PyObject*, PyObject*)) {
  constexpr int kTakesATuple = 1;  // METH_VARARGS
  return PyCFunction_NewEx(new PyMethodDef{name, body, kTakesATuple, nullptr}, nullptr,
                           nullptr);  // made once, and kept
}

}  // namespace pmo::direct
