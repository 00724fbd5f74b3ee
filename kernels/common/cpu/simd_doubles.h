// Extends simd.h to float64, so that one template serves all four dtypes.
#pragma once

#include <type_traits>

#include "kernels/common/cpu/simd.h"

namespace pmo::PMO_ISA {

typedef double Doubles __attribute__((vector_size(4 * kLanes)));

// What elements of type T are summed in: a scalar, a vector of them, and that vector's length.
template <typename T>
using SumOf = std::conditional_t<std::is_same_v<T, double>, double, float>;
template <typename T>
using SumsOf = decltype(std::conditional_t<std::is_same_v<T, double>, Doubles, Floats>{});
template <typename T>
constexpr int kLanesOf = sizeof(Floats) / sizeof(SumOf<T>);

PMO_INLINE double Sum(Doubles values) {
  double sum = 0;
  for (int lane = 0; lane < kLanesOf<double>; ++lane) sum += values[lane];
  return sum;
}

PMO_INLINE Doubles Load(const double* from, int64_t count) {
  if (__builtin_expect(count >= kLanesOf<double>, 1)) return LoadAs<Doubles>(from);
  Doubles values{};
  if (count > 0) std::memcpy(&values, from, count * sizeof(double));
  return values;
}

PMO_INLINE void Store(double* to, Doubles values, int64_t count) {
  if (__builtin_expect(count >= kLanesOf<double>, 1)) return StoreAs(to, values);
  if (count > 0) std::memcpy(to, &values, count * sizeof(double));
}

template <typename Body>
void VisitAnyFloat(DType dtype, Body&& body) {
  dtype == DType::kFloat64 ? body(double{}) : VisitFloat(dtype, body);
}

}  // namespace pmo::PMO_ISA
