// What an op lends its kernel besides the tensors.
#pragma once

#include <cstdint>
#include <functional>

namespace pmo {

struct Device {
  void* stream = nullptr;  // a cudaStream_t; null on the CPU
  int index = 0;           // which GPU
  // Uninitialised scratch from Paddle's allocator, aligned to 32 bytes or more and valid until the op returns.
  std::function<void*(int64_t bytes)> allocate;

  template <typename T>
  T* Scratch(int64_t count) const {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }
};

}  // namespace pmo
