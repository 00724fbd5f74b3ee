#include "kernels/dot_interaction/samples.h"

#include "kernels/common/cpu/simd_doubles.h"

namespace pmo::PMO_ISA {
namespace {

constexpr int kTileRows = 4, kTileVectors = 2;

// One thread's scratch, in sums. It starts as zeros, which the padding and the gradient's diagonal rely on.
template <typename T>
struct Workspace {
  using S = SumOf<T>;
  const int64_t count, width;  // padded
  S* const rows;               // [count, width]: the sample
  S* const columns;            // [width, count]: its transpose
  S* const square;             // [count, count]

  Workspace(const Features& in, void* scratch)
      : count(RoundUp(in.count, kSamplePadding)),
        width(RoundUp(in.width, kSamplePadding)),
        rows(static_cast<S*>(scratch)),
        columns(rows + count * width),
        square(columns + count * width) {
    std::memset(scratch, 0, count * (2 * width + count) * sizeof(S));
  }

  void Read(const Features& in, int64_t sample) const {
    const T* x = static_cast<const T*>(in.x) + sample * in.SampleSize();
    for (int64_t i = 0; i < in.count; ++i) {
      for (int64_t c = 0; c < in.width; c += kLanesOf<T>) {
        StoreAs(rows + i * width + c, Load(x + i * in.width + c, in.width - c));
      }
    }
  }
};

// Multiplies kTileRows rows of a by the first `columns` columns of b, and calls emit(row, column, vector of sums).
template <typename T, typename Emit>
PMO_INLINE void MultiplyRows(const SumOf<T>* a, int64_t a_stride, const SumOf<T>* b, int64_t b_stride, int depth,
                             int columns, Emit&& emit) {
  for (int64_t column = 0; column < columns; column += kTileVectors * kLanesOf<T>) {
    SumsOf<T> sums[kTileRows][kTileVectors] = {};
    for (int64_t k = 0; k < depth; ++k) {
      for (int v = 0; v < kTileVectors; ++v) {
        const auto right = LoadAs<SumsOf<T>>(b + k * b_stride + column + v * kLanesOf<T>);
        for (int r = 0; r < kTileRows; ++r) sums[r][v] += a[r * a_stride + k] * right;
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kTileRows * kTileVectors; ++i) {
      emit(i / kTileVectors, column + i % kTileVectors * kLanesOf<T>, sums[i / kTileVectors][i % kTileVectors]);
    }
  }
}

template <typename T>
void Interact(const Features& in, const InteractionOut& to, const Workspace<T>& work, int64_t sample) {
  T* out = static_cast<T*>(to.out) + sample * in.Outputs();
  const T* lead = to.bottom ? static_cast<const T*>(to.bottom) + sample * in.width
                            : static_cast<const T*>(in.x) + sample * in.SampleSize();
  if (in.width > 0) std::memcpy(out, lead, in.width * sizeof(T));
  work.Read(in, sample);
  for (int64_t i = 0; i < in.count; i += 4) {
    for (int64_t c = 0; c < work.width; ++c) {
      for (int r = 0; r < 4; ++r) work.columns[c * work.count + i + r] = work.rows[(i + r) * work.width + c];
    }
  }
  for (int first = 0; first < in.count; first += kTileRows) {
    MultiplyRows<T>(
        work.rows + first * work.width, work.width, work.columns, work.count, in.width, first + kTileRows - 1,
        [&](int r, int64_t j, SumsOf<T> sums) { StoreAs(work.square + (first + r) * work.count + j, sums); });
  }
  // In this order a whole vector may spill into the next rows' places, which are written later.
  for (int i = 1; i < in.count; ++i) {
    for (int j = 0; j < i; j += kLanesOf<T>) {
      const int64_t at = in.Position(i, j);
      Store(out + at, LoadAs<SumsOf<T>>(work.square + i * work.count + j), in.Outputs() - at);
    }
  }
}

template <typename T>
void InteractGrad(const Features& in, const InteractionGrads& grads, const Workspace<T>& work, int64_t sample) {
  const T* out_grad = static_cast<const T*>(grads.out) + sample * in.Outputs();
  T* x_grad = static_cast<T*>(grads.x) + sample * in.SampleSize();
  if (grads.bottom) std::memcpy(static_cast<T*>(grads.bottom) + sample * in.width, out_grad, in.width * sizeof(T));
  work.Read(in, sample);
  for (int i = 1; i < in.count; ++i) {
    const T* row = out_grad + in.Position(i, 0);
    for (int j = 0; j < i; ++j) {
      work.square[i * work.count + j] = work.square[j * work.count + i] = static_cast<SumOf<T>>(row[j]);
    }
  }
  for (int64_t first = 0; first < in.count; first += kTileRows) {
    MultiplyRows<T>(work.square + first * work.count, work.count, work.rows, work.width, in.count, in.width,
                    [&](int r, int64_t c, SumsOf<T> sums) {
                      if (first + r == 0 && !grads.bottom) sums += Load(out_grad + c, in.width - c);
                      if (first + r < in.count) Store(x_grad + (first + r) * in.width + c, sums, in.width - c);
                    });
  }
}

}  // namespace

void InteractSamples(const Features& in, const InteractionOut& to, void* scratch, int64_t begin, int64_t end) {
  VisitAnyFloat(in.dtype, [&](auto element) {
    const Workspace<decltype(element)> work(in, scratch);
    for (int64_t sample = begin; sample < end; ++sample) Interact(in, to, work, sample);
  });
}

void InteractSampleGrads(const Features& in, const InteractionGrads& grads, void* scratch, int64_t begin, int64_t end) {
  VisitAnyFloat(in.dtype, [&](auto element) {
    const Workspace<decltype(element)> work(in, scratch);
    for (int64_t sample = begin; sample < end; ++sample) InteractGrad(in, grads, work, sample);
  });
}

}  // namespace pmo::PMO_ISA
