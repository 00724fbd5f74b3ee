// Makes the left operand of an 8-bit product. Its depth is a multiple of 64, so rows have no ragged end.
#include "kernels/formats/decoders.h"
#include "kernels/fused_moe/cpu/gemm/eight_bit.h"

namespace pmo::PMO_ISA {
namespace {

using cpu::LevelRow;

constexpr uint32_t kInfinityBits = 0x7f800000;

// Stores levels_at(k) for each vector of the row. A scale that is not finite becomes NaN.
template <typename LevelsAt>
PMO_INLINE void StoreLevels(const LevelRow to, float scale, LevelsAt levels_at) {
  Ints sums{};
  for (int64_t k = 0; k < to.depth; k += kLanes) {
    const Floats levels = levels_at(k);
    if (to.bytes) {
      sums += Truncate(levels);
      StoreAs(to.levels.Row<int8_t>(0) + k, __builtin_convertvector(Truncate(levels), Bytes));
    } else if (to.levels.dtype == DType::kFloat32) {
      Store(to.levels.Row<float>(0) + k, levels);
    } else {
      StoreAs(to.levels.Row<BFloat16>(0) + k, __builtin_convertvector(BitCast<Words>(levels) >> 16, HalfWords));
    }
  }
  *to.scale = {__builtin_isfinite(scale) ? scale : __builtin_nanf(""), 0};
  for (int lane = 0; lane < kLanes; ++lane) to.scale->level_sum += sums[lane];
}

template <typename Level, typename T>
void Quantize(const T* from, const float* factors, const LevelRow& to) {
  const auto values_at = [=](int64_t k) { return factors ? Load(from + k) * Load(factors + k) : Load(from + k); };
  Words largest{};  // as bits, where NaN is larger than any number
  for (int64_t k = 0; k < to.depth; k += kLanes) {
    const Words bits = BitCast<Words>(Abs(values_at(k)));
    largest = bits > largest ? bits : largest;
  }
  uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = largest[lane] > bits ? largest[lane] : bits;
  const float scale = BitCast<float>(bits) / Level::kLargest;
  if (scale == 0 || bits >= kInfinityBits) return StoreLevels(to, scale, [](int64_t) { return Floats{}; });
  StoreLevels(to, scale, [=](int64_t k) { return NearestLevel<Level>(values_at(k) / scale); });
}

bool HasNan(const Int8*, int64_t) { return false; }

bool HasNan(const Fp8* levels, int64_t count) {
  uint8_t carries = 0;
  for (int64_t i = 0; i < count; ++i) carries |= (levels[i].bits & 0x7f) + 1;
  return carries & 0x80;
}

}  // namespace

void QuantizeRow(cpu::Rows from, const float* factors, const LevelRow& to) {
  VisitLevel(to.format, [&](auto level) {
    VisitFloat(from.dtype, [&](auto type) { Quantize<decltype(level)>(from.Row<decltype(type)>(0), factors, to); });
  });
}

void CopyLevels(const void* from, float scale, const LevelRow& to) {
  VisitLevel(to.format, [&](auto level) {
    using Level = decltype(level);
    if (HasNan(static_cast<const Level*>(from), to.depth)) scale = __builtin_nanf("");
    StoreLevels(to, scale, [=](int64_t k) { return Load(static_cast<const Level*>(from) + k) * Level::kLoadedUnit; });
  });
}

}  // namespace pmo::PMO_ISA
