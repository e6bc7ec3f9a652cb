// The warp that draws blocks of keys from a counter, and lays out their steps for the other warps.
//
// A unit is one KV head of one sequence. Units go in groups of about `abreast` blocks, which are drawn side by side:
// few units keep their queries and sums in L2, and many leave time between two turns at a tile. Where blocks are too
// few to fill the GPU, each is drawn several times in a row, and these splits share out its tiles.
//
// Turns go in the order in which blocks are drawn. So a turn waits only for thread blocks that are running, and no
// shortage of SMs can cause a deadlock. Blocks are drawn from the first keys on and walk from the last queries back,
// which under a causal mask leaves the shortest for the finish. `reversed` turns both round in all but the final group:
// each block then starts ahead of the one that it must follow, and never waits.
//
// In a batch of few waves, the blocks after the first wave start one by one, as ever shorter ones end. With `upward`
// they walk from their first queries on, which keeps them side by side, and take the tiles that they finish last.
#pragma once
#include "attention/backward_layout.cuh"
#include "attention/search.cuh"

struct KeyBlock {
    int region;  // negative once no work is left
    int kv_head, block;
    u32 split, splits, share;
    bool reversed, upward;
};

// For a whole warp, which must ask for rising numbers.
INLINE KeyBlock find_block(const Params& params, TileSearch<0>& search, u32 number) {
    const Order& order = params.order;
    const u32 each = params.sizes.kv_heads;
    // A batch has two lots: the units that are not split, and the others.
    Lot lot{0, 0, ceil_div(params.sizes.k_rows, BLOCK_N), 1, 0, true};
    u32 before = 0, units = each;  // ahead of the lot, and in it
    if (params.sizes.packed) {
        const auto count = [&](int index) {
            const Lot other = load_global(params.lots + index);
            return u32(other.blocks) * other.splits;
        };
        int index;
        u32 start, draws;
        if (!search.find(number / each, order.lots - 1, count, index, start, draws)) return {-1};
        lot = load_global(params.lots + index), number -= start * each;
        if (lot.region < 0) return {-1};
    } else if (number < order.unsplit * lot.blocks) {
        units = order.unsplit;
    } else {
        before = order.unsplit, units = each * params.sizes.sequences - before;
        lot.splits = order.splits, number -= before * lot.blocks;
    }
    const u32 splits = lot.splits, draws = lot.blocks * splits;  // of a unit
    if (number >= units * draws) return {-1};
    const u32 early = units - clamp(order.final_abreast / draws, 1u, units);
    const u32 usual = greater(order.abreast / draws, 1u);
    const u32 first = number < early * draws ? number / draws / usual * usual : early;
    const u32 width = first < early ? lesser(usual, early - first) : units - early;
    const bool reversed = order.reversed && first < early && lot.whole;
    const u32 place = (number - first * draws) / splits, unit = before + first + place % width;
    const int block = lot.first_block + (reversed ? lot.blocks - 1 - place / width : place / width);
    const int region = lot.region + unit / each;
    const bool upward = order.upward && number >= block_count();
    return {region, int(unit % each), block, number % splits, splits, lot.first_share + number, reversed, upward};
}

// The tile of `tokens` tokens from `token` on, of the `pack`-th PACK heads.
INLINE Step describe_step(const Params& params, const Region& region, KeyBlock drawn, int token, int tokens, int pack) {
    const int key = drawn.block * BLOCK_N;
    Step step;
    step.tokens = tokens, step.keys = lesser(region.keys - key, BLOCK_N);
    step.lower = greater(region.lower + token - key, -TOKENS);
    step.upper = clamp(region.upper + token - key, -TOKENS, BLOCK_N);
    step.batch = params.sizes.packed ? 0 : region.sequence, step.row = region.q_first + token, step.head = pack * PACK;
    step.key_row = region.k_first + key, step.kv_head = drawn.kv_head;
    step.split = {int(drawn.split), int(drawn.splits), int(drawn.share)};

    // Each sequence starts a strip of its own.
    const u64 rows_before = (i64(step.batch) * params.sizes.q_rows + step.row) * PACK;
    step.strip = pack * params.places.strips + rows_before / 16 + region.sequence;

    const int first_block = greater(region.lower + token, 0) / BLOCK_N;
    const int last_block = ceil_div(clamp(region.upper + token + tokens - 1, 0, region.keys), BLOCK_N) - 1;
    const int last_turn = tokens ? last_block - first_block : 0;
    step.turn = !tokens ? 0 : drawn.reversed ? last_block - drawn.block : drawn.block - first_block;
    const bool masked = lesser(step.upper, step.keys) < BLOCK_N || step.lower + TOKENS > 1;
    const bool hands_on = drawn.splits > 1 && (params.order.joins_later || drawn.split + 1 < drawn.splits);
    step.flags.bits = Flags::EXISTS | (step.turn > 0) * Flags::FOLLOWS | (step.turn == last_turn) * Flags::FINISHES |
                      masked * Flags::MASKED | hands_on * Flags::HANDS_ON;
    return step;
}

// Returns whether any row is coarse. A row past the tile's end gets weights of zero.
INLINE bool copy_statistics(const Params& params, Shared shared, u32 count, const Step& step) {
    u32 lane = lane_index();
    pin(lane);  // or what follows from it waits in registers, of which this warp has none to spare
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
    const bool leader = lane_index() == 0;
    TileSearch<0> search;
    u32 count = 0, odd = 0;
    const auto write = [&](const Step& step) {
        shared.step_ring().wait_empty(count);
        if (leader) store_shared(shared.step(count), step);
    };
    const auto publish = [&] {
        sync_warp();
        if (leader) barrier_arrive(shared.step_ring().full(count));
        ++count;
    };

    for (;;) {
        const KeyBlock drawn = find_block(params, search, shuffle(leader ? atomic_add(params.counters, 1) : 0, 0));
        if (drawn.region < 0) break;
        const Region region = load_global(params.regions + drawn.region);
        const int key = drawn.block * BLOCK_N, key_end = lesser(key + BLOCK_N, region.keys);
        if (key >= key_end) continue;

        // A split takes the tiles whose index leaves its own remainder. With none, it still has zeros to give.
        const u32 splits = drawn.splits, kv_head = drawn.kv_head, split = drawn.split;
        const u32 packs = u32(params.sizes.heads) / params.sizes.kv_heads / PACK;
        const auto tiles_before = [&](int tile) { return int((tile * packs + splits - 1 - split) / splits); };
        const int first = tiles_before(greater(key + 1 - region.upper, 0) / TOKENS);
        const int tiles = tiles_before(ceil_div(lesser(key_end - region.lower, region.queries), TOKENS)) - first;
        const int past_diagonal = tiles_before(ceil_div(greater(key_end + 1 - region.upper, 0), TOKENS));
        const int deferred = drawn.upward ? lesser(past_diagonal - first, tiles) : 0;
        const int before_half = tiles_before(greater(key + BLOCK_N / 2 + 1 - region.upper, 0) / TOKENS) - first;
        const bool rises = drawn.reversed || drawn.upward;
        const int halves = key_end - key <= BLOCK_N / 2 ? tiles : rises ? 0 : before_half;  // of the last steps

#pragma unroll 1
        for (int left = greater(tiles - 1, 0); left >= 0; --left) {
            int place = rises ? tiles - 1 - left + deferred : left;
            if (place >= tiles) place -= tiles;
            const u32 index = tiles ? (first + place) * splits + split : 0;
            const int token = index / packs * TOKENS, tokens = tiles ? lesser(region.queries - token, TOKENS) : 0;
            Step step = describe_step(params, region, drawn, token, tokens, kv_head * packs + index % packs);
            step.flags.bits |= odd | (left == 0) * Flags::CLOSES | (left == 1) * Flags::BEFORE_CLOSE;
            if (NARROW) step.flags.bits |= (left < halves) * Flags::HALF | (left == halves) * Flags::BEFORE_HALF;
            write(step);  // first: if this warp is short of registers, ptxas slows the consumers too
            if (copy_statistics(params, shared, count, step) && leader)
                store_shared(shared.step(count), Flags{step.flags.bits | Flags::COARSE});
            publish();
        }
        odd ^= Flags::ODD;
    }
    write({}), publish();
    let_next_kernel_start();
}
