// Attention over a cache for few queries, where the time goes into reading the keys.
//
// At 3 TB/s an SM gets 64 keys and values of head dim 128 every 2500 clocks. One warpgroup scores, weighs and sums them
// for 64 rows in about half that, one thing after the other. So the consumer is plain, its rows beyond the real ones
// are free, and the effort goes into keeping loads in flight on every SM, across the ends of sequences too.
//
// A LATENT cache has 512 columns of values, which is too many for one warpgroup's registers. A second one then takes
// the first one's weights, and sums the upper half.
#include "attention/decode_producers.cuh"

constexpr int COLUMNS = V_DIM / CONSUMERS;

// Which of the tile's rows is the thread's first or second.
INLINE int own_row(int row) { return u32(thread_index()) % 128 / 32 * 16 + u32(thread_index()) % 32 / 4 + 8 * row; }

template <typename T, int COUNT> INLINE void pin(T (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

INLINE void hide_unseen(float (&scores)[BLOCK_N / 2], const Work& work, int key) {
    const VisibleKeys& keys = work.keys;
    const int tokens[2] = {work.rows.token(own_row(0)), work.rows.token(own_row(1))};
    if (key + BLOCK_N > lesser(keys.upper + work.rows.token(0), keys.count))
        hide<false>(scores, lesser(keys.upper + tokens[0], keys.count) - key,
                    lesser(keys.upper + tokens[1], keys.count) - key);
    if (key < keys.lower + work.rows.token(63))
        hide<true>(scores, keys.lower + tokens[0] - key, keys.lower + tokens[1] - key);
}

// Writes what is known of the thread's two rows but their output, and gives the factors for that.
INLINE void write_totals(const Params& params, const Work& work, const Softmax& softmax, float (&factors)[2]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        const float reference = softmax.reference[row], sum = whole_sum(softmax, row);
        const bool writes = own_row(row) < work.rows.count && thread_index() % 4 == 0;
        factors[row] = work.v_scale;
        if (work.piece == WHOLE)
            factors[row] *= finish_row(params, work.rows, own_row(row), row_total(reference, sum, params.scaling), writes);
        else if (writes)
            store_global(&scratch_of(params, block_index()).totals[work.piece][own_row(row)], {reference, sum});
    }
}

INLINE void write_output(const Params& params, const Work& work, int first_column, const float (&output)[COLUMNS / 2],
                         const float (&factors)[2]) {
    const int pair = first_column / 2 + u32(thread_index()) % 4;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
        if (own_row(row) >= work.rows.count) continue;
        const auto scaled = [&](int chunk, int half) { return output[4 * chunk + 2 * row + half] * factors[row]; };
        if (work.piece == WHOLE) {
            u32* const to = reinterpret_cast<u32*>(params.out + work.rows.offset(params.out_strides, own_row(row)));
#pragma unroll
            for (int chunk = 0; chunk < COLUMNS / 8; ++chunk)
                store_global(to + pair + 4 * chunk, pack<Element>(scaled(chunk, 0), scaled(chunk, 1)));
        } else {
            Float2* const to = reinterpret_cast<Float2*>(scratch_of(params, block_index()).outputs[work.piece][own_row(row)]);
#pragma unroll
            for (int chunk = 0; chunk < COLUMNS / 8; ++chunk)
                store_global(to + pair + 4 * chunk, {scaled(chunk, 0), scaled(chunk, 1)});
        }
    }
}

template <bool LEADS> INLINE void attend(const Params& params, Shared shared, int warp) {
    constexpr int FIRST_COLUMN = LEADS ? 0 : COLUMNS;
    float scores[BLOCK_N / 2] = {}, output[COLUMNS / 2] = {}, factors[2] = {};
    u32 weights[BLOCK_N / 4] = {};
    Softmax softmax;
    Slot<Q_STAGES> q_slot;
    Slot<STAGES> slot;

    const auto compute_scores = [&] {
        const QTile q = shared.q(q_slot.stage);
        const KTile k = shared.k(slot.stage);
        pin(scores);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < ceil_div(DIM, 16); ++i)
            Wgmma<BLOCK_N, Element, Element>::from_shared<false, false>(scores, q.k_major(0, i), k.k_major(0, i), i > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin(scores);
    };

    // Both return whether the output so far must be multiplied by `factors`.
    const auto weigh_scores = [&](const Work& work, int step) {
        if constexpr (NARROW) {
#pragma unroll
            for (float& score : scores) score *= work.k_scale;
        }
        transform_scores<SCORE, false>(scores, params.scaling);
        hide_unseen(scores, work, step * BLOCK_N);
        const bool rescale = step == work.begin ? softmax.weigh<true>(scores, params.scaling, factors)
                                                : softmax.weigh<false>(scores, params.scaling, factors);
#pragma unroll
        for (int i = 0; i < BLOCK_N / 4; ++i) weights[i] = pack<Element>(scores[2 * i], scores[2 * i + 1]);
        return rescale;
    };

    const auto take_weights = [&] {
#pragma unroll
        for (int i = 0; i < BLOCK_N / 16; ++i) {
            const Words4 four = load_shared<Words4>(shared.weights(slot.stage, i));
#pragma unroll
            for (int j = 0; j < 4; ++j) weights[4 * i + j] = four.word[j];
        }
        const Float2 pair = load_shared<Float2>(shared.step_factors(slot.stage));
        factors[0] = pair.x, factors[1] = pair.y;
        return ballot((pair.x != 1) | (pair.y != 1)) != 0;
    };

    const auto hand_weights = [&](bool rescale) {
        named_sync(1, 128);  // every warp is done with the panel that they replace
#pragma unroll
        for (int i = 0; i < BLOCK_N / 4; i += 4)
            store_shared(shared.weights(slot.stage, i / 4), Words4{weights[i], weights[i + 1], weights[i + 2], weights[i + 3]});
        store_shared(shared.step_factors(slot.stage), rescale ? Float2{factors[0], factors[1]} : Float2{1, 1});
        sync_warp();
        if (thread_index() % 32 == 0) barrier_arrive(shared.weighed(slot.stage));
    };

    const auto add_values = [&](bool accumulate) {
        const VTile v = shared.v(slot.stage);
        pin(weights), pin(output);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < BLOCK_N / 16; ++i)
            Wgmma<COLUMNS, Element, Element>::from_registers<true>(output, weights + 4 * i, v.mn_major(FIRST_COLUMN, i),
                                                                   accumulate || i);
        wgmma_commit();
        wgmma_wait<0>();
        pin(weights), pin(output);
    };

    for (u32 count = 0;; ++count, q_slot.next()) {
        const Work work = shared.await_work(count);
        if (!work.exists()) break;
        const bool has_rows = 16 * warp < work.rows.count;
        for (int step = work.begin; step < work.end; ++step, slot.next()) {
            if constexpr (NARROW && !LEADS) widen_stage<Cached>(shared, slot);
            shared.ring().wait_full(slot);
            bool rescale;
            if constexpr (LEADS) {
                compute_scores();
                if (step == work.end - 1) shared.q_ring().release(q_slot.stage);
                rescale = has_rows && weigh_scores(work, step);
                if constexpr (LATENT) hand_weights(rescale);
            } else {
                barrier_wait(shared.weighed(slot.stage), slot.phase);
                rescale = take_weights();
            }
            if (rescale) {
#pragma unroll
                for (int i = 0; i < COLUMNS / 2; ++i) output[i] *= factors[row_of(i)];
            }
            add_values(step > work.begin);
            shared.ring().release(slot.stage);
        }

        if (LEADS && has_rows) write_totals(params, work, softmax, factors);
        if constexpr (LATENT) {
            if constexpr (LEADS) store_shared(shared.final_factors(count), Float2{factors[0], factors[1]});
            named_sync(2, 256);
            const Float2 pair = load_shared<Float2>(shared.final_factors(count));
            factors[0] = pair.x, factors[1] = pair.y;
        }
        write_output(params, work, FIRST_COLUMN, output, factors);
        sync_warp();
    }
}

KERNEL(Params, params) {
    const Shared shared{shared_base()};
    const int warp = shuffle(thread_index() / 32, 0), group = warp / 4;
    const Member member(params.batch);
    if (warp == 1 && elect_one()) shared.init();
    prefetch_tables(params);
    wait_for_previous_kernel();
    const Start start = find_start(params, shared, member.team);

    if (group >= 1 && group <= CONSUMERS) {
        if constexpr (THREADS > 256) grow_registers<216>();
        if (group == 1) attend<true>(params, shared, warp % 4);
        else if constexpr (LATENT) attend<false>(params, shared, warp % 4);
    } else {
        if constexpr (THREADS > 256) shrink_registers<72>();
        if (warp == 0) find_pages(params, shared, member, start);
        else if (group == 0) load_tiles(params, shared, member);
        else if constexpr (NARROW && !LATENT) widen_stages<Cached>(shared);
    }
}
