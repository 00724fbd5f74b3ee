// Few rows times weight-only weights, in integers: one instruction multiplies two windows a lane, and no window is
// converted to a float. Each group of a row becomes 16-bit integers times a power of two. Where an outlier makes that
// too coarse for the values beside it, what the rounding left over is multiplied too.
#include <algorithm>
#include <cfloat>
#include <utility>

#include "kernels/formats/decoders.h"
#include "kernels/fused_moe/cpu/gemm/left_rows.h"

namespace pmo::PMO_ISA {
namespace {

using cpu::Product;

constexpr int kRowsAtOnce = 4;

// One group of one row. 64 products of 10 and 16 bits cannot overflow.
template <typename Decoder>
struct FixedGroup {
  int16_t factors[Decoder::Pairs()][2];  // in the order of the windows
  int32_t offset;                        // what subtracting the middle from every window adds to the sum
  float unit;                            // NaN if the group is not finite
};

// The unit whose rounding costs a row's typical value less than half of the layer's tolerance. Typical is the geometric
// mean of those that are not zero, which outliers hardly move. A float's bits serve as its logarithm.
float CoarsestUnit(cpu::Rows row, int64_t depth, DType layer) {
  Floats logarithms{}, counts{};
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Ints bits = BitCast<Ints>(Abs(LoadAt(row, k)));
    logarithms += ToFloats(bits >> 16);
    counts += bits > 0 ? Broadcast(1) : Floats{};
  }
  const float typical = BitCast<float>(static_cast<int>(Sum(logarithms) / (Sum(counts) + 1e-3f)) << 16);
  return std::max(typical * (layer == DType::kFloat16 ? 0x1p-8f : 0x1p-6f), FLT_MIN);
}

// Rounds a group to `integers` times the unit that it returns, and leaves the remainders in `values`.
float RoundGroup(LeftGroup& values, int32_t (&integers)[kGroupRows]) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr int kDoubling = 1 << 23, kInfinite = 255 * kDoubling;  // in a float's bits
  Ints exponents{};
  for (const Floats value : values) {
    const Ints exponent = BitCast<Ints>(value) & kInfinite;
    exponents = exponent > exponents ? exponent : exponents;
  }
  int largest = 15 * kDoubling;  // so that the unit is a normal number
  for (int lane = 0; lane < kLanes; ++lane) largest = exponents[lane] > largest ? exponents[lane] : largest;
  const float unit = BitCast<float>(largest - 14 * kDoubling), inverse = 1 / unit;
  for (int i = 0; i < kGroupVectors; ++i) {
    const Floats shifted = Min(values[i] * inverse, Broadcast(INT16_MAX)) + kRounder;
    StoreAs(integers + i * kLanes, BitCast<Ints>(BitCast<Words>(shifted) << 16) >> 16);
    values[i] -= (shifted - kRounder) * unit;
  }
  return largest == kInfinite ? __builtin_nanf("") : unit;
}

template <typename Decoder>
void FitToPairs(LeftGroup& group, bool permuted, FixedGroup<Decoder>& to) {
  int32_t integers[kGroupRows], sum = 0;
  to.unit = RoundGroup(group, integers);
  for (const int32_t integer : integers) sum += integer;
  to.offset = -Decoder::kMiddle * sum;
  constexpr int kHalves = 2 * Decoder::Pairs();
#pragma GCC unroll 70
  for (int i = 0; i < kHalves; ++i) {
    const int p = Decoder::Position(i / 2, i % 2);
    to.factors[i / 2][i % 2] = p < kGroupRows ? integers[permuted ? PermutedRow(p) : p] : 0;
  }
}

// Adds the products of `count` groups, from the one numbered `first`, to kRows rows of `to`.
template <typename Decoder, int kRows>
void AddGroups(const Product& product, int64_t first, int64_t count, const FixedGroup<Decoder>* groups, cpu::Rows to) {
  static_assert(Decoder::kSpans == 1 || !Decoder::kMiddle, "the offset is the whole group's");
  constexpr int kSpanPairs = Decoder::Pairs() / Decoder::kSpans;
  const cpu::Matrix& right = product.right;
  for (int64_t column = 0; column < product.width; column += kLanes) {
    const Decoder decoder(right.format, right.stored.data, right.depth, right.columns, product.first_column + column);
    Floats totals[kRows];
    for (int row = 0; row < kRows; ++row) totals[row] = Load(to.Row<float>(row) + column);
    for (int64_t i = 0; i < count; ++i) {
      const FixedGroup<Decoder>* const left = groups + i * kRowsAtOnce;
      decoder.Prefetch(first + i + right.depth / kGroupRows);
      Ints sums[kRows];
      for (int row = 0; row < kRows; ++row) sums[row] = Ints{} + left[row].offset;
      decoder.ForEachPair(first + i, [&](int pair, Halves windows) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const Words factors = Words{} + LoadAs<uint32_t>(left[row].factors[pair]);
          sums[row] = Unfused(sums[row] + MultiplyHalves(windows, factors));  // regrouped, they would spill
        }
        if ((pair + 1) % kSpanPairs) return;
        const Floats step = decoder.Step(first + i, pair / kSpanPairs);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          totals[row] = MultiplyAdd(ToFloats(std::exchange(sums[row], Ints{})) * left[row].unit, step, totals[row]);
        }
      });
    }
    for (int row = 0; row < kRows; ++row) Store(to.Row<float>(row) + column, totals[row]);
  }
}

template <typename Decoder>
void MultiplyRows(const Product& product, bool permuted) {
  for (int row = 0; row < product.rows; ++row) {
    std::memset(product.sums.Row<float>(row), 0, RoundUp(product.width, kLanes) * sizeof(float));
  }
  auto* const left = static_cast<FixedGroup<Decoder>(*)[kRowsAtOnce]>(product.workspace);
  constexpr int64_t kGroupsAtOnce = cpu::kProductWorkspaceBytes / sizeof(*left);
  const int64_t groups = product.right.depth / kGroupRows;
  for (int first_row = 0; first_row < product.rows; first_row += kRowsAtOnce) {
    const int rows = std::min(kRowsAtOnce, product.rows - first_row);
    for (int64_t first = 0; first < groups; first += kGroupsAtOnce) {
      const int64_t count = std::min(kGroupsAtOnce, groups - first);
      for (int row = 0; row < rows; ++row) {
        const cpu::Rows from = product.left.From(first_row + row);
        const float coarsest = CoarsestUnit(from, product.right.depth, product.right.stored.dtype);
        for (int64_t i = 0; i < count; ++i) {
          LeftGroup group;
          LoadGroup<Decoder>(from, first + i, group);
          FitToPairs(group, permuted, left[i][row]);
          while (left[i][row].unit > coarsest) {  // this much goes ahead alone, and the remainders take its place
            AddGroups<Decoder, 1>(product, first + i, 1, &left[i][row], product.sums.From(first_row + row));
            FitToPairs(group, permuted, left[i][row]);
          }
        }
      }
      VisitRows<kRowsAtOnce>(rows, [&](auto constant) {
        AddGroups<Decoder, decltype(constant)::value>(product, first, count, left[0], product.sums.From(first_row));
      });
    }
  }
}

}  // namespace

void MultiplyFixedPoint(const Product& product) {
  VisitDecoder(product.right.format, product.right.stored.data, [&](auto tag, bool permuted) {
    using Decoder = typename decltype(tag)::Type;
    if constexpr (Decoder::Pairs() > 0) {
      MultiplyRows<Decoder>(product, permuted);
    } else {
      product.rows <= cpu::kFewRows ? MultiplyFewRows(product) : Multiply(product);
    }
  });
}

}  // namespace pmo::PMO_ISA
