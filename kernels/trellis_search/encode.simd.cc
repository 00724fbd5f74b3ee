// A lane is a column. Its groups are searched in the order of their rows, and each aims to cancel the error of those
// before it as far as the metric sees it.
#include "kernels/quantize/carry.h"
#include "kernels/trellis_search/beam.h"
#include "kernels/trellis_search/scales.h"
#include "kernels/trellis_search/trellis_search.h"

namespace pmo::PMO_ISA {
namespace {

using Group = Floats[kGroupRows];

// Orthonormal, and so its own inverse.
void Hadamard(Floats* rows) {
  for (int span = 1; span < kGroupRows; span *= 2) {
    for (int i = 0; i < kGroupRows; i = (i + span + 1) & ~span) {
      const Floats sum = rows[i] + rows[i + span];
      rows[i + span] = rows[i] - rows[i + span], rows[i] = sum;
    }
  }
  for (int i = 0; i < kGroupRows; ++i) rows[i] *= 0.125f;
}

// In units of each column's peak, which it returns, so that no square overflows.
Floats LoadRotated(const TrellisArgs& args, int64_t first, Floats* rows) {
  Floats peak = Broadcast(FLT_MIN);
  VisitFloat(args.dtype, [&](auto element) {
    const auto* from = static_cast<const decltype(element)*>(args.weights) + first;
    for (int64_t i = 0; i < args.rows; ++i) {
      rows[i] = Load(from + i * args.columns, args.columns - first);
      peak = Max(peak, Abs(rows[i]));
    }
  });
  for (int64_t i = 0; i < args.rows; ++i) rows[i] /= kTrellisSigns >> i % kGroupRows & 1 ? -peak : peak;
  for (int64_t i = 0; i < args.rows; i += kGroupRows) Hadamard(rows + i);
  return peak;
}

Floats Dot(const Floats* a, const Floats* b) {
  Floats sum{};
  for (int i = 0; i < kGroupRows; ++i) sum += a[i] * b[i];
  return sum;
}

template <typename Code>
Floats ChooseSuited(const Floats* squares, int64_t groups) {
  Floats largest{}, best{}, least_error = Broadcast(FLT_MAX);
  for (int64_t group = 0; group < groups; ++group) largest = Max(largest, squares[group]);
  for (int trial = 0; trial < Scales<Code>::kTrials; ++trial) {
    const Floats suited = Scales<Code>::Trial(largest, trial);
    Floats error{}, zeros;
    for (int64_t group = 0; group < groups; ++group) error += Scales<Code>::Error(squares[group], suited, zeros);
    best = error < least_error ? suited : best;
    least_error = Min(least_error, error);
  }
  return best;
}

// Moves a group's weights to where they would cancel the errors of the rows before it.
void Correct(const float* strip, const Floats* errors, int64_t first_row, Floats* weights, GroupFeedback& feedback) {
  const float* const own = strip + first_row * kGroupRows;
  Group shifts;
  CarryErrors(strip, errors, first_row, shifts);
  for (int i = 0; i < kGroupRows; ++i) {
    weights[i] += shifts[i];
    for (int j = i + 1; j < kGroupRows; ++j) shifts[j] -= own[i * kGroupRows + j] * shifts[i];
    for (int j = 0; j < kGroupRows; ++j) feedback[i][j] = FeedbackShare(own[i * kGroupRows + j]);
  }
}

template <typename Code>
void Encode(const TrellisArgs& args, int64_t first, Floats* rows) {
  const int64_t groups = args.rows / kGroupRows, lanes = args.columns - first < kLanes ? args.columns - first : kLanes;
  Floats* const squares = rows + args.rows;
  const Floats peak = LoadRotated(args, first, rows);
  for (int64_t i = 0; i < args.rows; i += kGroupRows) squares[i / kGroupRows] = Dot(rows + i, rows + i) / kGroupRows;
  const Floats suited = ChooseSuited<Code>(squares, groups);
  Floats scale{}, agreement{}, energy{}, decoded_peak{};
  for (int lane = 0; lane < kLanes; ++lane) scale[lane] = Scales<Code>::Scale(suited[lane]);

  static const Codebook<Code> codebook;
  Beam<Code> beam(codebook);
  for (int64_t group = 0; group < groups; ++group) {
    Floats* const weights = rows + group * kGroupRows;  // their errors take their place
    Group wanted, levels = {};
    GroupFeedback feedback;
    std::memcpy(wanted, weights, sizeof(wanted));
    if (args.metric) Correct(args.metric + group * args.rows * kGroupRows, rows, group * kGroupRows, wanted, feedback);
    Floats all_zeros;
    Scales<Code>::Error(Dot(wanted, wanted) / kGroupRows, suited, all_zeros);

    for (int lane = 0; lane < lanes; ++lane) {
      uint32_t words[Code::kStepBits] = {};
      if (const int zeros = all_zeros[lane]; zeros != kSilent) {
        const float gain = TrellisGain(zeros), inverse = kUnit / (gain * scale[lane]);
        uint32_t targets[kSteps];
        for (int i = 0; i < kSteps; ++i) {
          targets[i] = TargetPair(wanted[2 * i][lane] * inverse, wanted[2 * i + 1][lane] * inverse);
        }
        beam.Search(targets, args.metric ? &feedback : nullptr, Code::SeamsOf(zeros), words);
        for (int i = 0; i < kGroupRows; ++i) {
          levels[i][lane] =
              gain / kUnit * static_cast<int16_t>(codebook.levels[Code::Window(words, i / 2)] >> i % 2 * 16);
        }
      }
      for (int word = 0; word < Code::kStepBits; ++word) {
        args.words[(group * Code::kStepBits + word) * args.columns + first + lane] = words[word];
      }
    }

    agreement += Dot(weights, levels), energy += Dot(levels, levels);
    for (int i = 0; i < kGroupRows; ++i) weights[i] -= levels[i] * scale;
    Hadamard(levels);
    for (const Floats& level : levels) decoded_peak = Max(decoded_peak, Abs(level));
  }
  for (int lane = 0; lane < lanes; ++lane) {
    const float fitted = args.metric ? scale[lane] : agreement[lane] / energy[lane];
    args.scales[first + lane] = StoredScale(fitted * peak[lane], decoded_peak[lane], args.dtype);
  }
}

}  // namespace

int TrellisColumns() { return kLanes; }

void EncodeTrellisColumns(const TrellisArgs& args, int64_t first, void* scratch) {
  VisitTrellis(args.format, [&](auto code) { Encode<decltype(code)>(args, first, static_cast<Floats*>(scratch)); });
}

}  // namespace pmo::PMO_ISA
