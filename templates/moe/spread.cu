// out[row] = x[token] for each of a token's rows. A row of -1 gets nothing.
// Going by token reads x once. A gather reads it once for each choice, and from memory, since its writes flush L2.
#include "ptx.cuh"

struct alignas(VECTOR_BYTES) Vector { u16 halves[VECTOR_BYTES / 2]; };

struct Sizes {
    i64 total;  // vectors in x
    int vectors, top, out_rows;
};

struct Params {
    const Vector* x;
    const int* rows;
    Vector* out;
    Sizes sizes;
};

KERNEL(Params, p) {
    const u64 index = u64(block_index()) * THREADS + thread_index(), token = index / p.sizes.vectors;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (index >= p.sizes.total) return;

    const Vector value = load_global(p.x + index);
    Vector* const column = p.out + (index - token * p.sizes.vectors);
    for (int choice = 0; choice < p.sizes.top; ++choice)
        if (const u32 row = load_global(p.rows + token * p.sizes.top + choice); row < u32(p.sizes.out_rows))
            store_global(column + i64(row) * p.sizes.vectors, value);
}
