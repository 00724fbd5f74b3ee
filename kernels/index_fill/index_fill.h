// Setting whole slices of a tensor to one value, and the gradient of that value.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"

namespace pmo {

// A tensor seen as [outer, length, inner], and the slices of its middle axis that an index names.
struct Slices {
  int64_t outer, length, inner;
  int element_bytes;  // 1, 2, 4, 8 or 16
  const void* index;  // [count]
  bool int64_index;   // else int32
  int64_t count;

  PMO_HOST_DEVICE int64_t Elements() const { return outer * length * inner; }

  // The slice that entry i names, or -1 if it is out of range.
  PMO_HOST_DEVICE int64_t Named(int64_t i) const {
    const int64_t slice = int64_index ? static_cast<const int64_t*>(index)[i] : static_cast<const int32_t*>(index)[i];
    return slice < -length || slice >= length ? -1 : slice < 0 ? slice + length : slice;
  }
};

struct FillValue {
  const void* tensor;  // one element on the device, or null
  uint64_t bits[2];    // otherwise: the element's bytes, first

  template <typename T>
  PMO_HOST_DEVICE T As() const {
    if (tensor) return *static_cast<const T*>(tensor);
    T value;
    memcpy(&value, bits, sizeof(T));
    return value;
  }
};

// How elements add up. Integers wrap, a sum of bools is their "or", and floats are summed in float64.
struct Arithmetic {
  enum class Kind { kBool, kInteger, kFloat } kind;
  DType dtype;  // of a float, or of each part of a complex number
  int parts;    // 2 for complex numbers, else 1
};

// IndexFill works in place if out is x. SumSlices counts a slice once, however often it is named.
namespace cpu {
void IndexFill(const Slices& slices, const void* x, const FillValue& value, void* out, const Device& device);
void SumSlices(const Slices& slices, const void* x, Arithmetic arithmetic, void* sum, const Device& device);
}  // namespace cpu
namespace gpu {
void IndexFill(const Slices& slices, const void* x, const FillValue& value, void* out, const Device& device);
void SumSlices(const Slices& slices, const void* x, Arithmetic arithmetic, void* sum, const Device& device);
// [length] bytes of scratch: 1 for a named slice, else 0.
const uint8_t* MarkSlices(const Slices& slices, const Device& device);
}  // namespace gpu

}  // namespace pmo
