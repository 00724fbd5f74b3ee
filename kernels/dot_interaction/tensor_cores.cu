// float16 and bfloat16. A warp computes one tile with mma.m16n8k16.
// In its operands a lane is (group, quarter) = (lane / 4, lane % 4), and a word holds two elements.
#include "kernels/common/gpu/mma.cuh"
#include "kernels/dot_interaction/staging.cuh"

namespace pmo::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kStagingWarps = 2;  // so that a block stays under 48 KiB
constexpr int kGradColumns = 64;
using Eight = Pack<uint32_t, 4>;  // eight neighbouring elements of a row

enum class Layout {
  kDirect,   // at most kTile features, in rows aligned to a pack: x goes from memory straight into the operands
  kOneTile,  // as few features, staged in shared memory
  kAny,
};

using ForwardStage = Staged<uint16_t, 16>;
using GradStage = Staged<uint16_t, kGradColumns / 8>;

template <typename T>
__device__ uint32_t RoundToWord(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// Zeros outside the sample.
__device__ Eight LoadEight(const Features& in, const uint16_t* x, int row, int column) {
  const uint16_t* from = x + int64_t{row} * in.width + column;
  return LoadPackIf(row < in.count && column < in.width, reinterpret_cast<const Eight*>(from));
}

template <typename Run>
__device__ Eight& AsEight(Run& run) {
  return reinterpret_cast<Eight&>(run);
}

// The order of a dot product's terms is free, so a lane can take eight neighbours for both operands.
template <typename T, Layout kLayout>
__global__ void __launch_bounds__(32 * kWarps, 4) Interact(Features in, InteractionOut to, int alignment) {
  constexpr bool kOneTile = kLayout != Layout::kAny, kStaged = kLayout != Layout::kDirect;
  constexpr int kRuns = ForwardStage::kColumns / 32;  // of 32 columns, loaded together
  constexpr int kSides = kOneTile ? 1 : 2;
  using Products = uint32_t[kTile][kTile / 2 + 4];  // padded against bank conflicts
  using Room = std::conditional_t<kStaged, ForwardStage[kSides], Products>;
  __shared__ alignas(kPackBytes) char rooms[kStaged ? kStagingWarps : kWarps][sizeof(Room)];
  ForwardStage* const stages = reinterpret_cast<ForwardStage*>(rooms[threadIdx.x / 32]);
  FollowPreviousKernel();
  const int lane = threadIdx.x % 32, group = lane / 4, quarter = lane % 4;
  const Corner at = kOneTile ? Corner{ThreadInGrid() / 32, 0, 0} : LowerTile(in, ThreadInGrid() / 32);
  if (at.sample >= in.batch) return;
  const bool diagonal = at.row == at.column;
  const uint16_t* x = static_cast<const uint16_t*>(in.x) + at.sample * in.SampleSize();
  const uint16_t* lead = Lead<uint16_t>(in, to, at.sample);
  uint16_t* out = static_cast<uint16_t*>(to.out) + at.sample * in.Outputs();

  float sums[2][4][4] = {};  // [16 rows][8 columns]
#pragma unroll 1
  for (int start = 0; start < in.width; start += 32 * kRuns) {
    Eight rows[kRuns][4], columns[kRuns][4];
    uint16_t leading[kRuns];
    if constexpr (kStaged) {
#pragma unroll 1
      for (int side = 0; side < (diagonal ? 1 : 2); ++side) {
        stages[side].Load(in, {at.sample, side ? at.column : at.row, start}, alignment);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) {
        const int run = i % kRuns, r = i / kRuns, column = start + 32 * run + 8 * quarter;
        columns[run][r] = rows[run][r] = LoadEight(in, x, 8 * r + group, column);
      }
    }
    const int leads_left = at.row == 0 ? in.width - start - lane : 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) leading[run] = 32 * run < leads_left ? lead[start + 32 * run + lane] : 0;
    if constexpr (kStaged) AwaitStaged();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int r = 0; kStaged && r < 4; ++r) {
        const int pack = run / 2 * 8 + run % 2 + 2 * quarter;  // no bank conflicts
        rows[run][r] = AsEight(stages[0][8 * r + group][pack]);
        columns[run][r] = diagonal ? rows[run][r] : AsEight(stages[1][8 * r + group][pack]);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int word = i / 8 * 2, half = i / 4 % 2, n = i % 4;
        if (kOneTile && half == 0 && n >= 2) continue;  // above the diagonal
        const uint32_t *top = rows[run][2 * half].values + word, *bottom = rows[run][2 * half + 1].values + word;
        Mma<T>(sums[half][n], top[0], bottom[0], top[1], bottom[1], columns[run][n].values[word],
               columns[run][n].values[word + 1]);
      }
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run < leads_left) out[start + 32 * run + lane] = leading[run];
    }
    if constexpr (kStaged) __syncwarp();
  }

  // Through shared memory, so that each store to the triangle is one contiguous run.
  Products& tile = *reinterpret_cast<Products*>(stages);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int r = i / 4, n = i % 4;
    const float* pair = sums[r / 2][n] + r % 2 * 2;
    tile[8 * r + group][4 * n + quarter] = RoundToWord<T>(pair[0], pair[1]);
  }
  __syncwarp();
  StoreProducts(in, at, out, [&](int row) -> uint16_t { return tile[row][lane / 2] >> (lane % 2 * 16); });
}

// The symmetric matrix is the left operand, gathered into registers. The right operand needs two rows of x in a
// word, so product number c takes element c of each lane's eights. That leaves a lane eight neighbours of the result.
template <typename T, Layout kLayout>
__global__ void __launch_bounds__(32 * kWarps, 4) InteractGrad(Features in, InteractionGrads grads, int alignment) {
  constexpr bool kOneTile = kLayout != Layout::kAny, kStaged = kLayout != Layout::kDirect;
  __shared__ GradStage stages[kWarps];
  GradStage& stage = stages[threadIdx.x / 32];
  FollowPreviousKernel();
  const int lane = threadIdx.x % 32, group = lane / 4, quarter = lane % 4;
  Corner at = GradTile(in, kGradColumns, ThreadInGrid() / 32);
  if (kOneTile) at.row = 0;
  if (at.sample >= in.batch) return;
  const uint16_t* x = static_cast<const uint16_t*>(in.x) + at.sample * in.SampleSize();
  const uint16_t* out_grad = static_cast<const uint16_t*>(grads.out) + at.sample * in.Outputs();

  // The gradient of the first outputs, for the tile's columns lane and lane + 32.
  const int leads_left = at.row == 0 ? in.width - at.column - lane : 0;
  uint16_t leading[2];
#pragma unroll
  for (int side = 0; side < 2; ++side)
    leading[side] = 32 * side < leads_left ? out_grad[at.column + 32 * side + lane] : 0;

  float sums[2][8][4] = {};  // [16 rows][c]
#pragma unroll 1
  for (int start = 0; start < (kOneTile ? 1 : in.count); start += kTile) {
    Eight features[4][2];   // rows start + 8 * i + 2 * quarter, and the next
    uint32_t matrix[4][4];  // [8 rows][8 terms]
    const auto take_features = [&](auto from) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        features[i / 2][i % 2] = from(i / 2 * 8 + 2 * quarter + i % 2, group % 2 * 4 + group / 2);
      }
    };
    if constexpr (kStaged) {
      stage.Load(in, {at.sample, start, at.column}, alignment);
    } else {
      take_features([&](int row, int pack) { return LoadEight(in, x, start + row, at.column + 8 * pack); });
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = at.row + i / 4 * 8 + group, term = start + i % 4 * 8 + 2 * quarter;
      matrix[i / 4][i % 4] = Symmetric(in, out_grad, row, term) | uint32_t{Symmetric(in, out_grad, row, term + 1)}
                                                                      << 16;
    }
    if constexpr (kStaged) {
      AwaitStaged();
      take_features([&](int row, int pack) { return AsEight(stage[row][pack]); });
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int half = i / 16, k = i / 8 % 2 * 2, c = i % 8;
      const auto word = [&](const Eight(&two)[2]) {
        return __byte_perm(two[0].values[c / 2], two[1].values[c / 2], c % 2 ? 0x7632 : 0x5410);
      };
      Mma<T>(sums[half][c], matrix[2 * half][k], matrix[2 * half + 1][k], matrix[2 * half][k + 1],
             matrix[2 * half + 1][k + 1], word(features[k]), word(features[k + 1]));
    }
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (grads.bottom && 32 * side < leads_left) {
      static_cast<uint16_t*>(grads.bottom)[at.sample * in.width + at.column + 32 * side + lane] = leading[side];
    }
    T lead;
    memcpy(&lead, &leading[side], sizeof(lead));
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const float passed = __shfl_sync(kWholeWarp, static_cast<float>(lead), 8 * quarter + c);
      if (group == 0 && !grads.bottom) sums[0][c][side] += passed;
    }
  }
  uint16_t* x_grad = static_cast<uint16_t*>(grads.x) + at.sample * in.SampleSize();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto& half = sums[i / 4];
    Eight eight;
#pragma unroll
    for (int w = 0; w < 4; ++w) eight.values[w] = RoundToWord<T>(half[2 * w][i % 4], half[2 * w + 1][i % 4]);
    const int row = i / 2 * 8 + group, pack = i % 2 * 4 + quarter;
    if constexpr (kStaged) {
      AsEight(stage[row][pack]) = eight;
    } else if (at.row + row < in.count && at.column + 8 * pack < in.width) {
      StorePack(reinterpret_cast<Eight*>(x_grad + int64_t{at.row + row} * in.width + at.column) + pack, eight);
    }
  }
  if constexpr (kStaged) {
    __syncwarp();
    stage.Store(in, at, alignment, grads.x);
  }
}

// Calls body(T{}, the layout as a constant).
template <typename Body>
void VisitVariant(const Features& in, int alignment, Body&& body) {
  const auto with = [&](auto layout) {
    in.dtype == DType::kFloat16 ? body(__half{}, layout) : body(__nv_bfloat16{}, layout);
  };
  if (in.count > kTile) return with(std::integral_constant<Layout, Layout::kAny>{});
  if (alignment < kPackBytes) return with(std::integral_constant<Layout, Layout::kOneTile>{});
  with(std::integral_constant<Layout, Layout::kDirect>{});
}

}  // namespace

void DotInteractionOnTensorCores(const Features& in, const InteractionOut& to, const Device& device) {
  const int alignment = CommonAlignment(int64_t{2} * in.width, in.x);
  VisitVariant(in, alignment, [&](auto element, auto layout) {
    const int warps = layout == Layout::kDirect ? kWarps : kStagingWarps;
    Launch(Interact<decltype(element), decltype(layout)::value>, CeilDiv(in.batch * LowerTiles(in), warps), 32 * warps,
           0, device, in, to, alignment);
  });
}

void DotInteractionGradOnTensorCores(const Features& in, const InteractionGrads& grads, const Device& device) {
  const int alignment = CommonAlignment(int64_t{2} * in.width, in.x, grads.x);
  VisitVariant(in, alignment, [&](auto element, auto layout) {
    Launch(InteractGrad<decltype(element), decltype(layout)::value>,
           CeilDiv(in.batch * GradTiles(in, kGradColumns), kWarps), 32 * kWarps, 0, device, in, grads, alignment);
  });
}

}  // namespace pmo::gpu
