#include "kernels/common/paddle/poison.h"

#include <atomic>
#include <cstring>

#ifdef PADDLE_WITH_CUDA
#include "kernels/common/gpu/runtime.h"
#endif

namespace pmo {
namespace {

std::atomic<int> poison{-1};
std::atomic<int64_t> scratch_bytes{0};

void Fill(void* data, int64_t bytes, const paddle::Place& place, [[maybe_unused]] GpuStream stream) {
  if (place.GetType() == phi::AllocationType::CPU) std::memset(data, poison, bytes);
#ifdef PADDLE_WITH_CUDA
  if (place.GetType() == phi::AllocationType::GPU) gpu::FillBytes(data, poison, bytes, {stream});
#endif
}

}  // namespace

void PoisonOutput(const Tensor& output) {
  if (poison < 0 || !Present(output)) return;
  Fill(Data(output), output.numel() * phi::SizeOf(output.dtype()), output.place(), DeviceOf(output, "a result").stream);
}

void PoisonScratch(void* data, int64_t bytes, const paddle::Place& place, GpuStream stream) {
  if (poison < 0) return;
  Fill(data, bytes, place, stream);
  scratch_bytes += bytes;
}

}  // namespace pmo

int64_t pmo_poison(int byte) {
  pmo::poison = byte;
  return pmo::scratch_bytes.exchange(0);
}
