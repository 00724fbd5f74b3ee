// ByteSearch of code_search.h for one thread, with the tables of both maps in shared memory.
#pragma once

#include "kernels/quantize/code_search.h"

namespace pmo::gpu {

class ByteSearch {
 public:
  static constexpr int kBits = 6, kMaps = 2;

  // The whole block calls this once, before any search.
  static PMO_LANES void FillTable() {
    for (int entry = threadIdx.x; entry < 256 * kMaps; entry += blockDim.x) {
      const int byte = entry / kMaps, map = entry % kMaps, code = byte * CodeScale(map) + CodeZp(map);
      const float a = Wint2Level(code, 0), b = Wint2Level(code, 1), c = Wint2Level(code, 2), d = Wint2Level(code, 3);
      Shared().slopes[byte][map] = {-2 * a, -2 * b, -2 * c, -2 * d};
      Shared().squares[byte][map] = a * a + b * b + c * c + d * d;
    }
    __syncthreads();
  }

  PMO_LANES explicit ByteSearch(int map) : map_(map) {}

  template <bool kKeepWords>
  PMO_LANES float Search(const float* values, int* words) const {
    constexpr int kWords = kGroupRows / 4;
    float best[kWords], total = 0;
    for (float& distance : best) distance = INFINITY;
#pragma unroll 2
    for (int byte = 0; byte < 256; ++byte) {
      const float4 slopes = Shared().slopes[byte][map_];
      const float square = Shared().squares[byte][map_];
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const float* x = values + 4 * word;
        float distance = square + x[0] * slopes.x + x[1] * slopes.y + x[2] * slopes.z + x[3] * slopes.w;
        if (kKeepWords) distance = BitCast<float>((BitCast<int>(distance) & ~255) | byte);
        best[word] = Min(distance, best[word]);
      }
    }
#pragma unroll
    for (int row = 0; row < kGroupRows; ++row) total += values[row] * values[row];
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      total += best[word];
      if (kKeepWords) words[word] = BitCast<int>(best[word]) & 255;
    }
    return total;
  }

 private:
  struct Table {  // a byte's two maps lie in different banks
    float4 slopes[256][kMaps];
    float squares[256][kMaps];
  };

  static PMO_LANES Table& Shared() {
    __shared__ Table table;
    return table;
  }

  int map_;
};

}  // namespace pmo::gpu
