// The scale that takes a block's largest magnitude to an FP8 type's. The floor keeps it invertible.
#pragma once
#include "ptx.cuh"

template <typename T> INLINE float exact_scale(float maximum) {
    return max_or_nan(maximum, 1e-4f) * (1.0f / (same_type<T, e4m3> ? 448 : 57344));
}
