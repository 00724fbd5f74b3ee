// How CUDA and Triton kernels reach a stream: one at a time, or several as one graph.
#pragma once

#include <array>
#include <cstring>

#include "kernels/common/base/device.h"

namespace pmo::gpu {

const GpuProperties& PropertiesOf(const Device& device);

// The values of a kernel's parameters, in order.
class ParameterValues {
 public:
  static constexpr int kMaxCount = 128, kMaxBytes = 2048, kMaxAlignment = 64;
  using Pointers = std::array<void*, kMaxCount>;

  ParameterValues() {}  // not defaulted, which would let it be zeroed
  ParameterValues& operator=(const ParameterValues& other);

  template <typename T>
  void Add(const T& value) {
    std::memcpy(Reserve(sizeof(T), alignof(T)), &value, sizeof(T));
  }

  // Room for the next one.
  void* Reserve(int bytes, int alignment) {
    const int offset = (used_ + alignment - 1) & -alignment;
    if (count_ == kMaxCount || offset + bytes > kMaxBytes) ThrowFull();
    offsets_[count_++] = offset;
    used_ = offset + bytes;
    return bytes_ + offset;
  }

  // Fills in a pointer to each, as the driver takes them.
  void** List(Pointers& pointers);

 private:
  [[noreturn]] static void ThrowFull();

  int count_ = 0, used_ = 0;
  uint16_t offsets_[kMaxCount];
  alignas(kMaxAlignment) unsigned char bytes_[kMaxBytes];
};

// Thread blocks may wait for each other only if they are all on the GPU at once.
enum class Residence { kAny, kAllAtOnce };

struct KernelLaunch {
  const char* name;
  void* function;  // a CUfunction
  struct {
    unsigned x, y = 1, z = 1;
  } grid, block;
  unsigned shared_bytes;
  Residence residence = Residence::kAny;
};

// On Hopper a kernel may start while the one before it drains, so each must call FollowPreviousKernel first.
void Submit(const KernelLaunch& launch, ParameterValues& parameters, const Device& device);

// Calls `body`, holding back its launches to submit them as one graph. That costs the host about as much as two
// launches.
void LaunchTogether(const std::function<void()>& body);

// Within LaunchTogether, the launches of `body` may run beside all that follow them, up to JoinAside.
void Aside(const std::function<void()>& body);
void JoinAside();

// The cudaStream_t, for work other than launches. Those that this thread holds back are submitted first.
void* AfterHeldLaunches(GpuStream stream);

}  // namespace pmo::gpu
