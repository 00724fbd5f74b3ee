// Moves wint4 or wint8 weights with a scale per column from the order of paddle.nn.quant.weight_quantize into the
// stored layout, on their own device.
//
// Paddle does not record that set_value has changed a tensor, and the host cannot look without waiting for a GPU. So
// an earlier result is refreshed: each strip is written again only if its scales or its first word have changed.
#pragma once

#include "kernels/common/base/device.h"
#include "kernels/common/base/dtype.h"
#include "kernels/formats/layout.h"

namespace pmo {

struct ShuffleArgs {
  Format format;  // kWint4 or kWint8
  int experts, rows, columns;
  const uint8_t* qweight;
  const void* scale;  // [experts, columns]
  DType scale_type;
  uint8_t* data;  // [experts, expert_bytes]
  bool refresh;   // `data` is an earlier result for the same sizes and types
};

template <typename Scale>
class ShuffledStrip {
 public:
  PMO_HOST_DEVICE ShuffledStrip(const ShuffleArgs& args, int64_t expert, int64_t strip)
      : args_(args),
        layout_(args.format, args.rows, args.columns),
        bits_(layout_.words_per_group / 2),
        expert_(expert),
        strip_(strip),
        stored_(args.data + expert * layout_.expert_bytes) {}

  // For one of the strip's 32 columns.
  PMO_HOST_DEVICE bool Changed(int lane) const {
    return StoredScale(lane) != SourceScale(lane) || (lane == 0 && StoredWord(0, 0, 0) != SourceWord(0, 0, 0));
  }

  // One of `workers` shares of the strip. The first strip has the header too, and the last one the spare records.
  PMO_HOST_DEVICE void Write(int worker, int workers) const {
    const int64_t groups = strip_ + 1 < layout_.strips ? layout_.groups : layout_.records - strip_ * layout_.groups;
    for (int64_t i = worker; i < groups * kStripColumns; i += workers) {
      const int64_t group = i / kStripColumns;
      const int lane = i % kStripColumns;
      for (int word = 0; word < 2 * bits_; ++word) StoredWord(group, lane, word) = SourceWord(group, lane, word);
    }
    for (int lane = worker; lane < kStripColumns; lane += workers) StoredScale(lane) = SourceScale(lane);
    if (strip_ > 0 || worker > 0) return;
    for (int i = 0; i < kHeaderBytes; ++i) stored_[i] = 0;
    *reinterpret_cast<QuantizedHeader*>(stored_) = {
        kLayoutVersion, args_.format, args_.rows, args_.columns, 0, {}, static_cast<int32_t>(args_.scale_type), 0};
  }

 private:
  PMO_HOST_DEVICE float SourceScale(int lane) const {
    const int64_t column = strip_ * kStripColumns + lane;
    if (column >= args_.columns) return 0;
    return static_cast<float>(static_cast<const Scale*>(args_.scale)[expert_ * args_.columns + column]);
  }

  // Paddle keeps a group of 4 (wint8: 2) columns in 128 bytes, and shuffles the rows within each 16 bytes.
  PMO_HOST_DEVICE uint32_t SourceWord(int64_t group, int lane, int word) const {
    const int64_t column = strip_ * kStripColumns + lane;
    if (column >= args_.columns || group >= layout_.groups) return 0;
    const int shift = bits_ == 4 ? 2 : 1, rows = 32 / bits_;
    const int64_t tile = ((expert_ * args_.columns + column) >> shift) * layout_.groups + group;
    const uint8_t* run = args_.qweight + tile * 128 + (column & ((1 << shift) - 1)) * 8 * bits_ + word / 4 * 16;
    uint32_t result = 0;
    for (int i = 0; i < rows; ++i) {
      const int row = word % 4 * rows + i, bit = row % 8 / 2 * 32 + row % 2 * 16 + row / 8 * bits_;
      result |= (run[bit / 8] >> bit % 8 & ((1u << bits_) - 1)) << i * bits_;
    }
    return result;
  }

  PMO_HOST_DEVICE float& StoredScale(int lane) const {
    return reinterpret_cast<float*>(stored_ + layout_.columns_offset)[strip_ * kStripColumns + lane];
  }

  PMO_HOST_DEVICE uint32_t& StoredWord(int64_t group, int lane, int word) const {
    const int64_t record = strip_ * layout_.groups + group;
    const int64_t line = (record / kBundleRecords * layout_.words_per_group + word) * (kStripColumns / 4) + lane / 4;
    return reinterpret_cast<uint32_t*>(
        stored_ + layout_.words_offset)[(line * kBundleRecords + record % kBundleRecords) * 4 + lane % 4];
  }

  ShuffleArgs args_;
  QuantizedLayout layout_;
  int bits_;
  int64_t expert_, strip_;
  uint8_t* stored_;
};

namespace cpu {
void Shuffle(const ShuffleArgs& args, const Device& device);
}
namespace gpu {
void Shuffle(const ShuffleArgs& args, const Device& device);
}

}  // namespace pmo
