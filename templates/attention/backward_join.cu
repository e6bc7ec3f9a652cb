// Adds up the narrow kernel's shares, in a fixed order, and writes dK and dV.
//
// One SM takes longer to read a share than to make a step. So where a few blocks of keys are split many ways, all SMs
// add them here: each share has a warp on each of several, and the warps of a block's shares divide its sums.
#include "attention/backward_shares.cuh"
#include "attention/rows.cuh"
#include "warp.cuh"

struct Joining {
    int shares;
    int gapless;  // whether the shares that were written come first
    float scale;
};

struct Params {
    char *dk, *dv;
    const Label* labels;
    const Share* shares;
    Strides dk_strides, dv_strides;
    Joining joining;
};

constexpr int WARPS_OF_SHARE = THREADS / 32, IN_FLIGHT = 8;

INLINE Float4 add_shares(const Share* shares, int count, u32 word) {
    Float4 sum{};
#pragma unroll 1
    for (int first = 0; first < count; first += IN_FLIGHT) {
        Float4 terms[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (first + i < count) terms[i] = load_global(shares[first + i].words + word);
#pragma unroll
        for (const auto& [x, y, z, w] : terms) sum.x += x, sum.y += y, sum.z += z, sum.w += w;
    }
    return sum;
}

// A word holds two columns of one key, and the same two of the eighth after it.
INLINE void join_word(const Params& params, const Label& label, u32 word) {
    const int key = word % 256 / 32 * 16 + word % 32 / 4, column = word / 256 * 8 + word % 4 * 2;
    if (key >= label.keys) return;
    const Float4 sum = add_shares(params.shares + label.split.share - label.split.index, label.split.count, word);
    const bool of_dk = column < DIM;
    const Strides strides = of_dk ? params.dk_strides : params.dv_strides;
    const float scale = of_dk ? params.joining.scale : 1;
    char* const to = (of_dk ? params.dk + 2 * column : params.dv + 2 * (column - DIM)) +
                     strides.offset(label.batch, label.key_row + key, label.kv_head);
    store_global(reinterpret_cast<u32*>(to), pack<Element>(sum.x * scale, sum.y * scale));
    if (key + 8 < label.keys)
        store_global(reinterpret_cast<u32*>(to + 8 * strides.row), pack<Element>(sum.z * scale, sum.w * scale));
}

KERNEL(Params, params) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const u32 warp = thread_index() / 32 * block_count() + block_index();
    for (int share = warp / WARPS_OF_SHARE; share < params.joining.shares; share += block_count()) {
        const Label label = load_global(params.labels + share);
        if (!label.split.count && params.joining.gapless) return;
        const u32 first = label.split.index * THREADS + warp % WARPS_OF_SHARE * 32 + lane_index();
#pragma unroll 1
        for (u32 word = first; label.split.count && word < SHARE_BYTES / 16; word += label.split.count * THREADS)
            join_word(params, label, word);
    }
}
