// The PTX that the persistent kernel needs.
#pragma once

#include "kernels/common/gpu/mma.cuh"
#include "kernels/common/gpu/pack.cuh"

namespace pmo::gpu::persistent {

__device__ inline uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Weights are read once, so they are the first to leave L2.
__device__ inline uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

template <typename P>
__device__ P LoadOnce(const P* from) {
  uint4 words;
  asm volatile("ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from), "l"(EvictFirst()));
  P pack;
  memcpy(&pack, &words, kPackBytes);
  return pack;
}

// Of a pack. L2 fetches 128 bytes around it: memory serves shorter pieces slowly, and the next slice wants the rest.
__device__ inline void StartCopy(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
               "l"(from), "l"(EvictFirst())
               : "memory");
}

__device__ inline void EndGroupOfCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroups>
__device__ void AwaitAllCopiesBut() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

// sums += transpose(16 x 16 weights) @ (16 x 8 values), in the layouts of mma.m16n8k16. Each lane names 8 weights.
template <typename T>
__device__ void MultiplyAdd(const T* weights, uint2 values, float* sums) {
  uint4 left;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(left.x), "=r"(left.y), "=r"(left.z), "=r"(left.w)
               : "r"(SharedAddress(weights))
               : "memory");
  Mma<T>(sums, left.x, left.y, left.z, left.w, values.x, values.y);
}

// __syncthreads for some of a block's warps. Number 0 is its own.
template <int kNumber, int kThreads>
__device__ void Meet() {
  asm volatile("barrier.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

// In shared memory. Some threads signal it once, and others wait for that, each in its own time.
class Event {
 public:
  __device__ void Expect(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(threads) : "memory");
  }

  __device__ void Signal() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
  }

  __device__ void Await() const {
    for (int happened = false; !happened;) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p; }"
                   : "=r"(happened)
                   : "r"(SharedAddress(this))
                   : "memory");
    }
  }

 private:
  uint64_t state_;
};

// Between blocks.
__device__ inline uint64_t LoadFresh(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

__device__ inline void StoreFresh(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

__device__ inline void CountAndAwait(uint64_t* counter, uint64_t amount, uint64_t wanted) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount) : "memory");
  for (uint64_t count = 0; count < wanted;) {
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(counter) : "memory");
  }
}

}  // namespace pmo::gpu::persistent
