// Vectors for *.simd.cc files (see isa.h), as wide as the instruction set being compiled.
// They are the compiler's own: arithmetic, comparisons, ?: and [] work on them, and scalars are broadcast.
#pragma once

#ifdef __AVX2__
// GCC 12 takes the deliberately undefined operands inside its own intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <type_traits>

#include "kernels/common/base/dtype.h"

namespace pmo::PMO_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfWords __attribute__((vector_size(2 * kLanes)));

PMO_INLINE Floats Broadcast(float value) { return value - Floats{}; }
PMO_INLINE Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }
PMO_INLINE Ints Truncate(Floats values) { return __builtin_convertvector(values, Ints); }
PMO_INLINE Floats Abs(Floats values) { return BitCast<Floats>(BitCast<Words>(values) & 0x7fffffff); }

PMO_INLINE Words LaneNumbers() {
  Words numbers{};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

PMO_INLINE Ints Floor(Floats values) {
#if defined(__AVX512F__)
  return BitCast<Ints>(_mm512_cvt_roundps_epi32(values, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
#elif defined(__AVX2__)
  return Truncate(_mm256_floor_ps(values));
#else
  return Truncate(values) + (ToFloats(Truncate(values)) > values);
#endif
}

// a * b + c. Written with operators, it would be fused in some copies of a loop and not in others.
PMO_INLINE Floats MultiplyAdd(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// Calls body(rows as a constant), so that each row's sums can have registers of their own.
template <int kMost, typename Body>
PMO_INLINE void VisitRows(int rows, Body body) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return VisitRows<kMost - 1>(rows, body);
  }
  body(std::integral_constant<int, kMost>());
}

// Keeps a result from being fused or regrouped with the sum that follows it.
template <typename Vector>
PMO_INLINE Vector Unfused(Vector result) {
#ifdef __x86_64__
  asm("" : "+v"(result));
#else
  asm("" : "+m"(result));
#endif
  return result;
}

// Both give their first argument if either is NaN.
PMO_INLINE Floats Min(Floats a, Floats b) { return b < a ? b : a; }
PMO_INLINE Floats Max(Floats a, Floats b) { return b > a ? b : a; }

PMO_INLINE float Sum(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// No load or store but Stream needs an aligned address.
template <typename Vector>
PMO_INLINE Vector LoadAs(const void* from) {
  Vector values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

template <typename Vector>
PMO_INLINE void StoreAs(void* to, Vector values) {
  std::memcpy(to, &values, sizeof(values));
}

PMO_INLINE Words Widen(HalfWords values) {
#if defined(__AVX512F__)
  return BitCast<Words>(_mm512_cvtepu16_epi32(BitCast<__m256i>(values)));
#elif defined(__AVX2__)
  return BitCast<Words>(_mm256_cvtepu16_epi32(BitCast<__m128i>(values)));
#else
  return __builtin_convertvector(values, Words);
#endif
}

// The nearest bfloat16, in the high half of each word; the low half is left over.
PMO_INLINE Words RoundToBFloat16(Floats values) {
  const Words wide = BitCast<Words>(values);
  return values == values ? wide + 0x7fff + ((wide >> 16) & 1) : Words{} + 0x7fc00000;
}

PMO_INLINE Floats Load(const float* from) { return LoadAs<Floats>(from); }
PMO_INLINE Floats Load(const BFloat16* from) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // One shuffle, where widening and shifting are two operations. An index of 0x80 gives a zero.
  const Words order = LaneNumbers() * 0x02020000 + 0x01008080;
  return BitCast<Floats>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(LoadAs<__m128i>(from)), BitCast<__m256i>(order)));
#else
  return BitCast<Floats>(Widen(LoadAs<HalfWords>(from)) << 16);
#endif
}
PMO_INLINE Floats Load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(LoadAs<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(LoadAs<__m128i>(from));
#else
  Floats values{};
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = static_cast<float>(from[lane]);
  return values;
#endif
}

PMO_INLINE void Store(float* to, Floats values) { StoreAs(to, values); }
PMO_INLINE void Store(BFloat16* to, Floats values) {
  StoreAs(to, __builtin_convertvector(RoundToBFloat16(values) >> 16, HalfWords));
}
PMO_INLINE void Store(Float16* to, Floats values) {
#if defined(__AVX512F__)
  StoreAs(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  StoreAs(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = Float16(values[lane]);
#endif
}

// Stores without reading the line into the cache first. `to` is aligned to a vector, and other threads may see the
// values only after FinishStreaming.
PMO_INLINE void Stream(float* to, Floats values) {
#if defined(__AVX512F__)
  _mm512_stream_ps(to, values);
#elif defined(__AVX2__)
  _mm256_stream_ps(to, values);
#else
  Store(to, values);
#endif
}

PMO_INLINE void FinishStreaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// For the end of a row: these touch only the first `count` elements, if there are fewer than kLanes, and load zeros.
template <typename T>
PMO_INLINE Floats Load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return Load(from);
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return Load(padded);
}

template <typename T>
PMO_INLINE void Store(T* to, Floats values, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return Store(to, values);
  T padded[kLanes];
  Store(padded, values);
  if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

}  // namespace pmo::PMO_ISA
