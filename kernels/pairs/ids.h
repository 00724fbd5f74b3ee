// Reading expert ids, which are int32 or int64.
#pragma once

#include "kernels/common/base/dtype.h"

namespace pmo {

// The pair's id, or -1 if that is outside [0, experts).
PMO_HOST_DEVICE int ExpertAt(const void* ids, bool wide_ids, int64_t pair, int experts) {
  const int64_t id = wide_ids ? static_cast<const int64_t*>(ids)[pair] : static_cast<const int32_t*>(ids)[pair];
  return id >= 0 && id < experts ? id : -1;
}

}  // namespace pmo
