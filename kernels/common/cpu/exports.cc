// What Python reads from the library directly, through ctypes.
#include <stdexcept>

#include "kernels/common/base/dtype.h"
#include "kernels/common/cpu/isa.h"
#include "kernels/common/cpu/threads.h"

// 0 if the setting is invalid: an exception cannot cross into ctypes.
PMO_EXPORT int pmo_thread_count() {
  try {
    return pmo::ThreadCount();
  } catch (const std::invalid_argument&) {
    return 0;
  }
}

// An Isa, or one more than the last for AMX. -1 if the setting is invalid.
PMO_EXPORT int pmo_best_isa() {
  try {
    return static_cast<int>(pmo::BestIsa()) + pmo::HasAmx();
  } catch (const std::invalid_argument&) {
    return -1;
  }
}
