// Three passes over a column: the size of super_scale, from a model of each group's error; its sign and the code
// map, by trial; then each L, by trying those near the model's best.
#include "kernels/quantize/columns.h"

namespace pmo::PMO_ISA {
namespace {

template <typename Codes>
void Encode(const QuantizeArgs& args, int64_t first, const Tuning& tuning) {
  const int64_t groups = args.rows / kGroupRows;
  const Floats size = SuperScaleSize(LargestStep(args, first, tuning), args.dtype, tuning, Codes::kBits);
  Floats weights[kGroupRows];

  // No set of codes is symmetric, so a negative super_scale offers a second set at no cost in bits.
  Floats super_scale = size, least_error = Broadcast(__builtin_inff());
  Ints best_map{};
  for (int map = 0; map < Codes::kMaps; ++map) {
    const Codes codes(Ints{} + map);
    for (int negative = 0; negative < 2; ++negative) {
      const Floats scale = negative ? -size : size;
      Floats error{};
      for (int64_t group = 0; group < groups; ++group) {
        LoadGroup(args, group, first, weights);
        error += Group(weights, scale, tuning).LikelyError(codes);
      }
      super_scale = error < least_error ? scale : super_scale;
      best_map = error < least_error ? Ints{} + map : best_map;
      least_error = Min(least_error, error);
    }
  }
  StoreColumnValues(args, first, super_scale, best_map);

  const Codes codes(best_map);
  for (int64_t group = 0; group < groups; ++group) {
    Ints words[kGroupRows];
    LoadGroup(args, group, first, weights);
    StoreGroup(args, group, first, Group(weights, super_scale, tuning).Encode(codes, words), words);
  }
}

}  // namespace

int EncoderColumns() { return kLanes; }

void EncodeColumns(const QuantizeArgs& args, int64_t first) {
  if (args.format == Format::kWint2) return Encode<ByteSearch>(args, first, kWint2);
  if (args.format == Format::kWint2_5) return Encode<Wint2_5Search>(args, first, kWint2_5);
  Encode<Wint2_75Search>(args, first, kWint2_75);
}

}  // namespace pmo::PMO_ISA
