// What an op lends its kernel besides the tensors.
#pragma once

#include <cstdint>
#include <functional>

namespace pmo {

// A CUDA stream, or none on the CPU. Only gpu/launch.cc can open it, so no work can overtake the launches held there.
class GpuStream {
 public:
  GpuStream() = default;
  explicit GpuStream(void* handle) : handle_(handle) {}

 private:
  friend class StreamAccess;
  void* handle_ = nullptr;
};

struct GpuProperties {
  int arch;  // 90 for sm_90
  int multiprocessors;
  int shared_bytes;  // the most that one block may ask for
};

struct Device {
  GpuStream stream;
  int index = 0;  // which GPU
  // Uninitialised scratch from Paddle's allocator, aligned to 32 bytes or more and valid until the op returns.
  std::function<void*(int64_t bytes)> allocate;

  template <typename T>
  T* Scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

}  // namespace pmo
