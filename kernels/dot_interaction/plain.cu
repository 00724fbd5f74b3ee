// float32 and float64, which have no exact tensor-core product on every GPU.
#include "kernels/common/pack.cuh"
#include "kernels/dot_interaction/tiles.cuh"

namespace pmo::gpu {
namespace {

constexpr int kPatch = 4;  // a thread sums kPatch by kPatch entries
constexpr int kPatches = kTile / kPatch;
constexpr int kThreads = kPatches * kPatches;

// The block calls emit(i, j, sum over k of left(i, k) * right(j, k)) for a tile. Both give zero outside the matrix.
// With kAlongDepth, neighbouring threads read right at neighbouring k, else at neighbouring j.
template <typename T, bool kAlongDepth, typename Left, typename Right, typename Emit>
__device__ void MultiplyTile(int depth, Left left, Right right, Emit emit) {
  using Patch = Pack<T, kPatch>;
  __shared__ Patch lefts[kTile][kPatches + 1], rights[kTile][kPatches + 1];  // [k][i], [k][j]
  const int lane = threadIdx.x % kTile, down = threadIdx.x / kPatches, across = threadIdx.x % kPatches;
  T sums[kPatch][kPatch] = {};
  for (int start = 0; start < depth; start += kTile) {
#pragma unroll
    for (int step = 0; step < kTile * kPatches / kThreads; ++step) {
      const int patch = threadIdx.x / kTile + step * (kThreads / kTile);
      const int k = kAlongDepth ? lane : down + step * kPatches, right_patch = kAlongDepth ? patch : across;
      Patch a, b;
#pragma unroll
      for (int e = 0; e < kPatch; ++e) {
        a.values[e] = left(patch * kPatch + e, start + lane);
        b.values[e] = right(right_patch * kPatch + e, start + k);
      }
      lefts[lane][patch] = a;
      rights[k][right_patch] = b;
    }
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < kTile; ++k) {
      const Patch a = lefts[k][down], b = rights[k][across];
#pragma unroll
      for (int e = 0; e < kPatch * kPatch; ++e) sums[e / kPatch][e % kPatch] += a[e / kPatch] * b[e % kPatch];
    }
    __syncthreads();
  }
#pragma unroll
  for (int e = 0; e < kPatch * kPatch; ++e) {
    emit(down * kPatch + e / kPatch, across * kPatch + e % kPatch, sums[e / kPatch][e % kPatch]);
  }
}

template <typename T>
__device__ T Feature(const Features& in, int64_t sample, int row, int column) {
  const T* x = static_cast<const T*>(in.x) + sample * in.SampleSize();
  return row < in.count && column < in.width ? x[int64_t{row} * in.width + column] : 0;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) Interact(Features in, InteractionOut to) {
  FollowPreviousKernel();
  const Corner at = LowerTile(in, blockIdx.x);
  T* out = static_cast<T*>(to.out) + at.sample * in.Outputs();
  for (int c = threadIdx.x; at.row == 0 && c < in.width; c += kThreads) out[c] = Lead<T>(in, to, at.sample)[c];
  MultiplyTile<T, true>(
      in.width, [&](int i, int k) { return Feature<T>(in, at.sample, at.row + i, k); },
      [&](int j, int k) { return Feature<T>(in, at.sample, at.column + j, k); },
      [&](int i, int j, T sum) {
        if (at.row + i < in.count && at.column + j < at.row + i) out[in.Position(at.row + i, at.column + j)] = sum;
      });
}

template <typename T>
__global__ void __launch_bounds__(kThreads) InteractGrad(Features in, InteractionGrads grads) {
  FollowPreviousKernel();
  const Corner at = GradTile(in, kTile, blockIdx.x);
  const T* out_grad = static_cast<const T*>(grads.out) + at.sample * in.Outputs();
  MultiplyTile<T, false>(
      in.count, [&](int i, int k) { return Symmetric(in, out_grad, at.row + i, k); },
      [&](int j, int k) { return Feature<T>(in, at.sample, k, at.column + j); },
      [&](int i, int j, T sum) {
        const int row = at.row + i, column = at.column + j;
        if (row >= in.count || column >= in.width) return;
        if (row == 0 && grads.bottom) static_cast<T*>(grads.bottom)[at.sample * in.width + column] = out_grad[column];
        if (row == 0 && !grads.bottom) sum += out_grad[column];
        static_cast<T*>(grads.x)[(at.sample * in.count + row) * in.width + column] = sum;
      });
}

}  // namespace

void DotInteraction(const Features& in, const InteractionOut& to, const Device& device) {
  if (SizeOf(in.dtype) == 2) return DotInteractionOnTensorCores(in, to, device);
  Launch(in.dtype == DType::kFloat64 ? Interact<double> : Interact<float>, in.batch * LowerTiles(in), kThreads, 0,
         device, in, to);
}

void DotInteractionGrad(const Features& in, const InteractionGrads& grads, const Device& device) {
  if (SizeOf(in.dtype) == 2) return DotInteractionGradOnTensorCores(in, grads, device);
  Launch(in.dtype == DType::kFloat64 ? InteractGrad<double> : InteractGrad<float>, in.batch * GradTiles(in, kTile),
         kThreads, 0, device, in, grads);
}

}  // namespace pmo::gpu
