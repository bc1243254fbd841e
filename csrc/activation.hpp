// Activations and their derivatives. They stay finite for any finite input, and pass NaN on.
#pragma once

#include "simd.hpp"
#include "turnout.h"

namespace turnout {

// exp(x) for x <= 0. It returns zero below -80, well before results turn subnormal and slow.
TURNOUT_INLINE Vec exp_of_negative(Vec x) {
    constexpr float kRoundToInteger = 0x1.8p23f;
    const Vec shifted = fma(x, splat(1.44269504f), splat(kRoundToInteger));
    const Vec power = shifted - kRoundToInteger;
    // ln 2 in two parts, so that the first product is exact.
    const Vec rest = fma(power, splat(-1.42860682e-6f), fma(power, splat(-0.693145752f), x));
    Vec series = splat(1.f / 720);
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
        series = fma(series, rest, splat(term));
    }
    const Vec scale = (Vec)(((Bits)shifted + 127) << 23);
    return x < -80.f ? Vec{} : series * scale;
}

TURNOUT_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

TURNOUT_INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }
TURNOUT_INLINE Vec clamped(Vec x, float limit) { return -at_most(-at_most(x, limit), limit); }

struct Activated {
    Vec value, slope;
};

TURNOUT_INLINE Activated sigmoid(Vec x) {
    const Vec decay = exp_of_negative(-magnitude(x));
    const Vec larger = 1.f / (1.f + decay), smaller = decay * larger;
    return {x < 0.f ? smaller : larger, smaller * larger};
}

TURNOUT_INLINE Activated silu(Vec x) {
    const auto [value, slope] = sigmoid(x);
    return {x * value, fma(x, slope, value)};
}

// cap * tanh(x / cap). Near 0 the exponential form cancels, so a series takes over.
TURNOUT_INLINE Activated soft_cap(Vec x, float cap) {
    const Vec u = x * (1 / cap), decay = exp_of_negative(-2.f * magnitude(u));
    const Vec share = 1.f / (1.f + decay), far = cap * (1.f - decay) * share;
    Vec series = splat(62.f / 2835);
    for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = fma(series, u * u, splat(term));
    return {magnitude(u) < 0.25f ? x * series : x < 0.f ? -far : far, 4.f * decay * share * share};
}

TURNOUT_INLINE Activated capped_silu(Vec x) {
    const Activated cap = soft_cap(x, 4), gate = sigmoid(x);
    return {cap.value * gate.value, fma(cap.slope, gate.value, cap.value * gate.slope)};
}

// The exact (erf) form, through Abramowitz and Stegun's formula 7.1.26.
TURNOUT_INLINE Activated gelu(Vec x) {
    const Vec bell = exp_of_negative(-0.5f * x * x);
    const Vec t = 1.f / fma(magnitude(x), splat(0.3275911f * 0.70710678f), splat(1.f));
    Vec series = splat(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
        series = fma(series, t, splat(term));
    }
    const Vec tail = 0.5f * t * series * bell;
    const Vec cumulative = x < 0.f ? tail : 1.f - tail;
    return {x * cumulative, fma(x, 0.39894228f * bell, cumulative)};
}

TURNOUT_INLINE Activated relu(Vec x) { return {x <= 0.f ? Vec{} : x, x <= 0.f ? Vec{} : splat(1.f)}; }

TURNOUT_INLINE Activated squared_relu(Vec x) {
    const Vec positive = relu(x).value;
    return {positive * positive, positive + positive};
}

constexpr bool is_gated(Index activation) {
    return activation == TURNOUT_SWIGLU || activation == TURNOUT_GEGLU || activation == TURNOUT_CAPPED_SWIGLU;
}

// For a gated activation this is the function of the gate branch.
TURNOUT_INLINE Activated activate(Index activation, Vec x) {
    static_assert(TURNOUT_ACTIVATION_COUNT == 6, "give a new activation its case");
    switch (activation) {
        case TURNOUT_SWIGLU: return silu(x);
        case TURNOUT_RELU: return relu(x);
        case TURNOUT_RELU2: return squared_relu(x);
        case TURNOUT_CAPPED_SWIGLU: return capped_silu(x);
        default: return gelu(x);
    }
}

// The function of a gated activation's up branch.
TURNOUT_INLINE Activated activate_up(Index activation, Vec x) {
    return activation == TURNOUT_CAPPED_SWIGLU ? soft_cap(x, 25) : Activated{x, splat(1.f)};
}

}  // namespace turnout
