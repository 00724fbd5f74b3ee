// The activations and their derivatives, to float32 accuracy, for *.simd.cc files. NaN stays NaN.
// Each is named as its row, and takes the gate, its partner and the row's parameters.
#pragma once

#include "kernels/common/cpu/simd.h"

namespace pmo::PMO_ISA {

// Coefficients come highest power first.
template <int kCount>
PMO_INLINE Floats Polynomial(Floats x, const float (&coefficients)[kCount]) {
  Floats result = Broadcast(coefficients[0]);
  for (int i = 1; i < kCount; ++i) result = result * x + coefficients[i];
  return result;
}

// For x <= 0. Results that would be subnormal are zero.
PMO_INLINE Floats ExpOfNegative(Floats x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kSeries[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  const Floats shifted = x * 1.44269504f + kRounder, twos = shifted - kRounder;
  const Floats power_of_two = BitCast<Floats>((BitCast<Words>(shifted) + 127) << 23);
  return x < -87.f ? Floats{} : Polynomial(x - twos * kLn2High - twos * kLn2Low, kSeries) * power_of_two;
}

struct Curve {
  Floats value, slope;
};

PMO_INLINE Curve Sigmoid(Floats z) {
  const Floats tail = ExpOfNegative(-Abs(z)), upper = 1.f / (1.f + tail), lower = tail * upper;
  return {z < 0.f ? lower : upper, lower * upper};
}

PMO_INLINE Curve NormalDistribution(Floats z) {
  // A least-squares fit of tail(|z|) / (t * exp(-z^2 / 2)), with a relative error of 3e-7.
  constexpr float kFit[] = {0.0364374295f, -0.160266578f, 0.211428985f, -0.0581639856f,
                            0.13082996f,   0.0992567092f, 0.120854452f, 0.119623035f};
  const Floats bell = ExpOfNegative(-0.5f * z * z), t = 1.f / (1.f + 0.3f * Abs(z));
  const Floats tail = bell * t * Polynomial(t, kFit);
  return {z < 0.f ? tail : 1.f - tail, bell * 0.398942280f};
}

PMO_INLINE Floats Clamp(Floats z, float limit) { return Max(Min(z, Broadcast(limit)), Broadcast(-limit)); }

// z * share(inner(z)), where `stretch` is the derivative of inner.
PMO_INLINE Curve TimesShare(Floats z, Curve share, Floats stretch) {
  return {z * share.value, share.value + z * share.slope * stretch};
}

// An activation is the product of a function of the gate and one of its partner.
struct Factors {
  Curve gate, up;
};

PMO_INLINE Curve Identity(Floats z) { return {z, Broadcast(1)}; }

PMO_INLINE Factors Silu(Floats gate, Floats up) {
  return {TimesShare(gate, Sigmoid(gate), Broadcast(1)), Identity(up)};
}

PMO_INLINE Factors Gelu(Floats gate, Floats up) {
  return {TimesShare(gate, NormalDistribution(gate), Broadcast(1)), Identity(up)};
}

PMO_INLINE Factors GeluTanh(Floats gate, Floats up) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  const Floats near = Clamp(gate, 16),
               square = near * near;  // further out the share is 0 or 1, and a cube may overflow
  return {TimesShare(gate, Sigmoid(near * (kLinear + kCubic * square)), kLinear + 3 * kCubic * square), Identity(up)};
}

PMO_INLINE Factors Relu(Floats gate, Floats up) {
  return {{Max(gate, Floats{}), gate > 0.f ? Broadcast(1) : Floats{}}, Identity(up)};
}

PMO_INLINE Factors Relu2(Floats gate, Floats up) {
  const Floats positive = Max(gate, Floats{});
  return {{positive * positive, 2 * positive}, Identity(up)};
}

PMO_INLINE Factors SwigluClamped(Floats gate, Floats up, float limit, float alpha) {
  const Floats capped = Min(gate, Broadcast(limit));
  const Curve curve = TimesShare(capped, Sigmoid(alpha * capped), Broadcast(alpha));
  return {{curve.value, gate > limit ? Floats{} : curve.slope},
          {Clamp(up, limit) + 1.f, Abs(up) > limit ? Floats{} : Broadcast(1)}};
}

}  // namespace pmo::PMO_ISA
