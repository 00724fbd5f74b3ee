// Each token's weighted sum of expert rows, and its gradient.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"

namespace pmo {

// A pair is live if its index is in [0, rows) and its weight is not zero. Only live pairs add anything.
struct CombineInputs {
  DType dtype;
  const void* x;         // [rows, width]
  const void* weights;   // [tokens, top_k]; null, in the forward pass only, means all ones
  bool float32_weights;  // else they have x's dtype
  const int32_t* index;  // [tokens, top_k], fewer than 2^31 in all
  int64_t rows, width, tokens;
  int top_k;

  template <typename T, typename Sum>
  PMO_HOST_DEVICE Sum Weight(int64_t pair) const {
    if (!weights) return 1;
    return float32_weights ? static_cast<const float*>(weights)[pair]
                           : static_cast<Sum>(static_cast<const T*>(weights)[pair]);
  }
  template <typename T, typename Sum>
  PMO_HOST_DEVICE void StoreLikeWeight(void* to, int64_t pair, Sum value) const {
    if (float32_weights) {
      static_cast<float*>(to)[pair] = value;
    } else {
      static_cast<T*>(to)[pair] = static_cast<T>(value);
    }
  }
  PMO_HOST_DEVICE bool HasRow(int32_t row) const { return row >= 0 && row < rows; }
};

struct CombineGrads {
  const void* out;  // [tokens, width]
  void* x;          // [rows, width]: the sum over a row's live pairs, in the order of the pairs
  void* weights;    // like the weights; zero where the index is out of range
};

// The live pairs of each row, as linked lists that end in -1. Nearly always a row has one pair, which writes the
// row's gradient while it has the token's gradient at hand; the other rows are finished afterwards.
struct RowLists {
  int32_t* first;  // [rows]
  int32_t* next;   // [tokens * top_k]; the CPU sets it for live pairs only

  PMO_HOST_DEVICE bool HasOnly(int32_t row, int64_t pair) const { return first[row] == pair && next[pair] < 0; }
};

namespace cpu {
void Combine(const CombineInputs& in, void* out, const Device& device);
void CombineGrad(const CombineInputs& in, const CombineGrads& grads, const Device& device);
}  // namespace cpu
namespace gpu {
void Combine(const CombineInputs& in, void* out, const Device& device);
void CombineGrad(const CombineInputs& in, const CombineGrads& grads, const Device& device);
}  // namespace gpu

}  // namespace pmo
