// out[token] = the sum, in the order of its choices, of weight x y[row]. A row of -1 adds nothing, whatever its weight.
// Memory is the limit, so a thread has the loads of up to eight choices in flight at once.
#include "ptx.cuh"

struct Params {
    const Element* y;
    const int* rows;
    const Weight* weights;
    Element* out;
    i64 token_stride, choice_stride;  // of the weights
    i64 total;                        // vectors in the output
    int y_rows;
};

struct alignas(WIDTH * sizeof(Element)) Vector { Element at[WIDTH]; };
constexpr int VECTORS = COLUMNS / WIDTH, AT_ONCE = 8;

KERNEL(Params, p) {
    const u64 index = u64(block_index()) * THREADS + thread_index(), token = index / VECTORS;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (index >= p.total) return;

    const Vector* const column = reinterpret_cast<const Vector*>(p.y) + index % VECTORS;
    float sums[WIDTH] = {};
#pragma unroll 1
    for (int first = 0; first < TOP; first += AT_ONCE) {
        Vector values[AT_ONCE];
        float weights[AT_ONCE];
        bool real[AT_ONCE];
#pragma unroll
        for (int i = 0; i < lesser(AT_ONCE, TOP); ++i) {
            const int choice = lesser(first + i, TOP - 1), row = load_global(p.rows + token * TOP + choice);
            real[i] = first + i < TOP && u32(row) < u32(p.y_rows);
            weights[i] =
                WEIGHTED ? to_float(load_global(p.weights + token * p.token_stride + choice * p.choice_stride)) : 1;
            values[i] = real[i] ? load_global(column + i64(row) * VECTORS) : Vector{};
        }
#pragma unroll
        for (int i = 0; i < lesser(AT_ONCE, TOP); ++i)
#pragma unroll
            for (int j = 0; j < WIDTH; ++j)
                sums[j] = multiply_add(real[i] ? weights[i] : 0, to_float(values[i].at[j]), sums[j]);
    }
    Vector result;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) result.at[j] = {u16(pack<Element>(sums[j], 0))};
    store_global(reinterpret_cast<Vector*>(p.out) + index, result);
}
