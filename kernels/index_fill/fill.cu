#include "kernels/common/gpu/pack.cuh"
#include "kernels/index_fill/cursor.cuh"
#include "kernels/index_fill/index_fill.h"

namespace pmo::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kPacksPerThread = 2;
constexpr int kPacksPerBlock = kThreads * kPacksPerThread;
constexpr int kMarkThreads = 1024;
constexpr int64_t kMostForOneBlock = 32 * kMarkThreads;

// A grid of one block can clear the marks itself, which saves a launch.
__global__ void __launch_bounds__(kMarkThreads) Mark(Slices slices, uint8_t* marks, bool clear) {
  FollowPreviousKernel();
  if (clear) {
    for (int i = threadIdx.x; i * kPackBytes < slices.length; i += kMarkThreads)
      reinterpret_cast<uint4*>(marks)[i] = {};
    __syncthreads();
  }
  constexpr int kInFlight = 4;
  const int64_t threads = int64_t{gridDim.x} * kMarkThreads;
  for (int64_t first = ThreadInGrid(); first < slices.count; first += kInFlight * threads) {
    int64_t named[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) named[i] = slices.Named(min(first + i * threads, slices.count - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (named[i] >= 0) marks[named[i]] = 1;
    }
  }
}

// What the elements of one pack belong to.
enum class Packing {
  kOneSlice,    // all to one slice, so a filled pack need not be read
  kNeighbours,  // to neighbouring slices, whose marks are one aligned word
  kAny,
};

// Sizes count packs, except that with kAny `inner` counts elements and with kNeighbours `length` is a row's packs.
struct Walk {
  int64_t begin, end, length, inner;
  Cursor step;  // kThreads packs
};

template <typename P, Packing kPacking>
__global__ void __launch_bounds__(kThreads)
    CopyOrFill(Walk walk, const uint8_t* marks, const P* x, FillValue value, P* out) {
  using Marks = Pack<uint8_t, P::kSize>;
  const int64_t first = walk.begin + int64_t{blockIdx.x} * kPacksPerBlock + threadIdx.x;
  Cursor cursor = Cursor::At(first * (kPacking == Packing::kAny ? P::kSize : 1), walk.length, walk.inner);
  P packs[kPacksPerThread];
  if constexpr (kPacking != Packing::kOneSlice) {
    // While Mark runs, which has waited for x. These loads skip L1, which may be stale until this kernel has waited.
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      const uint4 words = __ldcg(reinterpret_cast<const uint4*>(x + min(first + i * kThreads, walk.end - 1)));
      memcpy(&packs[i], &words, kPackBytes);
    }
  }
  FollowPreviousKernel();
  Marks marked[kPacksPerThread];
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i, cursor.Advance(walk.step, walk.length, walk.inner)) {
    if constexpr (kPacking == Packing::kNeighbours) {
      marked[i] = reinterpret_cast<const Marks*>(marks)[cursor.slice];
    } else {
      Cursor element = cursor;
#pragma unroll
      for (int e = 0; e < P::kSize; ++e) {
        marked[i].values[e] = marks[element.slice];
        if (kPacking == Packing::kAny) element.Advance({0, 1}, walk.length, walk.inner);
      }
    }
  }
  if constexpr (kPacking == Packing::kOneSlice) {
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      packs[i] = LoadPackIf(!marked[i].values[0] && first + i * kThreads < walk.end, x + first + i * kThreads);
    }
  }
  const auto filler = value.As<typename P::Element>();
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
#pragma unroll
    for (int e = 0; e < P::kSize; ++e) packs[i].values[e] = marked[i].values[e] ? filler : packs[i].values[e];
    if (first + i * kThreads < walk.end) StorePack(out + first + i * kThreads, packs[i]);
  }
}

// A thread writes one pack of [outer, count, inner]. Repeats in the index write the same bytes twice.
template <typename P>
__global__ void __launch_bounds__(kThreads) FillInPlace(Slices slices, FillValue value, P* x) {
  FollowPreviousKernel();
  const int64_t packs = slices.inner / P::kSize, at = ThreadInGrid(), run = at / packs, outer = run / slices.count;
  if (outer >= slices.outer) return;
  const int64_t slice = slices.Named(run - outer * slices.count);
  const auto filler = value.As<typename P::Element>();
  P pack;
#pragma unroll
  for (int e = 0; e < P::kSize; ++e) pack.values[e] = filler;
  if (slice >= 0) StorePack(x + (outer * slices.length + slice) * packs + (at - run * packs), pack);
}

template <typename T>
void Fill(const Slices& slices, const void* x, const FillValue& value, void* out, const Device& device) {
  constexpr int kSize = kPackBytes / sizeof(T);
  using Full = Pack<T, kSize>;
  using Single = Pack<T, 1>;
  const bool aligned = CommonAlignment(0, x, out) == kPackBytes, whole_packs = aligned && slices.inner % kSize == 0;
  if (out == x) {
    const auto launch = [&](auto* packs, int size) {
      const int64_t threads = slices.outer * slices.count * (slices.inner / size);
      Launch(FillInPlace<std::decay_t<decltype(*packs)>>, CeilDiv(threads, kThreads), kThreads, 0, device, slices,
             value, packs);
    };
    return whole_packs ? launch(static_cast<Full*>(out), kSize) : launch(static_cast<Single*>(out), 1);
  }
  const uint8_t* marks = MarkSlices(slices, device);
  const auto launch = [&](auto kernel, auto pack, int64_t begin, int64_t end, int64_t length, int64_t inner, int unit) {
    using P = decltype(pack);
    const Walk walk{begin, end, length, inner, Cursor::At(kThreads * unit, length, inner)};
    Launch(kernel, CeilDiv(end - begin, kPacksPerBlock), kThreads, 0, device, walk, marks, static_cast<const P*>(x),
           value, static_cast<P*>(out));
  };
  const int64_t packs = aligned ? slices.Elements() / kSize : 0;
  if (whole_packs) {
    launch(CopyOrFill<Full, Packing::kOneSlice>, Full{}, 0, packs, slices.length, slices.inner / kSize, 1);
  } else if (slices.inner == 1 && slices.length % kSize == 0) {
    launch(CopyOrFill<Full, Packing::kNeighbours>, Full{}, 0, packs, slices.length / kSize, 1, 1);
  } else {
    launch(CopyOrFill<Full, Packing::kAny>, Full{}, 0, packs, slices.length, slices.inner, kSize);
  }
  // What packs cannot cover: the last few elements, or all of a misaligned tensor.
  launch(CopyOrFill<Single, Packing::kOneSlice>, Single{}, packs * kSize, slices.Elements(), slices.length,
         slices.inner, 1);
}

}  // namespace

const uint8_t* MarkSlices(const Slices& slices, const Device& device) {
  uint8_t* marks = device.Scratch<uint8_t>(RoundUp(slices.length, kPackBytes));
  const bool one_block = slices.count <= kMostForOneBlock && slices.length <= kMostForOneBlock * kPackBytes;
  if (!one_block) FillBytes(marks, 0, slices.length, device);
  Launch(Mark, one_block ? 1 : CeilDiv(slices.count, 4 * kMarkThreads), kMarkThreads, 0, device, slices, marks,
         one_block);
  return marks;
}

void IndexFill(const Slices& slices, const void* x, const FillValue& value, void* out, const Device& device) {
  if (slices.Elements() == 0) return;
  VisitBytes(slices.element_bytes, [&](auto element) { Fill<decltype(element)>(slices, x, value, out, device); });
}

}  // namespace pmo::gpu
