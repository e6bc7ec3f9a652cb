// Activations, to about a float32 rounding of their argument.
#pragma once
#include "ptx.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

// ROUGH halves the time, and errs by up to 2.5e-4.
template <bool ROUGH = false> INLINE float sigmoid(float x) {
    return ROUGH ? 0.5f + 0.5f * fast_tanh(0.5f * x) : fast_reciprocal(1 + fast_exp2(-LOG2_E * x));
}

INLINE float normal_density(float x) { return 0.3989422804f * fast_exp2(-0.5f * LOG2_E * x * x); }

// The normal distribution function, by Abramowitz and Stegun's formula 26.2.17 (error under 7.5e-8).
INLINE float normal_cdf(float x) {
    const float t = fast_reciprocal(1 + 0.2316419f * absolute(x));
    const float series =
        t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const float tail = normal_density(x) * series;
    return x < 0 ? tail : 1 - tail;
}

// gpt-oss's constants. NaN passes through.
constexpr float CLAMP_LIMIT = 7, CLAMPED_SLOPE = 1.702f;
INLINE float capped(float x) { return x > CLAMP_LIMIT ? CLAMP_LIMIT : x; }

// GELU's approximation by tanh, as a sigmoid.
constexpr float TANH_SLOPE = 1.5957691216f, TANH_CUBIC = 0.044715f;

template <bool ROUGH = false> INLINE float activate(float x) {
    if constexpr (ACTIVATION == Activation::relu) return max_or_nan(x, 0);
    else if constexpr (ACTIVATION == Activation::silu) return x * sigmoid<ROUGH>(x);
    else if constexpr (ACTIVATION == Activation::clamped_silu)
        return capped(x) * sigmoid<ROUGH>(CLAMPED_SLOPE * capped(x));
    else if constexpr (ACTIVATION == Activation::gelu) return x * normal_cdf(x);
    else if constexpr (ACTIVATION == Activation::gelu_tanh)
        return x * sigmoid<ROUGH>(TANH_SLOPE * x * (1 + TANH_CUBIC * x * x));
    else return x;
}

INLINE float gated_factor(float up) {
    return ACTIVATION == Activation::clamped_silu ? capped(max_or_nan(up, -CLAMP_LIMIT)) + 1 : up;
}
