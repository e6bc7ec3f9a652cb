// Joins attention results over disjoint keys: each part is weighed by the exponential of its LSE.
#include "attention/softmax.cuh"

struct alignas(WIDTH * sizeof(Element)) Vector { Element element[WIDTH]; };

// All dense: outputs are [batch, rows, heads, vectors] and LSEs are [batch, heads, rows].
struct Params {
    Vector* out;
    float* lse;
    struct { const Vector* out; const float* lse; } parts[MAX_PARTS];
    i64 total;  // vectors in an output
    int count, rows, heads, vectors;
};

template <typename T> INLINE T rounded(float value) {
    if constexpr (same_type<T, f32>) return value;
    else return {u16(pack<T>(value, 0))};
}

KERNEL(Params, params) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const i64 index = i64(block_index()) * THREADS + thread_index();
    if (index >= params.total) return;
    const i64 line = index / params.vectors, token = line / params.heads, head = line % params.heads;
    const i64 lse_index = (token / params.rows * params.heads + head) * params.rows + token % params.rows;

    float top = MINUS_INFINITY;
    for (int part = 0; part < params.count; ++part)
        top = max_or_nan(top, load_global(params.parts[part].lse + lse_index));

    float sums[WIDTH] = {}, total = 0;
    for (int part = 0; part < params.count; ++part) {
        const float lse = load_global(params.parts[part].lse + lse_index);
        const Vector values = load_global(params.parts[part].out + index);
        if (lse == MINUS_INFINITY) continue;  // a part without keys may hold anything
        const float weight = fast_exp2((lse - top) * LOG2_E);
        total += weight;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums[i] = multiply_add(weight, to_float(values.element[i]), sums[i]);
    }

    Vector result;
    const float factor = total == 0 ? 0 : fast_reciprocal(total);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) result.element[i] = rounded<Element>(sums[i] * factor);
    store_global(params.out + index, result);
    if (index % params.vectors == 0) store_global(params.lse + lse_index, top + fast_log2(total) * LN_2);
}
