// What the two backward kernels share: the loads, the turns, the softmax's derivative, and the roles of the warps.
#pragma once
#include "attention/backward_steps.cuh"

// How many steps and blocks of keys came before a step, and whether it is its block's first.
struct Progress {
    u32 steps = 0, blocks = 0;
    bool opens = true;
};

// For a whole producer warp. That keeps its state in uniform registers, and lets it sleep on a barrier, where a lone
// lane would spin.
template <typename Act> INLINE void follow_steps(Shared shared, Act act) {
#pragma unroll 1
    for (Progress at;; ++at.steps) {
        const Step step = shared.await_step(at.steps);
        if (!step.flags.has(Flags::EXISTS)) return;
        shared.step_ring().release(at.steps);
        sync_warp();
        act(step, at);
        at.opens = step.flags.has(Flags::CLOSES), at.blocks += at.opens;
    }
}

template <typename Act> INLINE void in_one_lane(Act act) {
    if (elect_one()) act();
    sync_warp();
}

INLINE void load_tiles(const Params& params, Shared shared) {
    const auto prefetch = [](int panels, const TensorMap& map, Rows rows) {
        in_one_lane([&] {
#pragma unroll 1
            for (int panel = 0; panel < panels; ++panel) tma_prefetch(map, rows.at(panel * 64, 0));
        });
    };
    const auto load = [](auto tile, const TensorMap& map, Rows rows, auto ring, u32 count, Eviction eviction) {
        ring.wait_empty(count);
        in_one_lane([&] {
            barrier_arrive_expecting(ring.full(count), tile.BYTES);
#pragma unroll
            for (int panel = 0; panel < tile.PANELS; ++panel)
                tma_load(tile.box(panel), map, rows.at(panel * 64, 0), ring.full(count), eviction);
        });
    };
    follow_steps(shared, [&](const Step& step, Progress at) {
        const auto queries = [&](Strides of) { return Rows(of, step.batch, step.row, step.head, step.tokens); };
        const auto keys = [&](Strides of) { return Rows(of, step.batch, step.key_row, step.kv_head, step.keys); };
        if (at.opens && at.blocks) {  // the block before leaves their memory only when they are needed
            prefetch(KTile::PANELS, params.k_map, keys(params.k_strides));
            prefetch(VTile::PANELS, params.v_map, keys(params.v_strides));
        }
        const Eviction reuse = step.flags.has(Flags::FINISHES) ? Eviction::first : Eviction::normal;
        load(shared.q(at.steps), params.q_map, queries(params.q_strides), shared.q_ring(), at.steps, reuse);
        load(shared.dout(at.steps), params.dout_map, queries(params.dout_strides), shared.dout_ring(), at.steps, reuse);
        if (at.opens) {
            load(shared.v(), params.v_map, keys(params.v_strides), shared.v_ring(), at.blocks, Eviction::first);
            load(shared.k(), params.k_map, keys(params.k_strides), shared.k_ring(), at.blocks, Eviction::first);
        }
    });
}

// For a whole warp. Unless strict, additions go in any order once the first turn has stored its sums.
INLINE void wait_for_turn(const Params& params, const Step& step) {
    if (!step.flags.has(Flags::FOLLOWS)) return;
    const bool after_all = params.order.strict || step.flags.has(Flags::FINISHES);
    wait_for_counter(params.counters + 1 + step.strip, after_all ? step.turn : 1);
    fence_async_global();
}

// For a whole warp that has read sums for the last time. L2 would otherwise keep them, and then write them to memory.
INLINE void discard_sums(void* sums, int bytes) {
#pragma unroll 1
    for (int line = 0; line < bytes / LINE_BYTES; line += 32)
        discard_line(static_cast<char*>(sums) + (line + lane_index()) * LINE_BYTES);
}

INLINE void end_turn(const Params& params, const Step& step) { raise_counter(params.counters + 1 + step.strip); }

// Counts the shares of a step's block of keys that have been stored.
INLINE u32* arrivals(const Params& params, const Step& step) {
    return params.counters + params.places.arrivals + step.split.share - step.split.index;
}

// For a consumer warp at the end of a block, with dK and dV as `total(0)` to `total(COUNT - 1)`. The last split adds
// the others' shares to its own, in a fixed order. It was drawn after them, so it too waits only for work that is
// running. A courier counts a share's arrival, since that takes microseconds. With `joins_later`, all splits hand on.
template <int COUNT, typename Total> INLINE void join_splits(const Params& params, const Step& step, Total total) {
    static_assert(sizeof(Share) == 256 * COUNT * sizeof(float));
    const auto words_of = [&](int share) { return params.shares[share].words + (thread_index() - 128); };
    const int others = shuffle(step.split.index, 0);
    if (step.flags.has(Flags::HANDS_ON)) {
        Float4* const own = words_of(step.split.share);
#pragma unroll
        for (int i = 0; i < COUNT; i += 4)
            store_global(own + i / 4 * 256, {total(i), total(i + 1), total(i + 2), total(i + 3)});
    } else if (others) {
        wait_for_counter(arrivals(params, step), others);
#pragma unroll 1
        for (int back = others; back; --back) {
#pragma unroll
            for (int i = 0; i < COUNT; i += 4) {
                const Float4 share = load_global(words_of(step.split.share - back) + i / 4 * 256);
                total(i) += share.x, total(i + 1) += share.y, total(i + 2) += share.z, total(i + 3) += share.w;
            }
        }
    }
}

// Issues left x right^T over WIDTH columns of two tiles, from the given row of each on.
template <int WIDTH, int COUNT, typename Left, typename Right>
INLINE void issue_scores(float (&scores)[COUNT], Left left, int left_row, Right right, int right_row) {
    constexpr int SLICES = ceil_div(WIDTH, 16), PART_SLICES = 4 * Left::PANELS / PARTS;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < PRODUCTS * SLICES; ++i) {
        const int slice = i / PRODUCTS, product = i % PRODUCTS;
        Wgmma<2 * COUNT, Element, Element>::template from_shared<false, false>(
            scores, left.k_major(left_row, slice + product / 2 * PART_SLICES),
            right.k_major(right_row, slice + product % 2 * PART_SLICES), i > 0);
    }
    wgmma_commit();
}

// Issues dS K for 64 rows and 64 columns of dQ.
INLINE void issue_dq(float (&dq)[32], ScoreTile dscores, int row, KTile k, int column) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < PRODUCTS * BLOCK_N / 16; ++i) {
        const int slice = i / PRODUCTS, product = i % PRODUCTS;
        Wgmma<64, Element, Element>::from_shared<true, true>(
            dq, dscores.mn_major(row + product / 2 * BLOCK_M, slice),
            k.mn_major(column + product % 2 * QK_COLUMNS, slice), i > 0);
    }
    wgmma_commit();
}

// A warp's panel of a strip is eight runs of 512 bytes, each with four accumulators of every lane.
constexpr int RUN_BYTES = 512;
INLINE Float4 run_of(const float (&dq)[32], int run) {
    return {dq[4 * run], dq[4 * run + 1], dq[4 * run + 2], dq[4 * run + 3]};
}
INLINE void add_run(float (&dq)[32], int run, Float4 sums) {
    dq[4 * run] += sums.x, dq[4 * run + 1] += sums.y, dq[4 * run + 2] += sums.z, dq[4 * run + 3] += sums.w;
}

// Turns q.k into weights, and dout.v into the gradient of q.k short of the scale. `issue_gradients` starts that product
// once EARLY of the weights are done.
// `Statistics(address)` starts to load a tile's LSE or delta, and its [i] is the value for accumulator i's query.
template <int EARLY, int COUNT, typename Statistics, typename Mask, typename Issue>
INLINE void differentiate_softmax(float (&scores)[COUNT], float (&gradients)[COUNT], Scaling scaling, Shared shared,
                                  u32 count, Flags flags, Statistics lse, Mask mask, Issue issue_gradients) {
    static_assert(!(CAPPED && EARLY), "a cap's slope comes from the scores, before they become weights");
    const auto exponent = [&](int i) { return multiply_add(scores[i], scaling.exponent, -lse[i]); };
    const auto weigh = [&](int begin, int end) {
        // The branch also keeps ptxas from moving the exponentials past the wait.
        if (flags.has(Flags::COARSE)) {  // a score within rounding of the LSE has all the weight
#pragma unroll
            for (int i = begin; i < end; ++i)
                scores[i] = fast_exp2(exponent(i) > absolute(lse[i]) * -0x1p-21f ? 0 : exponent(i));
        } else {
#pragma unroll
            for (int i = begin; i < end; ++i) scores[i] = fast_exp2(exponent(i));
        }
    };
    const auto centre = [&] {
        const Statistics delta(shared.delta(count));
        wgmma_wait<0>();
        pin(gradients);
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            gradients[i] -= delta[i];
            if (CAPPED) gradients[i] *= multiply_add(-scores[i], scores[i], 1);
        }
    };

    if (!EARLY) issue_gradients();
    transform_scores<SCORE, PARTS == 2>(scores, scaling);
    if (CAPPED) centre(), pin(gradients);
    if (flags.has(Flags::MASKED)) mask(shared.read_step(count));
    if (EARLY) weigh(0, EARLY), issue_gradients();
    weigh(EARLY, COUNT);
    if (!CAPPED) centre();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) gradients[i] *= scores[i];
}

// Each kernel defines these: for its two consumer warpgroups, and for its two couriers, a warp each.
INLINE void differentiate(const Params& params, Shared shared, int group);
INLINE void send_gradients(const Params& params, Shared shared, u32 courier);

KERNEL(Params, params) {
    const Shared shared{shared_base()};
    const int warp = shuffle(thread_index() / 32, 0);
    if (warp == 0 && elect_one()) {
        shared.init();
        fence_barrier_init();
    } else if (warp == 1 && elect_one()) {
        prefetch_map(params.q_map), prefetch_map(params.dout_map);
        prefetch_map(params.k_map), prefetch_map(params.v_map);
    }
    sync_block();
    wait_for_previous_kernel();

    if (warp >= 4) {
        grow_registers<240>();
        differentiate(params, shared, warp / 4 - 1);
    } else {
        shrink_registers<24>();
        if (warp == 0) lay_out_steps(params, shared);
        else if (warp == 1) load_tiles(params, shared);
        else send_gradients(params, shared, warp - 2);
    }
}
