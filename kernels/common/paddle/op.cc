// With CUDA, Paddle 2's dense_tensor.h would pull in cuBLAS and cuDNN, which a build machine need not have.
#undef PADDLE_WITH_CUDA
#define PADDLE_WITH_CUSTOM_KERNEL  // leaves out a part of that header which Paddle does not ship
#include "kernels/common/paddle/op.h"

#include "kernels/common/cpu/huge_pages.h"
#include "kernels/common/paddle/poison.h"
#include "paddle/phi/common/memory_utils.h"

#if PMO_PADDLE_MAJOR == 2
#include <algorithm>

#include "paddle/phi/core/dense_tensor.h"
#endif

namespace pmo {

bool IsFloat8E4m3([[maybe_unused]] paddle::DataType dtype) {
#if PMO_PADDLE_MAJOR == 2
  return false;
#else
  return dtype == paddle::DataType::FLOAT8_E4M3FN;
#endif
}

bool IsContiguous(const Tensor& dense) {
#if PMO_PADDLE_MAJOR == 2
  return static_cast<const phi::DenseTensor&>(*dense.impl()).meta().is_contiguous();
#else
  return dense.is_contiguous();
#endif
}

Tensor NewOutput(const Shape& shape, paddle::DataType dtype, const paddle::Place& place) {
#if PMO_PADDLE_MAJOR == 2
  // Paddle 2 refuses an output that has no memory behind it.
  if (std::count(shape.begin(), shape.end(), 0)) {
    const Tensor output = paddle::empty({1}, dtype, place);
    static_cast<phi::DenseTensor&>(*output.impl()).Resize(common::make_ddim(shape));
    return output;
  }
#endif
  const Tensor output = paddle::empty(shape, dtype, place);
  if (output.is_cpu()) ExpectToFill(Data(output), output.numel() * phi::SizeOf(dtype));
  PoisonOutput(output);
  return output;
}

std::function<void*(int64_t)> ScratchOn(const paddle::Place& place, void* stream) {
  return [place, stream, kept = std::vector<std::shared_ptr<phi::Allocation>>()](int64_t bytes) mutable -> void* {
    if (bytes == 0) return nullptr;
    // Scratch is freed while its kernels still run, so only the same stream may have it next. paddle::empty would
    // take it from the default stream's pool, whichever stream is current.
    const phi::Stream owner(reinterpret_cast<phi::StreamId>(stream));
    kept.emplace_back(stream ? phi::memory_utils::Alloc(phi::GPUPlace(place.GetDeviceId()), bytes, owner)
                             : phi::memory_utils::Alloc(place, bytes));
    PoisonScratch(kept.back()->ptr(), bytes, place, GpuStream(stream));
    return kept.back()->ptr();
  };
}

}  // namespace pmo
