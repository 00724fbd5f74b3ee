// Kernels throw standard exceptions; Paddle aborts on those, so ops translate them with Guarded.
#pragma once

#include <sstream>
#include <stdexcept>

namespace pmo {

// Raises ValueError in Python, with the parts joined, unless the condition holds.
template <typename... Parts>
void Require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Call in a catch block: throws the exception in flight again as one that Paddle hands to Python.
[[noreturn]] void RethrowForPaddle();

template <typename Body>
auto Guarded(Body&& body) {
  try {
    return body();
  } catch (...) {
    RethrowForPaddle();
  }
}

}  // namespace pmo
