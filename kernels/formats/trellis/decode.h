#pragma once

#include <utility>

#include "kernels/formats/signed_pairs.h"
#include "kernels/formats/trellis/levels.h"

namespace pmo::PMO_ISA::trellis {

constexpr bool Decodes(FormatRow row) {
  return (row.words == 4 || row.words == 5 || row.words == 6 || row.words == 8) && !row.tail_bytes &&
         row.rotation == kGroupRows && row.window_bits > 0 && row.window_bits <= 16;
}

constexpr int kPairs = kGroupRows / 2;
constexpr int Sign(int row) { return kTrellisSigns >> row & 1 ? -1 : 1; }

// The stages of a Hadamard transform that lie between vectors. Depth first, so that most stay in registers.
template <int kCount, typename Vector>
PMO_INLINE void TransformVectors(Vector* vectors) {
  constexpr int kHalf = kCount / 2;
  if constexpr (kHalf > 1) TransformVectors<kHalf>(vectors), TransformVectors<kHalf>(vectors + kHalf);
#pragma GCC unroll 16
  for (int i = 0; i < kHalf; ++i) {
    const Vector first = vectors[i], second = vectors[i + kHalf];
    vectors[i] = first + second, vectors[i + kHalf] = first - second;
  }
}

// Those that lie between the lanes of one.
template <int kSpan = 1, size_t... kLane>
PMO_INLINE Floats TransformLanes(Floats values, std::index_sequence<kLane...> lanes) {
  const Floats signs{(kLane & kSpan ? -1.f : 1.f)...};
  values = MultiplyAdd(values, signs, __builtin_shufflevector(values, values, (kLane ^ kSpan)...));
  if constexpr (2 * kSpan < kLanes) return TransformLanes<2 * kSpan>(values, lanes);
  return values;
}

// One class serves every width, since each makes the unrolled products longer to compile.
class Decoder : public SignedPairs<Decoder, 1>, public Records<kAnyWords> {
 public:
  PMO_INLINE Decoder(Format format, const void* expert, int64_t rows, int64_t columns, int64_t column)
      : Records(expert, {format, rows, columns}, column),
        window_bits_(RowOf(format).window_bits),
        multiplier_(RowOf(format).multiplier),
        scale_(Load(column_values_)) {}

  static void Rotate(LeftGroup& left) {
#pragma GCC unroll 16
    for (int i = 0; i < kGroupVectors; ++i) {
      const Words negated = Words{} + static_cast<uint32_t>(kTrellisSigns >> i * kLanes);
      const Floats flipped = BitCast<Floats>(BitCast<Words>(left[i] / 8) ^ negated >> LaneNumbers() << 31);
      left[i] = TransformLanes(flipped, std::make_index_sequence<kLanes>());
    }
    TransformVectors<kGroupVectors>(left);
  }

  PMO_INLINE Floats Step(int64_t group, int) const { return ToFloats(Gain(group)) * scale_; }

  template <typename Body>
  PMO_INLINE void ForEachPair(int64_t group, Body&& body) const {
    Shorts levels[kPairs];
    Unpack(group, levels);
#pragma GCC unroll 32
    for (int pair = 0; pair < kPairs; ++pair) body(pair, BitCast<Halves>(levels[pair]));
  }

  // Sums of levels fit 16 bits. The transform's last stage is within a pair, and takes in the gain and the signs.
  template <typename Body>
  PMO_INLINE void ForEachWeight(int64_t group, Body&& body) const {
    Shorts sums[kPairs];
    Unpack(group, sums);
    TransformVectors<kPairs>(sums);
    const Words gain = BitCast<Words>(Gain(group));
    const Floats scale = scale_ / 8;
#pragma GCC unroll 64
    for (int row = 0; row < kGroupRows; ++row) {
      const Words first = Sign(row) > 0 ? gain : -gain, second = row % 2 ? -first : first;
      body(row, ToFloats(MultiplyHalves(BitCast<Halves>(sums[row / 2]), (first & 0xffff) | second << 16)) * scale);
    }
  }

 private:
  PMO_INLINE Ints Gain(int64_t group) const {
    const Ints top = BitCast<Ints>(Word(group, 0) >> 24);
    Ints gain = Ints{} + TrellisGain(0);
#pragma GCC unroll 8
    for (int zeros = 1; zeros < kTrellisGains; ++zeros) gain = top < 256 >> zeros ? TrellisGain(zeros) : gain;
    return gain;
  }

  PMO_INLINE void Unpack(int64_t group, Shorts (&levels)[kPairs]) const {
    if (WordCount() == 4) return UnpackWords<4>(group, levels);
    if (WordCount() == 5) return UnpackWords<5>(group, levels);
    WordCount() == 6 ? UnpackWords<6>(group, levels) : UnpackWords<8>(group, levels);
  }

  template <int kWords>
  __attribute__((noinline)) void UnpackWords(int64_t group, Shorts* __restrict levels) const {
    Words words[kWords];
#pragma GCC unroll 8
    for (int i = 0; i < kWords; ++i) words[i] = Word(group, i);
#pragma GCC unroll 32
    for (int pair = 0; pair < kPairs; ++pair) {
      const int word = pair * kWords / 32, bit = pair * kWords % 32;
      const Words straddling = words[word] << 16 | words[(word + 1) % kWords] >> 16;
      const Words leading = bit <= 16 ? words[word] << bit : straddling << (bit - 16);
      levels[pair] = LevelsOf((leading >> (32 - window_bits_)) * multiplier_);
    }
  }

  int window_bits_;
  uint32_t multiplier_;
  Floats scale_;
};

template <Format, typename Body>
PMO_INLINE void Visit(const void*, Body&& body) {
  body(Tag<Decoder>{}, false);
}

}  // namespace pmo::PMO_ISA::trellis
