// Layout 1 of a quantised [E, K, N] weight: one uint8 tensor [E, expert_bytes], the same on every device.
// paddle_moe_ops/formats writes it and docs/formats.md describes it.
//
// A column is cut into groups of 64 rows, and 32 neighbouring columns make a strip; the last strip is padded with
// zero bytes. A group's public bytes, in order, are read as little-endian 32-bit words. Record strip * groups + group
// is one group of one strip. Kernels read four at a time, so zero records follow until the last strip's would be a
// multiple of 4, and then until all are. One expert holds:
//
//   header   QuantizedHeader, padded to 128 bytes
//   words    uint32 [records / 4][words per group][8][4 records][4 columns]
//   tails    [records][tail bytes], padded to a multiple of 128 bytes
//   columns  float32 [column floats][strips * 32]
//
// The tensor cores want a warp's lanes to be 8 sets of columns by 4 groups, so each lane reads the next 16 bytes.
// The __init__.py of each format's folder says what its words, tails and columns hold.
#pragma once

#include <cstdint>

#include "kernels/formats/table.h"

namespace pmo {

constexpr int kBundleRecords = 4;
constexpr int kHeaderBytes = 128;

// Whether the other operand of a product is quantised to 8 bits too.
PMO_HOST_DEVICE constexpr bool IsEightBit(Format format) { return RowOf(format).operand != Operand8::kNone; }

// The cheapest arithmetic that gives all 256 wint2 codes of every column of an expert exactly.
enum class CodeKind : int32_t {
  kInteger = 0,  // code_scale and code_zp are integers, and every code is in [0, 65535]
  kFloat = 1,    // |code_scale| is 0 or in [2^-60, 2^13], |code_zp| is 0 or at least 2^-60, every |code| < 2^20,
                 // and no byte * code_scale + code_zp is the float just below 0.5, which adding 0.5 rounds up to 1
  kAny = 2,      // every |code| < 2^31
};

// Everything that a state_dict can change without changing the tensor's shape lives here, not in op attributes.
struct QuantizedHeader {
  int32_t layout;  // kLayoutVersion
  Format format;
  int32_t rows;              // K
  int32_t columns;           // N
  int32_t permuted;          // wint2's k_order; the same for all experts
  CodeKind code_kind;        // wint2 only
  int32_t super_scale_type;  // the DType that to_packed gives back
  int32_t group_size;        // the rows that share a public scale, or 0 for a whole column
  int32_t zero_points;       // 1 if to_packed gives back those in the tails
};

struct QuantizedLayout {
  int64_t strips, groups, records;
  int words_per_group, tail_bytes;
  int64_t words_offset, tails_offset, columns_offset, expert_bytes;  // in bytes, from the start of an expert

  PMO_HOST_DEVICE constexpr QuantizedLayout(Format format, int64_t rows, int64_t columns)
      : strips(CeilDiv(columns, kStripColumns)),
        groups(rows / kGroupRows),
        records(IsEightBit(format) ? strips * groups
                                   : RoundUp(strips * groups + (-groups & (kBundleRecords - 1)), kBundleRecords)),
        words_per_group(RowOf(format).words),
        tail_bytes(RowOf(format).tail_bytes),
        words_offset(kHeaderBytes),
        tails_offset(words_offset + records * words_per_group * kStripColumns * 4),
        columns_offset(tails_offset + RoundUp(records * tail_bytes, 128)),
        expert_bytes(columns_offset + RowOf(format).column_floats * strips * kStripColumns * 4) {}
};

// The row that position p of a wint2 group holds when k_order is "permuted".
constexpr int PermutedRow(int p) { return 8 * (p % 16 / 2) + 2 * (p / 16) + p % 2; }

}  // namespace pmo
