// A trellis code as the searches of the CPU and the GPU see it.
//
// A step appends W bits to a stream, which completes a window and so a pair of weights. A path's state is the part of
// its last window that the next one shares. The stream is cyclic, so it must end in the state that it starts from: the
// seam.
#pragma once

#include "kernels/common/base/dtype.h"
#include "kernels/formats/table.h"

namespace pmo::trellis {

constexpr int kSteps = kGroupRows / 2;
constexpr int kSeamSteps = 12;  // on each side of the seam, in the pass that chooses it
constexpr int kPaths = 16;      // of the beam: one for each value of a step's last four bits

// Levels and targets are pairs of int16, in sixteenths. Squared distances of whole levels then leave a cost's low byte
// free to say where it came from, so that one minimum keeps both.
constexpr int16_t kUnit = 16, kLargestTarget = 1023 * kUnit;
constexpr uint32_t kTagMask = kUnit * kUnit - 1;
constexpr uint32_t kWidestLead = 1 << 30;  // of one path over another; keeps costs within 32 bits
constexpr float kFeedbackOne = 32768;      // feedback's shares are int16 too

// The states from `first` to `last`.
struct States {
  uint32_t first, last;
};

template <Format kFormat>
struct Code {
  static constexpr int kStepBits = RowOf(kFormat).words, kWindowBits = RowOf(kFormat).window_bits;
  static constexpr int kStateBits = kWindowBits - kStepBits;
  static constexpr int kBranches = 1 << kStepBits, kStates = 1 << kStateBits, kWindows = 1 << kWindowBits;
  static constexpr uint32_t kMultiplier = RowOf(kFormat).multiplier;
  static_assert(kStateBits >= kTrellisGains - 1, "the seam must fix the gain");

  // Costs to go are measured between pairs of int8, which are coarser: their squares' unit is 2^kCoarseShift.
  static constexpr int kCoarseShift = kStepBits < 6 ? 13 : 12;
  static constexpr float kCoarseUnit = kStepBits < 6 ? 90.51f : 64;

  // Both levels of a window.
  static PMO_HOST_DEVICE constexpr uint32_t Levels(uint32_t window) {
    uint32_t pair = 0;
    for (int shift = 0; shift < 32; shift += 16) {
      const int half = (window * kMultiplier >> shift) & kTrellisLevelMask, u = half >> 4 & 255;
      const int size = kUnit * (u < 128 ? u : u < 192 ? 2 * u - 128 : 4 * u - 512);
      pair |= uint32_t{static_cast<uint16_t>(half >> 15 ? -size : size)} << shift;
    }
    return pair;
  }

  static PMO_HOST_DEVICE constexpr uint16_t Coarse(uint32_t pair) {
    uint16_t bytes = 0;
    for (int i = 0; i < 2; ++i) {
      const int value = static_cast<int>(static_cast<int16_t>(pair >> 16 * i) * (1 / kCoarseUnit) + 1024.5f) - 1024;
      bytes |= static_cast<uint8_t>(value < -127 ? -127 : value > 127 ? 127 : value) << 8 * i;
    }
    return bytes;
  }

  // The seams whose leading zeros stand for the same gain as `zeros`, which is the fewest that do.
  static PMO_HOST_DEVICE constexpr States SeamsOf(int zeros) {
    int end = zeros;
    while (end < kTrellisGains && TrellisGain(end) == TrellisGain(zeros)) ++end;
    return {end == kTrellisGains ? 0u : kStates >> end, (kStates >> zeros) - 1u};
  }

  // A word of the stream, from the first W bits of each window.
  static PMO_HOST_DEVICE constexpr uint32_t Word(const uint32_t* windows, int word) {
    uint64_t bits = 0;
    const int end = CeilDiv(32 * (word + 1), kStepBits);
    for (int step = 32 * word / kStepBits; step < end; ++step) bits = bits << kStepBits | windows[step] >> kStateBits;
    return bits >> (end * kStepBits - 32 * (word + 1));
  }

  static PMO_HOST_DEVICE constexpr uint32_t Window(const uint32_t* words, int step) {
    const int word = step * kStepBits / 32, bit = step * kStepBits % 32;
    return (uint64_t{words[word]} << 32 | words[(word + 1) % kStepBits]) << bit >> (64 - kWindowBits);
  }
};

template <typename Body>
void VisitTrellis(Format format, Body body) {
  if (format == Format::kTrellis2) return body(Code<Format::kTrellis2>());
  if (format == Format::kTrellis2_5) return body(Code<Format::kTrellis2_5>());
  if (format == Format::kTrellis3) return body(Code<Format::kTrellis3>());
  body(Code<Format::kTrellis4>());
}

}  // namespace pmo::trellis
