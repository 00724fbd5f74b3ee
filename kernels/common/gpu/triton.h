// What generated launchers need at run time: loading a cubin and launching it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "kernels/common/base/dtype.h"
#include "kernels/common/gpu/launch.h"

// Far quicker to compile than an array of the file's bytes.
#define PMO_EMBED_FILE(symbol, path)                                                        \
  asm(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" path "\"\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const unsigned char symbol[]

namespace pmo::gpu::triton {

constexpr int kMaxRank = 5;

// A strided tensor for the copy engine (TMA). Strides count elements; the last is 1.
template <int kRank>
struct TensorView {
  const void* data;
  int64_t shape[kRank], strides[kRank];
};

// A matrix in which the copy engine can stop at any row. It checks bounds only against whole axes, so with B = 2^30,
// [B, end, B - count + i] is row end - count + i, and is in bounds only if i < count. The first axis takes B rows off
// the address by wrapping around 2^64. Moving `data` back instead would fault: it is read for what is out of bounds.
inline TensorView<4> RaggedRows(const void* data, int64_t rows, int64_t width, int64_t stride = 0) {
  constexpr int64_t kB = 1 << 30;
  stride = stride ? stride : width;
  return {data, {kB + 1, rows + 1, kB, width}, {(int64_t{1} << 34) - stride, stride, stride, 1}};
}

struct TensorMapFormat {
  int dtype, element_bytes, swizzle;
  uint32_t block[kMaxRank];
};

// A launch's parameters. It checks what the cubin was promised, so that a broken promise is an error, not a fault.
class Parameters : public ParameterValues {
 public:
  explicit Parameters(const char* kernel) : kernel_(kernel) {}

  void AddPointer(const char* name, const void* pointer, int multiple) {
    AddInteger<int64_t>(name, reinterpret_cast<int64_t>(pointer), multiple);
  }

  template <typename T>
  void AddInteger(const char* name, int64_t value, int multiple) {
    if (value % multiple || value != static_cast<T>(value)) ThrowUnfit(name, value);
    Add(static_cast<T>(value));
  }

  template <int kRank>
  void AddTensorMap(const TensorView<kRank>& view, const TensorMapFormat& format) {
    AddTensorMap(view.data, kRank, view.shape, view.strides, format);
  }

 private:
  void AddTensorMap(const void* data, int rank, const int64_t* shape, const int64_t* strides,
                    const TensorMapFormat& format);
  [[noreturn]] void ThrowUnfit(const char* name, int64_t value) const;

  const char* kernel_;
};

struct Grid {
  int64_t x, y = 1, z = 1;
};

struct Cubin {
  static constexpr int kMaxDevices = 64;

  const char* name;
  const unsigned char* image;
  int arch, last_arch, threads, shared_bytes;
  std::atomic<void*> functions[kMaxDevices] = {};  // loaded at the first launch on each device

  bool RunsOn(int gpu) const { return gpu >= arch && gpu <= last_arch; }
  void Launch(const Device& device, Grid grid, Parameters& parameters);
};

[[noreturn]] void ThrowNoCubin(const char* kernel, int arch);

}  // namespace pmo::gpu::triton
