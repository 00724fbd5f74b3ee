// The system clears each new page at its first use, which for a large buffer can take longer than the arithmetic.
#pragma once

#include "kernels/common/base/dtype.h"

namespace pmo {

// Asks for huge pages under a large buffer that is about to be filled.
void ExpectToFill(void* data, int64_t bytes);

// Brings in the whole huge pages of such a buffer now, each on one thread: threads that first write to the same one
// would each clear a page, and all but one would be thrown away. Spoils the buffer's contents.
void FaultIn(void* data, int64_t bytes);

}  // namespace pmo

// For tests.
PMO_EXPORT void pmo_fault_in(void* data, int64_t bytes);
