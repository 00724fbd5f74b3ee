// Stands in for what the GPU's host code needs of the CUDA runtime and of .cu files. driver.py is the other side.
#include "kernels/common/gpu/driver.h"
#include "kernels/common/gpu/launch.h"
#include "kernels/fused_moe/block.h"
#include "kernels/pairs/sort.h"

namespace pmo::gpu {
namespace {

GpuProperties properties;
void* (*find_in_driver)(const char*);
constexpr intptr_t kSort = -1, kMark = -2;  // functions that driver.py knows

template <typename... Values>
void SubmitOwn(intptr_t function, const Device& device, Values... values) {
  ParameterValues parameters;
  (parameters.Add<int64_t>(int64_t(values)), ...);
  Submit({"a stand-in", reinterpret_cast<void*>(function), {1}, {1}}, parameters, device);
}

}  // namespace

const GpuProperties& PropertiesOf(const Device&) { return properties; }

void* FindInDriver(const char* name) { return find_in_driver(name); }

SortedPairs SortByExpert(const void* ids, bool wide_ids, int pairs, int experts, int tile_rows, const Device& device,
                         void* scratch) {
  const SortedPairs out =
      LayOutSort(scratch ? scratch : device.allocate(SortBytes(pairs, experts, tile_rows)), pairs, experts, tile_rows);
  SubmitOwn(kSort, device, ids, wide_ids, pairs, experts, tile_rows, out.max_tiles, out.order, out.rows, out.row_starts,
            out.tile_starts, out.tiles);
  return out;
}

PMO_EXPORT const MoeKernels* open_gpu(int arch, int multiprocessors, void* (*driver)(const char*)) {
  static const MoeKernels kernels{FusedMoe, FusedMoeGrad, Logits, LogitsGrad};
  properties = {arch, multiprocessors}, find_in_driver = driver;
  return &kernels;
}

// Follows a script. A digit launches a mark on that stream, round brackets are LaunchTogether, square ones Aside,
// `j` is JoinAside and `w` other work.
PMO_EXPORT const char* follow(const char* script, void (*work)()) {
  for (; *script && *script != ')' && *script != ']'; ++script) {
    if (*script == '(') {
      LaunchTogether([&] { script = follow(script + 1, work); });
    } else if (*script == '[') {
      Aside([&] { script = follow(script + 1, work); });
    } else if (*script == 'j') {
      JoinAside();
    } else if (*script == 'w') {
      AfterHeldLaunches(GpuStream());
      work();
    } else {
      SubmitOwn(kMark, {GpuStream(reinterpret_cast<void*>(*script - '0'))}, script);
    }
  }
  return script;
}

}  // namespace pmo::gpu
