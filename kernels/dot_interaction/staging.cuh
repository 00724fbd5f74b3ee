// A warp moves a tile of a sample between memory and shared memory. Each access is one contiguous run, in the widest
// unit that the alignment allows, so the arithmetic need not care about alignment or edges.
#pragma once

#include "kernels/common/gpu/pack.cuh"
#include "kernels/dot_interaction/tiles.cuh"

namespace pmo::gpu {

// Starts copying 4, 8 or 16 bytes to shared memory. Unless wanted it reads nothing and writes zeros.
template <typename Unit>
__device__ void StartCopy(Unit* to, const Unit* from, bool wanted) {
  const uint32_t address = __cvta_generic_to_shared(to), bytes = wanted ? sizeof(Unit) : 0;
  if constexpr (sizeof(Unit) == kPackBytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(sizeof(Unit)),
                 "r"(bytes)
                 : "memory");
  }
}

__device__ inline void AwaitStaged() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncwarp();
}

// kTile rows of kPacks packs.
template <typename T, int kPacks>
class Staged {
 public:
  using Run = Pack<T, kPackBytes / sizeof(T)>;
  static constexpr int kColumns = kPacks * Run::kSize;

  __device__ Run* operator[](int row) { return runs_[row]; }
  __device__ T& At(int row, int column) { return reinterpret_cast<T*>(runs_[row])[column]; }

  // Starts copying from in.x, with zeros outside the sample. AwaitStaged ends that.
  __device__ void Load(const Features& in, Corner at, int alignment) {
    T* x = static_cast<T*>(const_cast<void*>(in.x));
    VisitUnit(alignment, [&](auto unit) { Walk<decltype(unit), true>(in, at, x); });
  }

  // Writes what lies inside the sample to a tensor of x's shape.
  __device__ void Store(const Features& in, Corner at, int alignment, void* to) {
    VisitUnit(alignment, [&](auto unit) { Walk<decltype(unit), false>(in, at, static_cast<T*>(to)); });
  }

 private:
  template <typename Body>
  __device__ static void VisitUnit(int alignment, Body body) {
    if (alignment == kPackBytes) return body(uint4{});
    if constexpr (sizeof(T) == 2) {
      alignment == 2 ? body(uint16_t{}) : body(uint32_t{});
    } else {
      body(T{});
    }
  }

  template <typename Unit, bool kLoad>
  __device__ void Walk(const Features& in, Corner at, T* tensor) {
    constexpr int kSize = sizeof(Unit) / sizeof(T), kAcross = kColumns / kSize;
    constexpr int kLanes = kAcross < kWarpSize ? kAcross : kWarpSize, kRowsAtOnce = kWarpSize / kLanes;
    constexpr int kPerRow = kAcross / kLanes, kSteps = 8, kBatch = kSteps * kPerRow;
    const int lane = threadIdx.x % kWarpSize, column = lane % kLanes * kSize;
    const int rows = in.count - at.row, columns = in.width - at.column - column;
    T* first = tensor + at.sample * in.SampleSize() + int64_t{at.row} * in.width + at.column + column;
#pragma unroll 1
    for (int top = 0; top < kTile; top += kSteps * kRowsAtOnce) {
      Unit waiting[kBatch];  // cp.async takes no unit under 4 bytes
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = top + lane / kLanes + i / kPerRow * kRowsAtOnce, right = i % kPerRow * kLanes * kSize;
        Unit* far = reinterpret_cast<Unit*>(first + int64_t{row} * in.width + right);
        Unit* near = reinterpret_cast<Unit*>(&At(row, column + right));
        const bool inside = row < rows && right < columns;
        if constexpr (!kLoad) {
          if (inside) *far = *near;
        } else if constexpr (sizeof(Unit) == 2) {
          waiting[i] = inside ? *far : 0;
        } else {
          StartCopy(near, far, inside);
        }
      }
      if constexpr (kLoad && sizeof(Unit) == 2) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) At(top + i / kPerRow, column + i % kPerRow * kLanes) = waiting[i];
      }
    }
  }

  Run runs_[kTile][kPacks + 1];  // padded against bank conflicts
};

}  // namespace pmo::gpu
