// Follows a position in [outer, length, inner] as it moves by a fixed step, with no division after the first.
#pragma once

#include <cstdint>

namespace pmo::gpu {

struct Cursor {
  int64_t slice, within;

  __host__ __device__ static Cursor At(int64_t position, int64_t length, int64_t inner) {
    const int64_t run = position / inner;
    return {run % length, position - run * inner};
  }

  // A step is the cursor at the position that is its size.
  __device__ void Advance(Cursor step, int64_t length, int64_t inner) {
    within += step.within;
    const bool carry = within >= inner;
    within -= carry ? inner : 0;
    slice += step.slice + carry;
    slice -= slice >= length ? length : 0;
  }
};

}  // namespace pmo::gpu
