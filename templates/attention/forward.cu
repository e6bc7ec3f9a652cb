// Attention forward: one persistent block on each SM, with 64 rows of queries for each consumer warpgroup.
//
// For 128 keys at head dim 128, a warpgroup's two products hold the tensor cores for 1024 clocks and its exponentials
// hold the special-function units for 512. So the softmax must run beside products. A step issues the scores of one
// block of keys together with the output of the block before, and starts to weigh the scores while that output is
// computed. Warpgroups issue in turn, so that one weighs while another multiplies. The tensor cores are then busy 93%
// of the time, and power sets the speed. At head dim 64 the softmax does, and three or four warpgroups share it.
//
// Steps run on across tiles: a tile's first scores go with the last output of the tile before. Short sequences, where
// a tile has one to four steps, therefore never drain the pipeline. A warpgroup with no rows in a tile, or none that
// sees a block, only lets the loads and its turn pass.
#include "attention/forward_output.cuh"
#include "attention/forward_pages.cuh"
#include "attention/forward_producers.cuh"
#include "attention/forward_rows.cuh"

constexpr int QK_STEPS = ceil_div(DIM, 16);

// Of the last blocks of keys, those that none of a warpgroup's queries sees. With no row to write, that is all of them.
INLINE int unseen_blocks(const Work& work, int group) {
    if (first_token(group) >= work.stored) return last_block(work) + 1;
    const int seen = clamp(work.keys.upper + first_token(group) + TOKENS - 1, 1, greater(work.keys.count, 1));
    return last_block(work) - u32(seen - 1) / BLOCK_N;
}

template <typename Ring, int COUNT> INLINE void let_pass(Ring ring, Slot<COUNT>& slot) {
    ring.wait_full(slot), sync_warp();
    ring.release(slot.stage), slot.next();
}

INLINE void attend(const Params& params, Shared shared, int group) {
    float scores[BLOCK_N / 2] = {}, output[V_DIM / 2] = {};
    float factors[2] = {};  // that the output's two rows are next multiplied by
    u32 weights[PARTS][BLOCK_N / 4] = {};
    KeyScale k_scale{params.scaling};
    bool accumulate = false;
    Softmax softmax;
    VisibleKeys keys{};
    int block = 0;  // of the keys being scored, counting down
    Slot<Q_STAGES> q_slot;
    Slot<STAGES> k_slot, v_slot;
    const auto q_ring = shared.q_ring(group);

    const auto take_turn = [&] { if (WARPGROUPS > 1) named_sync(1 + group, 256); };
    const auto pass_turn = [&] { if (WARPGROUPS > 1) named_arrive(1 + (group + 1) % WARPGROUPS, 256); };

    const auto issue_scores = [&] {
        QTile q = shared.q(group, q_slot.stage);
        // Opaque, or its descriptors would hold registers.
        if constexpr (PARTS == 2 || ((SCALED || BY_ROWS) && V_DIM > 192)) q.address = shuffle(q.address, 0);
        const KTile k = shared.k(k_slot.stage);
        shared.k_ring().wait_full(k_slot);
        take_turn();
        pin(scores), pin(output);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < PRODUCTS * QK_STEPS; ++i) {
            const int step = i % QK_STEPS, product = i / QK_STEPS;
            Wgmma<BLOCK_N, Element, Element>::from_shared<false, false>(
                scores, q.k_major(0, step + product / 2 * QK_COLUMNS / 16),
                k.k_major(0, step + product % 2 * QK_COLUMNS / 16), i > 0);
        }
        wgmma_commit();
    };

    const auto issue_output = [&] {
        const VTile v = shared.v(v_slot.stage);
        shared.v_ring().wait_full(v_slot);
        pin(weights), pin(output);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < PRODUCTS * BLOCK_N / 16; ++i) {
            const int step = i / PRODUCTS, product = i % PRODUCTS;
            const auto add = [&](auto columns, int first) {
                Wgmma<columns.value, Value, Value>::template from_registers<true>(
                    output + first / 2, weights[product / 2] + 4 * step,
                    v.mn_major(product % 2 * V_COLUMNS + first, step), accumulate || i);
            };
            add(Int<V_PIECE>{}, 0);
            if constexpr (V_PIECE < V_DIM) add(Int<V_PIECE < V_DIM ? V_DIM - V_PIECE : V_PIECE>{}, V_PIECE);
        }
        wgmma_commit();
    };

    const auto weigh_scores = [&](auto first) {
        wgmma_wait<1>();
        pin(scores);
        shared.k_ring().release(k_slot.stage), k_slot.next();
        if (block == 0) {
            if constexpr (!STAGED) q_ring.release(q_slot.stage);
            q_slot.next();
        }
        k_scale.apply(scores);
        transform_scores<SCORE, PARTS == 2>(scores, k_scale.scaling);
        const int key = block * BLOCK_N, tokens[2] = {int(own_row(0) / PACK), int(own_row(1) / PACK)};
        if (key + BLOCK_N > lesser(keys.upper, keys.count))
            hide<false>(scores, lesser(keys.upper + tokens[0], keys.count) - key,
                        lesser(keys.upper + tokens[1], keys.count) - key);
        if (WINDOWED && key < keys.lower + TOKENS - 1)
            hide<true>(scores, keys.lower + tokens[0] - key, keys.lower + tokens[1] - key);
        const bool rescale = softmax.weigh<first.value>(scores, k_scale.scaling, factors);
        // Never true: it is here because ptxas moves most exponentials past the next wait unless a branch needs them.
        // Up to 128 columns that move gains 5%, since the output is nearly done and rounding then runs beside them.
        if (V_DIM > 128 && softmax.sum[0] + softmax.sum[1] < 0) shared.v_ring().wait_full(v_slot);
        return rescale;
    };

    const auto finish_output = [&](bool release) {
        wgmma_wait<0>();
        pin(output), pin(weights);
        if (release) shared.v_ring().release(v_slot.stage), v_slot.next();
    };

    const auto close_softmax = [&](u32 count) {
        k_scale.restore(softmax);
        write_totals(params, shared.read_work(count), group, softmax, factors);
    };

    const auto close_tile = [&](u32 count) {
        const u32 stage = count % Q_STAGES;
        write_output(params, shared.read_work(count), group, output, factors, {shared.q(group, stage).address});
        if constexpr (STAGED) q_ring.release(stage);
    };

    if (group == WARPGROUPS - 1) pass_turn();
    bool pending = false;  // whether the tile before awaits its last output
    for (u32 count = 0;; ++count) {
        const Work work = shared.await_work(count);
        keys = work.keys, block = last_block(work);
        const int skipped = WARPGROUPS > 1 && !BY_ROWS ? unseen_blocks(work, group) : 0;  // BY_ROWS, it would spill
        if (ballot(!work.exists() || skipped)) {
            take_turn();
            if (pending) {
                issue_output();
                pass_turn();
                close_softmax(count - 1);
                finish_output(true);
                close_tile(count - 1);
            } else {
                pass_turn();
            }
            pending = false;
            if (!work.exists()) break;
#pragma unroll 1
            for (int left = skipped;;) {
                let_pass(shared.k_ring(), k_slot), let_pass(shared.v_ring(), v_slot);
                if (!ballot(--left)) break;
                take_turn(), pass_turn();
            }
            sync_warp();
            if (ballot((block -= skipped) < 0)) {
                let_pass(q_ring, q_slot);
                continue;
            }
        }
        keys.lower += first_token(group), keys.upper += first_token(group);
        const float own_scale = scale_of(work, params.k_scale, params.k_scale_strides);
        q_ring.wait_full(q_slot);

        // With no output pending, computing one anyway saves a third copy of the step.
        issue_scores();
        issue_output();
        pass_turn();
        if (pending) close_softmax(count - 1);
        k_scale.set(params.scaling, own_scale);
        weigh_scores(Int<true>{});
        finish_output(pending);
        round_to_operand<Value>(scores, weights);
        if (pending) close_tile(count - 1);
        pending = true;
        sync_warp();  // or ptxas takes the loop for divergent, and keeps descriptors out of uniform registers

        for (accumulate = false; block > 0; accumulate = true) {
            --block;
            issue_scores();
            issue_output();
            pass_turn();
            const bool rescale = weigh_scores(Int<false>{});
            finish_output(true);
            round_to_operand<Value>(scores, weights);
            if (rescale) {
#pragma unroll
                for (int i = 0; i < V_DIM / 2; ++i) output[i] *= factors[row_of(i)];
            }
        }
    }

    if (group == 0) take_turn();  // the one that was passed last
}

KERNEL(Params, params) {
    const Shared shared{shared_base()};
    const int warp = shuffle(thread_index() / 32, 0);
    if (warp == 0 && elect_one()) {
        shared.init(BY_ROWS ? 4 : 1);
        fence_barrier_init();
    } else if (warp == 1 && elect_one()) {
        prefetch_map(params.q_map), prefetch_map(params.k_map), prefetch_map(params.v_map);
        if (!CACHED && params.keys.offsets) prefetch_keys(params);
    }
    params.queries.prefetch(params.shape.sequences), params.keys.prefetch(params.shape.sequences);
    if constexpr (CLUSTER > 1) sync_cluster();
    else sync_block();
    wait_for_previous_kernel();

    if (BY_ROWS && warp >= 4 + 4 * WARPGROUPS) {
        if constexpr (BY_ROWS) shrink_registers<LOADER_REGISTERS>(), load_rows(params, shared);
    } else if (warp >= 4) {
        if constexpr (WARPGROUPS > 1) grow_registers<CONSUMER_REGISTERS>();
        attend(params, shared, warp / 4 - 1);
    } else {
        if constexpr (WARPGROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 0) {
            find_work(params, shared);
        } else if (warp == 1) {
            if (elect_one()) move_queries(params, shared);
        } else if constexpr (PAGED) {
            if (BY_ROWS) return;
            if (warp == 2) PageLoader<true>{params, shared}.run();
            else PageLoader<false>{params, shared}.run();
        } else if (elect_one()) {
            if (warp == 2) load_blocks<true>(params, shared);
            else load_blocks<false>(params, shared);
        }
    }
}
