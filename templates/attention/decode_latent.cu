// Decode for multi-head latent attention: keys of 576 columns, whose first 512 are also the values.
//
// With 128 heads on each key the tensor cores set the speed, so this takes wgmma and 64 rows. Their output is too much
// for one warpgroup's registers. The first scores the keys, hands the weights to the second, and each sums half of the
// columns. A step holds the tensor cores for 2200 clocks and takes about 3000, while the next one loads. With 16 heads
// the loads take 5700, and the padding is free.
#include "attention/decode_producers.cuh"
#include "attention/fragments.cuh"

constexpr int COLUMNS = V_DIM / 2;

// Named barriers. The last is one for each stage.
enum Meeting { CALLED = 1, ANSWERED, SCORED, WEIGHED };

// The warpgroups run different copies of the code, and all that wait on one barrier must do so at one instruction.
template <bool LEADS> INLINE void meet() {
    if constexpr (LEADS) named_sync(CALLED, 256), named_arrive(ANSWERED, 256);
    else named_arrive(CALLED, 256), named_sync(ANSWERED, 256);
}

// What a thread of the first warpgroup hands to its twin in the second. The weights take the place of the keys' last
// panel, which is not part of the values. Factors have a place for each stage, and two for those that end a tile.
struct Handover {
    static_assert((STAGES + 2) * 128 * sizeof(Float2) == EXCHANGE_BYTES);

    Shared shared;
    u32 thread = u32(thread_index()) % 128;

    INLINE u32 weights(u32 stage, int i) const {
        return shared.k(stage).box(KTile::PANELS - 1) + (128 * i + thread) * 16;
    }
    INLINE u32 factors(u32 place) const { return shared.exchange() + (128 * place + thread) * 8; }
};

// Of the thread's first or second row, 16 bytes at a time. For the output a quad trades its pairs, so that each lane
// has eight adjacent columns. A piece keeps the order of the registers.
template <typename T, bool WHOLE>
INLINE void write_rounded(Words4* to, bool present, const float (&output)[COLUMNS / 2], int half, float factor) {
#pragma unroll
    for (int first = 0; first < COLUMNS / 8; first += 4) {
        Words4 words;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float* const pair = output + 4 * (first + i) + 2 * half;
            words.word[i] = pack<T>(pair[0] * factor, pair[1] * factor);
        }
        if constexpr (WHOLE) transpose_in_quad(words.word);
        if (present) store_global(to + first + lane_index() % 4, words);
    }
}

INLINE void write_output(const Params& params, const Work& work, int first_column, const float (&output)[COLUMNS / 2],
                         Float2 factors) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float factor = work.v_scale * (half ? factors.y : factors.x);
        const bool present = int(own_row(half)) < work.rows.count;
        if (!ballot(present)) continue;
        const Destination to(params, work.rows, work.piece, own_row(half));
        Words4* const rounded = reinterpret_cast<Words4*>(to.output) + first_column / 8;
        const auto own = [&](int pair, int i) { return output[4 * pair + 2 * half + i]; };
        if (!ballot(!to.whole)) {
            write_rounded<Element, true>(rounded, present, output, half, factor);
        } else if constexpr (COMPACT) {
            float tops[4] = {};
#pragma unroll
            for (int i = 0; i < COLUMNS / 4; ++i) tops[i % 4] = max_number(tops[i % 4], absolute(own(i / 2, i % 2)));
            const float top = max_number(max_number(tops[0], tops[1]), max_number(tops[2], tops[3]));
            const HalfScale scale(reduce_lanes<4>(top, max_number));
            if (present && lane_index() % 4 == 0)
                store_global(static_cast<PieceRow*>(to.total)->scales + first_column / COLUMNS, factor * scale.down);
            write_rounded<f16, false>(rounded, present, output, half, scale.up);
        } else if (present) {
#pragma unroll
            for (int pair = 0; pair < COLUMNS / 8; ++pair)
                store_global(reinterpret_cast<Float2*>(to.output) + first_column / 2 + 4 * pair + lane_index() % 4,
                             {own(pair, 0) * factor, own(pair, 1) * factor});
        }
    }
}

template <bool LEADS> INLINE void attend(const Params& params, Shared shared, int warp) {
    constexpr int FIRST_COLUMN = LEADS ? 0 : COLUMNS;
    const Handover handover{shared};
    float scores[BLOCK_N / 2] = {}, output[COLUMNS / 2] = {}, factors[2] = {};
    u32 rounded[PARTS][BLOCK_N / 4] = {}, (&weights)[BLOCK_N / 4] = rounded[0];
    Softmax softmax;
    Slot<1> q_slot;
    Slot<STAGES> slot;

    const auto multiply_keys = [&] {
        const QTile q = shared.q();
        const KTile k = shared.k(slot.stage);
        pin(scores);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < DIM / 16; ++i)
            Wgmma<BLOCK_N, Element, Element>::from_shared<false, false>(scores, q.k_major(0, i), k.k_major(0, i),
                                                                        i > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin(scores);
    };

    // This and take_weights return whether the output so far must be multiplied by `factors`.
    const auto weigh_scores = [&](const Work& work, int step) {
        if constexpr (NARROW) {
#pragma unroll
            for (float& score : scores) score *= work.k_scale;
        }
        work.score(scores, 16 * warp, step * BLOCK_N, params.scaling);
        const bool rescale = step == work.begin ? softmax.weigh<true>(scores, params.scaling, factors)
                                                : softmax.weigh<false>(scores, params.scaling, factors);
        round_to_operand(scores, rounded);
        return rescale;
    };

    const auto hand_weights = [&](bool rescale) {
        named_sync(SCORED, 128);  // every warp is done with the panel that the weights replace
#pragma unroll
        for (int i = 0; i < BLOCK_N / 16; ++i) {
            const u32* four = weights + 4 * i;
            store_shared(handover.weights(slot.stage, i), Words4{four[0], four[1], four[2], four[3]});
        }
        store_shared(handover.factors(slot.stage), rescale ? Float2{factors[0], factors[1]} : Float2{1, 1});
        named_arrive(WEIGHED + slot.stage, 256);
    };

    const auto take_weights = [&] {
        named_sync(WEIGHED + slot.stage, 256);
#pragma unroll
        for (int i = 0; i < BLOCK_N / 16; ++i) {
            const Words4 four = load_shared<Words4>(handover.weights(slot.stage, i));
#pragma unroll
            for (int j = 0; j < 4; ++j) weights[4 * i + j] = four.word[j];
        }
        const Float2 pair = load_shared<Float2>(handover.factors(slot.stage));
        factors[0] = pair.x, factors[1] = pair.y;
        return ballot((pair.x != 1) | (pair.y != 1)) != 0;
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
        shared.q_ring().wait_full(q_slot);
        if constexpr (!LEADS) shared.q_ring().release(0);

        for (int step = work.begin; step < work.end; ++step, slot.next()) {
            shared.ring().wait_full(slot);
            if constexpr (NARROW) {
                widen_rows<Element, Cached, DIM, 64, 4, 3>(shared.k(slot.stage), thread_index());
                fence_async_proxy();
                meet<LEADS>();
            }
            bool rescale;
            if constexpr (LEADS) {
                multiply_keys();
                if (step == work.end - 1) shared.q_ring().release(0);
                rescale = has_rows && weigh_scores(work, step);
                hand_weights(rescale);
            } else {
                rescale = take_weights();
            }
            if (rescale) {
#pragma unroll
                for (int i = 0; i < COLUMNS / 2; ++i) output[i] *= factors[row_of(i)];
            }
            add_values(step > work.begin);
            shared.ring().release(slot.stage);
        }

        const u32 totals = handover.factors(STAGES + count % 2);
        if (LEADS && has_rows) {
            const auto finish = [&](int half) {
                const Weight weight{softmax.reference[half], softmax.whole_sum(half)};
                const bool writes = int(own_row(half)) < work.rows.count && thread_index() % 4 == 0;
                return Destination(params, work.rows, work.piece, own_row(half)).finish(params, weight, writes);
            };
            store_shared(totals, Float2{finish(0), finish(1)});
        }
        meet<LEADS>();
        write_output(params, work, FIRST_COLUMN, output, load_shared<Float2>(totals));
        sync_warp();
    }
}

KERNEL(Params, params) {
    const Shared shared{shared_base()};
    run_block(params, shared, [&](int warp) {
        if (warp < 4) attend<true>(params, shared, warp);
        else attend<false>(params, shared, warp - 4);
    });
}
