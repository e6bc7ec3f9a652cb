// Attention forward: one persistent block on each SM, with 64 rows of queries for each consumer warpgroup.
//
// For 128 keys at head dim 128, a warpgroup's two products hold the tensor cores for 1024 clocks and its exponentials
// hold the special-function units for 512. So the softmax must run beside products, and it does twice over. A step
// issues the scores of one block of keys together with the output of the block before, and weighs the scores while
// that output is computed. And warpgroups issue in turn, so that one weighs while another multiplies.
//
// Steps run on across tiles: a tile's first scores go with the last output of the tile before. Short sequences, where
// a tile has one to four steps, therefore never drain the pipeline.
#include "attention/forward_output.cuh"
#include "attention/forward_producers.cuh"

template <typename T, int COUNT> INLINE void pin(T (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// With two parts, the products are high x high, high x low and low x high.
constexpr int PRODUCTS = 2 * PARTS - 1, QK_STEPS = ceil_div(DIM, 16);

INLINE void attend(const Params& params, Shared shared, int group) {
    float scores[BLOCK_N / 2] = {}, output[V_DIM / 2] = {}, factors[2] = {};
    u32 weights[PARTS][BLOCK_N / 4], queries[Q_IN_REGISTERS ? QK_STEPS : 1][4];
    Softmax softmax;
    Slot<STAGES> k_slot, v_slot;
    Slot<Q_STAGES> q_slot;
    const auto q_ring = shared.q_ring(group);
    VisibleKeys keys;
    u32 count = 0;
    int block;
    bool accumulate = false;

    const auto take_turn = [&] { if constexpr (TURNS) named_sync(1 + group, 256); };
    const auto pass_turn = [&] { if constexpr (TURNS) named_arrive(group + 1 == WARPGROUPS ? 1 : 2 + group, 256); };

    const auto open_tile = [&] {
        const Work work = shared.await_work(count);
        if (!work.exists()) return false;
        keys = work.keys, block = last_block(work);
        keys.lower += first_token(group), keys.upper += first_token(group);
        q_ring.wait_full(q_slot);
        if constexpr (Q_IN_REGISTERS) {
#pragma unroll
            for (int step = 0; step < QK_STEPS; ++step)
                load_matrices(fragment_address(shared.q(group, q_slot.stage), step), queries[step]);
        }
        return true;
    };

    const auto issue_scores = [&] {
        using Product = Wgmma<BLOCK_N, Element, Element>;
        const QTile q = shared.q(group, q_slot.stage);
        const KTile k = shared.k(k_slot.stage);
        shared.k_ring().wait_full(k_slot);
        take_turn();
        pin(scores), pin(output);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < PRODUCTS * QK_STEPS; ++i) {
            const int step = i % QK_STEPS, product = i / QK_STEPS;
            const u64 b = k.k_major(0, step + product % 2 * QK_COLUMNS / 16);
            if constexpr (Q_IN_REGISTERS) Product::from_registers<false>(scores, queries[step], b, i > 0);
            else Product::from_shared<false, false>(scores, q.k_major(0, step + product / 2 * QK_COLUMNS / 16), b, i > 0);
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
            Wgmma<V_DIM, Element, Element>::from_registers<true>(
                output, weights[product / 2] + 4 * step, v.mn_major(product % 2 * V_COLUMNS, step), accumulate || i > 0);
        }
        wgmma_commit();
    };

    const auto weigh_scores = [&](auto first) {
        pin(scores);
        shared.k_ring().release(k_slot.stage), k_slot.next();
        if (Q_IN_REGISTERS ? first.value : block == 0) {
            if constexpr (!STAGED) q_ring.release(q_slot.stage);
            q_slot.next();
        }
        if constexpr (SCORE != Score::product) {
#pragma unroll
            for (float& score : scores) {
                score *= params.scaling.inner;
                if constexpr (SCORE == Score::capped) score = soft_cap<PARTS == 2>(score);
            }
        }
        const int key = block * BLOCK_N, tokens[2] = {int(own_row(0) / PACK), int(own_row(1) / PACK)};
        if (key + BLOCK_N > lesser(keys.upper, keys.count))
            hide<false>(scores, lesser(keys.upper + tokens[0], keys.count) - key,
                        lesser(keys.upper + tokens[1], keys.count) - key);
        if (WINDOWED && key < keys.lower + TOKENS - 1)
            hide<true>(scores, keys.lower + tokens[0] - key, keys.lower + tokens[1] - key);
        return softmax.weigh<first.value>(scores, params.scaling, factors);
    };

    const auto finish_output = [&] {
        // Never true. Without a branch that needs the exponentials, ptxas puts them after the wait.
        if (OVERLAP && softmax.sum[0] + softmax.sum[1] < 0) shared.v_ring().wait_full(v_slot);
        wgmma_wait<0>();
        pin(output), pin(weights);
        shared.v_ring().release(v_slot.stage), v_slot.next();
    };

    const auto round_weights = [&] {
#pragma unroll
        for (int i = 0; i < BLOCK_N / 4; ++i) {
            const float first = scores[2 * i], second = scores[2 * i + 1];
            const u32 high = weights[0][i] = pack<Element>(first, second);
            if constexpr (PARTS == 2)
                weights[1][i] = pack<Element>(first - float_from_bits(high << 16), second - float_from_bits(high & ~0xFFFFu));
        }
    };

    const auto closing = [&] { return load_shared<Work>(shared.work(count - 1)); };
    const auto close_softmax = [&] { write_totals(params, closing(), group, softmax, factors); };
    const auto close_tile = [&] {
        const u32 stage = (count - 1) % Q_STAGES;
        write_output(params, closing(), group, output, factors, {shared.q(group, stage).address});
        if constexpr (STAGED) q_ring.release(stage);
        sync_warp();
        accumulate = false;
    };

    if (!open_tile()) return;
    if (group == WARPGROUPS - 1) pass_turn();
    issue_scores();
    pass_turn();
    wgmma_wait<0>();
    weigh_scores(Int<true>{});
    round_weights();

    while (true) {
        while (block > 0) {
            --block;
            issue_scores();
            issue_output();
            pass_turn();
            wgmma_wait<1>();
            const bool rescale = weigh_scores(Int<false>{});
            finish_output();
            round_weights();
            if (rescale) {
#pragma unroll
                for (int i = 0; i < V_DIM / 2; ++i) output[i] *= factors[row_of(i)];
            }
            accumulate = true;
        }

        ++count;
        if (!open_tile()) break;
        issue_scores();
        issue_output();
        pass_turn();
        close_softmax();
        wgmma_wait<1>();
        weigh_scores(Int<true>{});
        finish_output();
        round_weights();
        close_tile();
    }

    take_turn();
    issue_output();
    if (group != WARPGROUPS - 1) pass_turn();
    close_softmax();
    finish_output();
    close_tile();
}

KERNEL(Params, params) {
    const Shared shared{shared_base()};
    const int warp = shuffle(thread_index() / 32, 0);
    if (warp == 0 && elect_one()) {
        shared.init();
        fence_barrier_init();
    } else if (warp == 1 && elect_one()) {
        prefetch_map(params.q_map), prefetch_map(params.k_map), prefetch_map(params.v_map);
    }
    if constexpr (CLUSTER > 1) sync_cluster();
    else sync_block();
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (warp >= 4) {
        if constexpr (WARPGROUPS > 1) grow_registers<CONSUMER_REGISTERS>();
        attend(params, shared, warp / 4 - 1);
    } else {
        if constexpr (WARPGROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
        if (warp == 0) find_work(params, shared);
        else if (elect_one()) {
            if (warp == 1) move_queries(params, shared);
            else if (warp == 2) load_blocks<true>(params, shared);
            else load_blocks<false>(params, shared);
        }
    }
}
