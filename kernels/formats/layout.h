// Layout 1 of a quantised [E, K, N] weight: one uint8 tensor [E, expert_bytes], the same on every device.
// paddle_moe_ops/quant writes it and docs/formats.md describes it.
//
// A column is cut into groups of 64 rows, and 32 neighbouring columns make a strip; the last strip is padded with
// zero bytes. A group's public bytes, in order, are read as little-endian 32-bit words. Record strip * groups + group
// is one group of one strip. Kernels read four at a time, so zero records follow until the last strip's would be a
// multiple of 4, and then until all are. One expert holds:
//
//   header   QuantizedHeader, padded to 128 bytes
//   words    uint32 [records / 4][words per group][8][4 records][4 columns]
//   tails    [records][tail bytes], padded to a multiple of 128 bytes
//              wint2     16 bytes: the groups' 4-bit scales, column c in byte c / 2, even columns in the low nibble
//              wint2.5   none
//              wint2.75  uint16 [32 columns]: bytes 20 and 21 of the group
//              wint4, wint8  none with a scale per column; else the group's scale [32 columns], in 16 bits (of
//                        super_scale_type) or float32. With group_size 128, both groups of 64 rows hold it.
//   columns  float32 [strips * 32] of super_scale; for wint2, code_scale and code_zp follow in the same shape.
//            For wint4 and wint8, the column's scale; with group scales, the smallest power of two in
//            [2^-100, 2^127] that is no less than any of their magnitudes, for kernels that keep scales in 16 bits.
//
// The tensor cores want a warp's lanes to be 8 sets of columns by 4 groups, so each lane reads the next 16 bytes.
//
// A word of wint4 holds 8 neighbouring rows as level + 8, and one of wint8 holds 4 as level + 128, lowest bits first.
// w8a8 and fp8 have no records: their words are int8 or finite e4m3fn [strips * 32][K], and their columns the scales.
#pragma once

#include <cstdint>

#include "kernels/common/base/dtype.h"

namespace pmo {

constexpr int kLayoutVersion = 1;
constexpr int kGroupRows = 64;
constexpr int kStripColumns = 32;
constexpr int kBundleRecords = 4;
constexpr int kHeaderBytes = 128;

// Stored in files and graphs: never renumber.
enum class Format : int32_t {
  kPlain = 0,
  kWint2 = 1,
  kWint2_5 = 2,
  kWint2_75 = 3,
  kWint4 = 4,         // a scale per column
  kWint4Group16 = 5,  // 16-bit scales per group
  kWint4Group32 = 6,  // float32 scales per group
  kWint8 = 7,
  kWint8Group16 = 8,
  kWint8Group32 = 9,
  kW8a8 = 10,
  kFp8 = 11,
};

constexpr bool IsWint4(Format format) { return format >= Format::kWint4 && format <= Format::kWint4Group32; }
constexpr bool IsWint8(Format format) { return format >= Format::kWint8 && format <= Format::kWint8Group32; }
// Whether the other operand of a product is quantised to 8 bits too.
constexpr bool IsEightBit(Format format) { return format == Format::kW8a8 || format == Format::kFp8; }

constexpr int WordsPerGroup(Format format) {
  return format == Format::kWint2 ? 4 : format < Format::kWint4 ? 5 : IsWint4(format) ? 8 : 16;
}

constexpr int TailBytes(Format format) {
  switch (format) {
    case Format::kWint2:
      return 16;
    case Format::kWint2_75:
    case Format::kWint4Group16:
    case Format::kWint8Group16:
      return 64;
    case Format::kWint4Group32:
    case Format::kWint8Group32:
      return 128;
    default:
      return 0;
  }
}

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
  int32_t group_size;        // of the scales of wint4 and wint8: 64, 128, or 0 for one per column
};

struct QuantizedLayout {
  int64_t strips, groups, records;
  int words_per_group, tail_bytes;
  int64_t words_offset, tails_offset, columns_offset, expert_bytes;  // in bytes, from the start of an expert

  constexpr QuantizedLayout(Format format, int64_t rows, int64_t columns)
      : strips(CeilDiv(columns, kStripColumns)),
        groups(rows / kGroupRows),
        records(IsEightBit(format) ? strips * groups
                                   : RoundUp(strips * groups + (-groups & (kBundleRecords - 1)), kBundleRecords)),
        words_per_group(WordsPerGroup(format)),
        tail_bytes(TailBytes(format)),
        words_offset(kHeaderBytes),
        tails_offset(words_offset + records * words_per_group * kStripColumns * 4),
        columns_offset(tails_offset + RoundUp(records * tail_bytes, 128)),
        expert_bytes(columns_offset + (format == Format::kWint2 ? 3 : 1) * strips * kStripColumns * 4) {}
};

// The row that position p of a wint2 group holds when k_order is "permuted".
constexpr int PermutedRow(int p) { return 8 * (p % 16 / 2) + 2 * (p / 16) + p % 2; }

}  // namespace pmo
