#include <numeric>
#include <vector>

#include "kernels/common/base/ranges.h"
#include "kernels/index_fill/index_fill.h"

namespace pmo::cpu {
namespace {

struct SixteenBytes {
  uint64_t words[2];
};

template <typename Body>
void VisitInteger(int bytes, Body&& body) {
  if (bytes == 1) return body(uint8_t{});
  if (bytes == 2) return body(uint16_t{});
  if (bytes == 4) return body(uint32_t{});
  return body(uint64_t{});
}

const uint8_t* MarkSlices(const Slices& slices, const Device& device) {
  uint8_t* marks = device.Scratch<uint8_t>(slices.length);
  std::fill_n(marks, slices.length, 0);
  for (int64_t i = 0; i < slices.count; ++i) {
    if (const int64_t slice = slices.Named(i); slice >= 0) marks[slice] = 1;
  }
  return marks;
}

// Cuts the elements [begin, end) at each multiple of `run`, and calls body(from, to, number of the run % period).
template <typename Body>
void ForEachRun(int64_t begin, int64_t end, int64_t run, int64_t period, Body&& body) {
  int64_t number = begin / run % period;
  for (int64_t to = (begin / run + 1) * run; begin < end; begin = to, to += run) {
    body(begin, std::min(to, end), number);
    if (++number == period) number = 0;
  }
}

// Both sides are read before choosing, so that the compiler can use vectors and no branch.
template <typename T>
void Choose(const uint8_t* marks, T value, const T* x, T* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const T kept = x[i];
    out[i] = marks[i] ? value : kept;
  }
}

template <typename T>
void Fill(const Slices& slices, const T* x, T value, T* out, const Device& device) {
  const uint8_t* marks = MarkSlices(slices, device);
  ParallelRanges(slices.Elements(), sizeof(T), [&](int64_t begin, int64_t end, int) {
    if (slices.inner == 1) {
      return ForEachRun(begin, end, slices.length, 1, [&](int64_t from, int64_t to, int64_t) {
        Choose(marks + from % slices.length, value, x + from, out + from, to - from);
      });
    }
    ForEachRun(begin, end, slices.inner, slices.length, [&](int64_t from, int64_t to, int64_t slice) {
      if (marks[slice]) {
        std::fill(out + from, out + to, value);
      } else if (out != x) {
        std::copy(x + from, x + to, out + from);
      }
    });
  });
}

// Ranges do not depend on the number of threads and are added in order, so neither does the result.
template <typename Sum, typename T, typename Widen>
Sum SumPart(const Slices& slices, const uint8_t* marks, const T* x, int stride, Widen widen) {
  constexpr int64_t kRange = 1 << 16;
  std::vector<Sum> sums(CeilDiv(slices.Elements(), kRange));
  ParallelFor(sums.size(), [&](int64_t range, int) {
    Sum sum = 0;
    ForEachRun(range * kRange, std::min((range + 1) * kRange, slices.Elements()), slices.inner, slices.length,
               [&](int64_t from, int64_t to, int64_t slice) {
                 for (int64_t i = from; marks[slice] && i < to; ++i) sum += widen(x[i * stride]);
               });
    sums[range] = sum;
  });
  return std::accumulate(sums.begin(), sums.end(), Sum{0});
}

}  // namespace

void IndexFill(const Slices& slices, const void* x, const FillValue& value, void* out, const Device& device) {
  if (slices.Elements() == 0) return;
  const auto fill = [&](auto element) {
    using T = decltype(element);
    Fill(slices, static_cast<const T*>(x), value.As<T>(), static_cast<T*>(out), device);
  };
  slices.element_bytes == 16 ? fill(SixteenBytes{}) : VisitInteger(slices.element_bytes, fill);
}

void SumSlices(const Slices& slices, const void* x, Arithmetic arithmetic, void* sum, const Device& device) {
  const uint8_t* marks = slices.Elements() ? MarkSlices(slices, device) : nullptr;
  if (arithmetic.kind != Arithmetic::Kind::kFloat) {
    return VisitInteger(slices.element_bytes, [&](auto element) {
      using T = decltype(element);
      const auto total = SumPart<uint64_t>(slices, marks, static_cast<const T*>(x), 1, [](T value) { return value; });
      *static_cast<T*>(sum) = arithmetic.kind == Arithmetic::Kind::kBool ? total != 0 : total;
    });
  }
  const auto sum_floats = [&](auto element) {
    using T = decltype(element);
    using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
    for (int part = 0; part < arithmetic.parts; ++part) {
      static_cast<T*>(sum)[part] = T(SumPart<double>(slices, marks, static_cast<const T*>(x) + part, arithmetic.parts,
                                                     [](T value) { return static_cast<Wide>(value); }));
    }
  };
  arithmetic.dtype == DType::kFloat64 ? sum_floats(double{}) : VisitFloat(arithmetic.dtype, sum_floats);
}

}  // namespace pmo::cpu
