#include "kernels/common/base/errors.h"

#include <cstring>
#include <typeinfo>

// With CUDA, Paddle 2's header would pull in cuDNN and NCCL, which a build machine need not have.
#undef PADDLE_WITH_CUDA
#if PMO_PADDLE_MAJOR == 2
#include "paddle/phi/core/enforce.h"
using phi::enforce::EnforceNotMet;
#else
#include "paddle/common/enforce.h"
using common::enforce::EnforceNotMet;
#endif

namespace pmo {

void RethrowForPaddle() {
  try {
    throw;
  } catch (const EnforceNotMet&) {
    throw;
  } catch (const std::invalid_argument& error) {
    PADDLE_THROW(common::errors::InvalidArgument("%s", error.what()));
  } catch (const std::bad_alloc& error) {
    PADDLE_THROW(common::errors::ResourceExhausted("out of memory: %s", error.what()));
  } catch (const std::exception& error) {
    // What Paddle's GPU allocators throw. Paddle 2 ships no header for it.
    if (std::strstr(typeid(error).name(), "BadAlloc"))
      PADDLE_THROW(common::errors::ResourceExhausted("%s", error.what()));
    PADDLE_THROW(common::errors::PreconditionNotMet("%s", error.what()));
  }
}

}  // namespace pmo
