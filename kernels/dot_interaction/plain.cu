// float32 and float64, which have no exact tensor-core product on every GPU. A block is one warp and computes one tile.
#include "kernels/dot_interaction/staging.cuh"

namespace pmo::gpu {
namespace {

template <typename T>
using Stage = Staged<T, 16>;

// A lane's place in a grid of 8 by 4. Shared memory serves a pack to two lanes at once only if their numbers differ
// in just one of the lowest two bits, so each coordinate leaves out one of those.
struct Lane {
  int of_eight = threadIdx.x % 2 + threadIdx.x / 4 % 4 * 2;
  int of_four = threadIdx.x / 2 % 2 + threadIdx.x / 16 * 2;
};

// sums[a][b] gains the product of row 8 * a + of_eight and column 4 * b + of_four.
template <bool kDiagonal, typename T>
__device__ void AddProducts(Stage<T>& rows, Stage<T>& columns, int depth, T (&sums)[4][8]) {
  using Run = typename Stage<T>::Run;
  const Lane lane;
#pragma unroll 2
  for (int k = 0; k * Run::kSize < depth; ++k) {
    Run lefts[4];
#pragma unroll
    for (int a = 0; a < 4; ++a) lefts[a] = rows[8 * a + lane.of_eight][k];
#pragma unroll
    for (int b = 0; b < 8; ++b) {
      const Run right = columns[4 * b + lane.of_four][k];
#pragma unroll
      for (int a = kDiagonal ? b / 2 : 0; a < 4; ++a) {
#pragma unroll
        for (int e = 0; e < Run::kSize; ++e) sums[a][b] += lefts[a][e] * right[e];
      }
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarpSize) Interact(Features in, InteractionOut to, int alignment) {
  extern __shared__ uint4 room[];
  Stage<T>* const stages = reinterpret_cast<Stage<T>*>(room);  // a second one only if there are several tiles
  FollowPreviousKernel();
  const Corner at = LowerTile(in, blockIdx.x);
  const bool diagonal = at.row == at.column;
  T* out = static_cast<T*>(to.out) + at.sample * in.Outputs();
  T sums[4][8] = {};
  for (int start = 0; start < in.width; start += Stage<T>::kColumns) {
#pragma unroll 1
    for (int side = 0; side < (diagonal ? 1 : 2); ++side) {
      stages[side].Load(in, {at.sample, side ? at.column : at.row, start}, alignment);
    }
    constexpr int kLeads = Stage<T>::kColumns / kWarpSize;
    const int depth = min(Stage<T>::kColumns, in.width - start), leads_left = at.row == 0 ? depth - threadIdx.x : 0;
    T leading[kLeads];
#pragma unroll
    for (int i = 0; i < kLeads; ++i) {
      if (kWarpSize * i < leads_left) leading[i] = Lead<T>(in, to, at.sample)[start + kWarpSize * i + threadIdx.x];
    }
    AwaitStaged();
    diagonal ? AddProducts<true>(stages[0], stages[0], depth, sums)
             : AddProducts<false>(stages[0], stages[1], depth, sums);
#pragma unroll
    for (int i = 0; i < kLeads; ++i) {
      if (kWarpSize * i < leads_left) out[start + kWarpSize * i + threadIdx.x] = leading[i];
    }
    __syncwarp();
  }

  // Through shared memory, so that each store to the triangle is one contiguous run.
  const Lane lane;
#pragma unroll
  for (int i = 0; i < 32; ++i) stages->At(i / 8 * 8 + lane.of_eight, i % 8 * 4 + lane.of_four) = sums[i / 8][i % 8];
  __syncwarp();
  StoreProducts(in, at, out, [&](int row) { return stages->At(row, threadIdx.x); });
}

// A lane sums eight neighbouring rows of kSides packs.
template <typename T, int kSides>
__global__ void __launch_bounds__(kWarpSize) InteractGrad(Features in, InteractionGrads grads, int alignment) {
  using Tile = Staged<T, 8 * kSides>;
  using Run = typename Tile::Run;
  __shared__ Tile stage;
  __shared__ Pack<T, 8> matrix[kTile][kTile / 8];  // [term][row]
  FollowPreviousKernel();
  const Lane lane;
  const Corner at = GradTile(in, Tile::kColumns, blockIdx.x);
  const T* out_grad = static_cast<const T*>(grads.out) + at.sample * in.Outputs();
  constexpr int kLeads = CeilDiv(Tile::kColumns, kWarpSize);
  const int first_lead = at.column + threadIdx.x, leads_left = at.row == 0 ? in.width - first_lead : 0;
  T leading[kLeads];
#pragma unroll
  for (int i = 0; i < kLeads; ++i) leading[i] = kWarpSize * i < leads_left ? out_grad[first_lead + kWarpSize * i] : 0;

  Run sums[8][kSides] = {};
  for (int start = 0; start < in.count; start += kTile) {
    const int terms = min(kTile, in.count - start), row = at.row + threadIdx.x;
    stage.Load(in, {at.sample, start, at.column}, alignment);
#pragma unroll 4
    for (int k = 0; k < terms; ++k) {
      const int high = max(row, start + k), low = min(row, start + k);
      StartCopy(matrix[k]->values + threadIdx.x, out_grad + in.Position(high, low), high != low && high < in.count);
    }
    AwaitStaged();
#pragma unroll 3
    for (int k = 0; k < terms; ++k) {
      const Pack<T, 8> factors = matrix[k][lane.of_four];
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const Run features = stage[k][8 * side + lane.of_eight];
#pragma unroll
        for (int i = 0; i < 8 * Run::kSize; ++i) sums[i % 8][side].values[i / 8] += factors[i % 8] * features[i / 8];
      }
    }
    __syncwarp();
  }

#pragma unroll
  for (int i = 0; i < 8 * kSides; ++i) stage[8 * lane.of_four + i % 8][i / 8 * 8 + lane.of_eight] = sums[i % 8][i / 8];
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kLeads; ++i) {
    if (kWarpSize * i >= leads_left) break;
    if (grads.bottom) {
      static_cast<T*>(grads.bottom)[at.sample * in.width + first_lead + kWarpSize * i] = leading[i];
    } else {
      stage.At(0, kWarpSize * i + threadIdx.x) += leading[i];
    }
  }
  __syncwarp();
  stage.Store(in, at, alignment, grads.x);
}

template <typename Body>
void VisitWideFloat(DType dtype, Body&& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

}  // namespace

void DotInteraction(const Features& in, const InteractionOut& to, const Device& device) {
  if (SizeOf(in.dtype) == 2) return DotInteractionOnTensorCores(in, to, device);
  VisitWideFloat(in.dtype, [&](auto element) {
    using T = decltype(element);
    Launch(Interact<T>, in.batch * LowerTiles(in), kWarpSize, (in.count > kTile ? 2 : 1) * sizeof(Stage<T>), device, in,
           to, CommonAlignment(sizeof(T) * in.width, in.x));
  });
}

void DotInteractionGrad(const Features& in, const InteractionGrads& grads, const Device& device) {
  if (SizeOf(in.dtype) == 2) return DotInteractionGradOnTensorCores(in, grads, device);
  VisitWideFloat(in.dtype, [&](auto element) {
    using T = decltype(element);
    const bool narrow = in.width <= Stage<T>::kColumns / 2;  // then one tile spans x in either kernel
    Launch(narrow ? InteractGrad<T, 1> : InteractGrad<T, 2>, in.batch * GradTiles(in, Stage<T>::kColumns), kWarpSize, 0,
           device, in, grads, CommonAlignment(sizeof(T) * in.width, in.x, grads.x));
  });
}

}  // namespace pmo::gpu
