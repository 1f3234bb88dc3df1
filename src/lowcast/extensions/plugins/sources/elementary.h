// Elementary functions in float32 with no branches, calls or tables, so that loops over them vectorise.
// Each is within 8 units in the last place, keeps NaN, and reaches its limits exactly. A GPU uses CUDA's own.
// Written by lowcast.
#pragma once

#include "runtime.h"

// The same functions from the C library, for a kernel that needs their last bits.
namespace lowcast::libm {

LOWCAST_INLINE float exp(float x) { return expf(x); }
LOWCAST_INLINE float expm1(float x) { return expm1f(x); }
LOWCAST_INLINE float log(float x) { return logf(x); }
LOWCAST_INLINE float log1p(float x) { return log1pf(x); }
LOWCAST_INLINE float tanh(float x) { return tanhf(x); }
LOWCAST_INLINE float erf(float x) { return erff(x); }
LOWCAST_INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

}  // namespace lowcast::libm

namespace lowcast::elementary {

#ifdef __CUDACC__

using libm::erf, libm::exp, libm::expm1, libm::log, libm::log1p, libm::sigmoid, libm::tanh;

#else

// The logarithm of 2 in two parts. The first is so short that its product with an exponent is exact.
constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;

// Horner's rule, with the constant term first.
template <class... Higher>
LOWCAST_INLINE float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return constant;
  else return constant + x * polynomial(x, higher...);
}

// An argument of exp as n log(2) + r, where r is small.
struct Reduced {
  int32_t n;
  float exp_of_r;
};

LOWCAST_INLINE Reduced reduced(float x) {
  constexpr float kRounder = 0x1.8p23f;  // a sum with it holds the nearest whole number in its last bits
  const float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const float r = x - n * kLog2High - n * kLog2Low;
  return {bits_as<int32_t>(shifted) - bits_as<int32_t>(kRounder),
          polynomial(r, 1.0f, 1.0f, 0.4999923f, 0.16667116f, 0.041890275f, 0.008312508f)};
}

// For n from -126 to 127. It is infinite for 128.
LOWCAST_INLINE float power_of_2(int32_t n) { return bits_as<float>(uint32_t(n + 127) << 23); }

LOWCAST_INLINE float exp(float x) {
  // Underflow is slow on some CPUs, and masks make it common, so results that are zero are not computed.
  const bool vanishes = x < -104.0f;
  const Reduced parts = reduced(least(89.0f, vanishes ? 0.0f : x));
  // 2^n comes in two halves, since it may itself be out of range.
  const int32_t half = parts.n >> 1;
  return parts.exp_of_r * power_of_2(half) * (vanishes ? 0.0f : power_of_2(parts.n - half));
}

// Beyond the clamps the result is 1, or is subnormal and taken as 0.
LOWCAST_INLINE float sigmoid(float x) {
  const Reduced parts = reduced(most(-20.0f, least(88.7f, -x)));
  return 1.0f / (1.0f + parts.exp_of_r * power_of_2(parts.n));
}

// Near zero, where subtracting 1 would cancel, this is Taylor's series.
LOWCAST_INLINE float expm1(float x) {
  const float series = x * polynomial(x, 1.0f, 1 / 2.0f, 1 / 6.0f, 1 / 24.0f, 1 / 120.0f, 1 / 720.0f, 1 / 5040.0f, 1 / 40320.0f);
  const float direct = exp(x) - 1.0f;
  return fabsf(x) < 0.5f ? series : direct;
}

// With x = m 2^n and m near 1, log(m) is 2 atanh((m - 1) / (m + 1)), whose series converges quickly.
LOWCAST_INLINE float log(float x) {
  const bool subnormal = x < 0x1p-126f;
  const int32_t bits = bits_as<int32_t>(x * (subnormal ? 0x1p23f : 1.0f));
  const int32_t power = (bits - bits_as<int32_t>(0.70710678f)) >> 23;
  const float m = bits_as<float>(uint32_t(bits) - (uint32_t(power) << 23));
  const float n = float(power) - (subnormal ? 23.0f : 0.0f), s = (m - 1.0f) / (m + 1.0f);
  float result = s * polynomial(s * s, 2.0f, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f) + n * kLog2Low + n * kLog2High;
  result = x < INFINITY ? result : x;
  result = x == 0.0f ? -INFINITY : result;
  return x < 0.0f ? NAN : result;
}

// The second term makes up for what rounding 1 + x lost.
LOWCAST_INLINE float log1p(float x) {
  const float sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
  return log(sum) + (fabsf(x) < 1.0f ? lost : 0.0f);
}

// This and erf are minimax ratios of polynomials, up to the point where the result rounds to 1.
LOWCAST_INLINE float tanh(float x) {
  const float a = fabsf(x), t = a * a;
  const float above = polynomial(t, 1.0f, 0.13374476f, 0.0034878124f, 2.0481206e-05f, 1.3177548e-08f);
  const float below = polynomial(t, 1.0f, 0.4670779f, 0.025847394f, 0.00032729222f, 7.704057e-07f);
  const float ratio = least(1.0f, a * above / below);
  return copysignf(a > 9.0f ? 1.0f : ratio, x);
}

LOWCAST_INLINE float erf(float x) {
  const float a = fabsf(x), t = a * a;
  const float above = polynomial(t, 1.1283791f, 0.1915503f, 0.052875448f, 0.0038081617f, 0.00028468788f, 2.0259101e-06f);
  const float below = polynomial(t, 1.0f, 0.5030897f, 0.11455962f, 0.01505509f, 0.0011707261f, 3.783183e-05f);
  const float ratio = least(1.0f, a * above / below);
  return copysignf(a > 3.92f ? 1.0f : ratio, x);
}

#endif

}  // namespace lowcast::elementary
