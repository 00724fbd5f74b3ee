// The CUDA driver's functions. They are found at first use, not linked: the library must load with no driver.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

// In two steps, so that a name which cuda.h redefines becomes that of its current version.
#define PMO_DRIVER(name) PMO_DRIVER_SYMBOL(name)
#define PMO_DRIVER_SYMBOL(name)                                         \
  [] {                                                                  \
    static const auto function = DriverFunction<decltype(name)>(#name); \
    return function;                                                    \
  }()

namespace pmo::gpu {

// Null if there is no driver, or it lacks this function.
void* FindInDriver(const char* name);

template <typename Function>
Function* DriverFunction(const char* name) {
  if (void* function = FindInDriver(name)) return reinterpret_cast<Function*>(function);
  throw std::runtime_error(std::string("no ") + name + " found; install an NVIDIA driver for CUDA " +
                           std::to_string(CUDA_VERSION / 1000) + "." + std::to_string(CUDA_VERSION % 1000 / 10));
}

inline void CheckDriver(CUresult status, const char* action, const char* kernel) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  PMO_DRIVER(cuGetErrorString)(status, &reason);
  throw std::runtime_error(std::string(action) + " " + kernel + " failed: " + (reason ? reason : "unknown error"));
}

}  // namespace pmo::gpu
