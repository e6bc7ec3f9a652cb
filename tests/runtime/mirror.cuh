// out[r] = x[rows - 1 - r] + steps * ADDEND, for rows of 32 floats. Each block reads what another block of the
// previous launch wrote, lets the next launch start at once and writes late, so a lost ordering changes the result.
#pragma once
#include "ptx.cuh"

struct Params {
    TensorMap x;
    float* out;
    int steps;
};

KERNEL(Params, params) {
    const u32 row = shared_base(), barrier = row + THREADS * 4;
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (thread_index() == 0) {
        barrier_init(barrier, 1);
        fence_async_proxy();
        barrier_arrive_expecting(barrier, THREADS * 4);
        tma_load(row, params.x, {0, block_count() - 1 - block_index()}, barrier);
    }
    sync_block();
    barrier_wait(barrier, 0);
    float value = load_shared<float>(row + thread_index() * 4);
    for (int step = 0; step < params.steps; ++step) value += ADDEND;
    store_global(params.out + block_index() * THREADS + thread_index(), value);
}
