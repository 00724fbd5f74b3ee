// With CUDA, Paddle 2's dense_tensor.h would pull in cuBLAS and cuDNN, which a build machine need not have.
#undef PADDLE_WITH_CUDA
#define PADDLE_WITH_CUSTOM_KERNEL  // leaves out a part of that header which Paddle does not ship
#include "kernels/common/paddle_op.h"

#include "kernels/common/huge_pages.h"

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
  return output;
}

}  // namespace pmo
