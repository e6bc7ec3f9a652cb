// The warp that draws blocks of keys from a counter, and lays out their steps for the other warps.
//
// A unit is one KV head of one sequence, or one split of it. Units go in groups, and a group's blocks of keys go in
// rising order, so those with the most causal work start first. A group holds about `abreast` blocks: few keep their
// queries in L2, and many even out the finish.
//
// A turn waits only for turns that were asked for earlier, or for blocks of keys that were drawn earlier. Either
// belongs to a thread block that is running, so no number of free SMs can cause a deadlock.
#pragma once
#include "attention/backward_layout.cuh"
#include "attention/search.cuh"

struct KeyBlock {
    int region;  // negative once no work is left
    int unit, block;
    bool reversed;
};

// For a whole warp, which must ask for rising numbers.
struct KeySchedule {
    const Params& params;
    TileSearch<0> search;

    INLINE KeyBlock find(u32 number) {
        const Order& order = params.order;
        const u32 each = params.sizes.kv_heads * order.splits;
        u32 units = each * params.sizes.sequences, blocks = ceil_div(params.sizes.k_rows, BLOCK_N);
        int region = 0;
        if (params.sizes.packed) {
            const auto count = [&](int region) { return ceil_div(load_global(&params.regions[region].keys), BLOCK_N); };
            u32 start;
            if (!search.find(number / each, params.sizes.sequences - 1, count, region, start, blocks)) return {-1};
            units = each, number -= start * each;
        } else if (number >= units * blocks) {
            return {-1};
        }
        const u32 early = units - clamp(order.final_abreast / blocks, 1u, units);
        const u32 usual = greater(order.abreast / blocks, 1u);
        const u32 first = number < early * blocks ? number / blocks / usual * usual : early;
        const u32 width = first < early ? lesser(usual, early - first) : units - early;
        const u32 place = number - first * blocks, unit = first + place % width;
        const bool reversed = order.reversed && first < early;
        const u32 block = reversed ? blocks - 1 - place / width : place / width;
        return {int(region + unit / each), int(unit % each), int(block), reversed};
    }
};

// Returns whether any row is coarse. A row past the tile's end gets weights of zero.
INLINE bool copy_statistics(const Params& params, Shared shared, u32 count, const Step& step) {
    const u32 lane = thread_index() % 32;
    const i64 line = i64(step.batch) * params.sizes.heads + step.head + lane % PACK;
    const i64 first = line * params.sizes.q_rows + step.row + lane / PACK;
    float lse[BLOCK_M / 32], delta[BLOCK_M / 32];
#pragma unroll
    for (int i = 0; i < BLOCK_M / 32; ++i) {
        const bool real = int(lane + 32 * i) < step.tokens * PACK;
        lse[i] = real ? load_global(params.lse + first + 32 / PACK * i) : MINUS_INFINITY;
        delta[i] = real ? load_global(params.delta + first + 32 / PACK * i) : 0;
    }
    bool coarse = false;
#pragma unroll
    for (int i = 0; i < BLOCK_M / 32; ++i) {
        const bool empty = lse[i] == MINUS_INFINITY;
        coarse |= !empty && absolute(lse[i]) > 1024;
        store_shared(shared.lse(count) + statistic_offset(lane) + 128 * i, empty ? -MINUS_INFINITY : lse[i] * LOG2_E);
        store_shared(shared.delta(count) + statistic_offset(lane) + 128 * i, delta[i]);
    }
    return ballot(coarse);
}

INLINE void lay_out_steps(const Params& params, Shared shared) {
    const Sizes& sizes = params.sizes;
    const Order& order = params.order;
    const bool leader = thread_index() % 32 == 0;
    KeySchedule schedule{params};
    u32 steps = 0, odd = 0;
    const auto publish = [&](const Step& step) {
        sync_warp();
        if (leader) store_shared(shared.step(steps), step), barrier_arrive(shared.step_ring().full(steps));
        ++steps;
    };

    for (;;) {
        const KeyBlock drawn = schedule.find(shuffle(leader ? atomic_add(params.counters, 1) : 0, 0));
        if (drawn.region < 0) break;
        const Region region = load_global(params.regions + drawn.region);
        const int key = drawn.block * BLOCK_N, keys = lesser(region.keys - key, BLOCK_N);
        if (keys <= 0) continue;

        // A split takes every tile whose index leaves its own remainder. With none, it still has dK and dV to clear.
        const u32 splits = order.splits, kv_head = drawn.unit / splits, split = drawn.unit % splits;
        const u32 packs = u32(sizes.heads) / sizes.kv_heads / PACK;
        const int begin = greater(key + 1 - region.upper, 0) / TOKENS;
        const int end = ceil_div(lesser(key + keys - region.lower, region.queries), TOKENS);
        const int first = (begin * packs + splits - 1 - split) / splits;
        const int count = (end * packs + splits - 1 - split) / splits - first;

#pragma unroll 1
        for (int done = 0; done < greater(count, 1); ++done) {
            const u32 index = count ? (first + (drawn.reversed ? done : count - 1 - done)) * splits + split : 0;
            const int token = index / packs * TOKENS, pack = kv_head * packs + index % packs;
            Step step{.keys = keys};
            step.lower = greater(region.lower + token - key, -TOKENS);
            step.upper = clamp(region.upper + token - key, -TOKENS, BLOCK_N);
            step.tokens = count ? lesser(region.queries - token, TOKENS) : 0;
            step.batch = sizes.packed ? 0 : region.sequence, step.row = region.q_first + token, step.head = pack * PACK;
            step.key_row = region.k_first + key, step.kv_head = kv_head, step.dkv_head = drawn.unit;
            // Each sequence starts a strip of its own.
            step.strip = pack * order.strips + u64(i64(step.batch) * sizes.q_rows + step.row) * PACK / 16 + region.sequence;

            const int first_block = greater(region.lower + token, 0) / BLOCK_N;
            const int end_block = ceil_div(clamp(region.upper + token + step.tokens - 1, 0, region.keys), BLOCK_N);
            const int last_turn = count ? end_block - 1 - first_block : 0;
            step.turn = !count ? 0 : drawn.reversed ? end_block - 1 - drawn.block : drawn.block - first_block;
            const bool masked = lesser(step.upper, keys) < BLOCK_N || step.lower + TOKENS > 1;

            shared.step_ring().wait_empty(steps);
            const bool coarse = copy_statistics(params, shared, steps, step);
            step.flags.bits = Flags::EXISTS | odd | (done + 1 >= count) * Flags::CLOSES | (step.turn > 0) * Flags::FOLLOWS |
                              (step.turn == last_turn) * Flags::FINISHES | masked * Flags::MASKED | coarse * Flags::COARSE;
            publish(step);
        }
        odd ^= Flags::ODD;
    }
    shared.step_ring().wait_empty(steps);
    publish({});
    let_next_kernel_start();
}
