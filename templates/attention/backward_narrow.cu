// Attention backward for 16-bit head dims up to 128. Each consumer warpgroup holds 64 keys.
//
// Scores are computed transposed, with keys as rows, so that the weights and dS feed dV and dK from registers. Only dQ
// needs the other warpgroup's dS, and it goes last: one warpgroup can then run a phase behind the other, and
// differentiate its softmax while the other multiplies. Gradients leave through an outbox of two parcels, each with a
// courier thread that waits for turns and for TMA while the consumers carry on.
#include "attention/backward_block.cuh"

constexpr int COLUMNS = QK_COLUMNS, PANELS = COLUMNS / 64;
static_assert(PARTS == 1 && BLOCK_N == 128 && V_COLUMNS == COLUMNS && BLOCK_M * COLUMNS == 2 * 64 * 64);
static_assert(PARCEL_BYTES == BLOCK_M / 16 * sizeof(Strip) && PARCEL_BYTES >= KTile::BYTES);

// A warp's part of a parcel: one panel of a strip, which on the last turn is replaced by its rounded values.
using Piece = SharedTile<Element, 16, 64>;
constexpr int PIECE_BYTES = sizeof(Strip) / PANELS;

// Scales and rounds a warp's 16 rows into a tile, from `row` on.
template <int COUNT, typename Tile> INLINE void stage(const float (&values)[COUNT], float scale, Tile tile, int row) {
    const u32 lane = thread_index() % 32;
    const auto pair = [&](int i) { return i < COUNT ? pack<Element>(values[i] * scale, values[i + 1] * scale) : 0; };
#pragma unroll
    for (int i = 0; i < COUNT; i += 8)
        store_matrices<false>(tile.at(row + lane % 16, 2 * i + lane / 16 * 8), pair(i), pair(i + 2), pair(i + 4), pair(i + 6));
}

// Issues total += scores^T x tile.
template <int COUNT> INLINE void issue_sum(float (&total)[COUNT], u32 (&scores)[BLOCK_M / 4], QTile tile) {
    pin(scores), pin(total);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < BLOCK_M / 16; ++step)
        Wgmma<2 * COUNT, Element, Element>::template from_registers<true>(total, scores + 4 * step, tile.mn_major(0, step), true);
    wgmma_commit();
}

// Of a thread's columns. Registers allow 16 to be loaded ahead.
struct Statistics {
    u32 address;
    Float4 ahead[4];

    INLINE explicit Statistics(u32 array) : address(array + thread_index() % 4 * 16) {
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) ahead[i] = load(i);
    }
    INLINE Float4 load(int index) const { return load_shared<Float4>(address + statistic_offset(16 * index)); }
    INLINE float operator[](int i) const {
        const Float4 four = i / 8 < AHEAD ? ahead[i / 8] : load(i / 8);
        return i % 8 < 4 ? i % 2 ? four.y : four.x : i % 2 ? four.w : four.z;
    }
};

INLINE void differentiate(const Params& params, Shared shared, int group) {
    const u32 lane = thread_index() % 32, warp = u32(thread_index()) % 128 / 32;
    const int first_key = 64 * group, warp_key = first_key + 16 * warp;
    const int dq_row = PANELS == 1 ? 64 * group : 0, dq_panel = PANELS == 1 ? 0 : group;
    const Ring<2> outbox = shared.outbox();
    u32 count = 0, parcel = 0;

    // A parcel opens once its courier and every warp are ready, so for dQ the same barrier says that dS is whole.
    const auto get_ready = [&](u32 parcel) {
        sync_warp();
        if (lane == 0) barrier_arrive(outbox.full(parcel));
    };
    const auto close_parcel = [&](u32 parcel) {
        if (!LATE_FENCE) fence_async_proxy();
        sync_warp(), outbox.release(parcel);
    };

    const auto share_dscores = [&](const u32* pairs) {
        if (SCORE_TILES == 1) outbox.wait_empty(parcel + 1);  // the dQ before has read it
#pragma unroll
        for (int i = 0; i < BLOCK_M / 4; i += 4)
            store_matrices<false>(shared.scores(parcel % SCORE_TILES).at(warp_key + lane % 16, 4 * i + lane / 16 * 8), pairs[i],
                                  pairs[i + 1], pairs[i + 2], pairs[i + 3]);
        fence_async_proxy();
        get_ready(parcel);
    };

    const auto start_dq = [&](float (&dq)[32]) {
        outbox.wait_full(parcel);
        issue_dq(dq, shared.scores(parcel % SCORE_TILES), dq_row, shared.k(), 64 * dq_panel);
    };

    const auto send_dq = [&](float (&dq)[32], Flags flags) {
        pin(dq);
        const u32 piece = shared.parcel(parcel) + ((dq_row / 16 + warp) * PANELS + dq_panel) * PIECE_BYTES;
        if (flags.has(Flags::FINISHES)) {
            if (flags.has(Flags::FOLLOWS)) {
#pragma unroll
                for (int i = 0; i < 32; i += 4) {
                    const Float4 sums = load_shared<Float4>(piece + 128 * i + 16 * lane);
                    dq[i] += sums.x, dq[i + 1] += sums.y, dq[i + 2] += sums.z, dq[i + 3] += sums.w;
                }
            }
            sync_warp();
            stage(dq, params.order.scale, Piece{piece}, 0);
        } else {
#pragma unroll
            for (int i = 0; i < 32; i += 4)
                store_shared(piece + 128 * i + 16 * lane, Float4{dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
        }
        close_parcel(parcel++);
    };

    const auto send_total = [&](const auto& total, float scale) {
        outbox.wait_full(parcel);
        stage(total, scale, KTile{shared.parcel(parcel)}, warp_key);
        close_parcel(parcel++);
    };

    for (u32 blocks = 0; shared.await_step(count).flags.has(Flags::EXISTS); ++blocks) {
        float dk[DIM / 2] = {}, dv[V_DIM / 2] = {};
        Flags before{};
        shared.v_ring().wait_full(blocks), shared.k_ring().wait_full(blocks);
        do {
            float scores[BLOCK_M / 2], gradients[BLOCK_M / 2];
            u32 weights[1][BLOCK_M / 4], dscores[1][BLOCK_M / 4];
            const QTile q = shared.q(count), dout = shared.dout(count);
            shared.q_ring().wait_full(count);  // for dout too, and both were loaded for a step that is ready
            const Flags flags = shared.read_step(count).flags;
            const Statistics lse(shared.lse(count));

            if (before.has(Flags::EXISTS)) {
                float dq[32];
                start_dq(dq);
                issue_scores<DIM>(scores, shared.k(), first_key, q, 0);
                wgmma_wait<1>();
                send_dq(dq, before);
                wgmma_wait<0>();
            } else {
                issue_scores<DIM>(scores, shared.k(), first_key, q, 0);
                wgmma_wait<0>();
            }
            pin(scores);
            issue_scores<V_DIM>(gradients, shared.v(), first_key, dout, 0);
            differentiate_softmax(scores, gradients, params.scaling, shared, count, flags, lse, [&](const Step& step) {
                const auto key = [&](int row) { return first_key + int(own_row(row)); };
                const auto begin = [&](int row) { return (key(row) + 1 - step.upper) * PACK; };
                const auto end = [&](int row) { return key(row) < step.keys ? (key(row) + 1 - step.lower) * PACK : 0; };
                if (ballot(warp_key + 16 > step.upper)) hide<true>(scores, begin(0), begin(1));
                if (ballot(warp_key + 16 > step.keys || warp_key < step.lower + TOKENS - 1)) hide<false>(scores, end(0), end(1));
            });
            round_to_operand(scores, weights), round_to_operand(gradients, dscores);

            if (EARLY == 2) share_dscores(dscores[0]);
            issue_sum(dv, weights[0], dout);
            if (EARLY == 1) share_dscores(dscores[0]);
            issue_sum(dk, dscores[0], q);
            if (EARLY == 0) share_dscores(dscores[0]);
            if (flags.has(Flags::CLOSES)) shared.v_ring().release(blocks);
            shared.step_ring().release(count);
            wgmma_wait<0>();
            pin(weights), pin(dscores), pin(dk), pin(dv);
            shared.q_ring().release(count++);
            sync_warp();  // or ptxas takes the loop for divergent, and keeps descriptors out of uniform registers
            before = flags;
        } while (!before.has(Flags::CLOSES));

        float dq[32];
        start_dq(dq);
        get_ready(parcel + 1), get_ready(parcel + 2);
        wgmma_wait<0>();
        shared.k_ring().release(blocks);
        send_dq(dq, before);
        send_total(dv, 1), send_total(dk, params.order.scale);
        sync_warp();
    }
}

// Parcels alternate between the couriers. dV and then dK follow the dQ of a block's last step.
INLINE void send_gradients(const Params& params, Shared shared, u32 courier) {
    const u32 parcel = shared.parcel(courier), open = shared.outbox().full(courier);
    const auto send = [&](u32 count, auto copy) {
        shared.outbox().wait_empty(count + 2);
        in_one_lane([&] {
            fence_async_proxy_for_others(parcel, PARCEL_BYTES);
            copy();
            tma_commit(), tma_wait_read<0>();
        });
    };

    follow_steps(shared, [&](const Step& step, Progress at) {
        const u32 count = at.steps + 2 * at.blocks;
        const bool own_step = count % 2 == courier, closes = step.flags.has(Flags::CLOSES);
        if (own_step) {
            const bool finishes = step.flags.has(Flags::FINISHES);
            const int bytes = step.strips() * sizeof(Strip);
            const bool loads = finishes && step.flags.has(Flags::FOLLOWS);
            if (!loads) in_one_lane([&] { barrier_arrive(open); });
            wait_for_turn(params, step);
            if (loads)
                in_one_lane([&] { barrier_arrive_expecting(open, bytes), bulk_load(parcel, params.sums + step.strip, bytes, open); });
            send(count, [&] {
                if (finishes) {
                    const Rows rows(params.dq_strides, step.batch, step.row, step.head, step.tokens);
#pragma unroll 1
                    for (int strip = 0; strip < step.strips(); ++strip)
#pragma unroll
                        for (int panel = 0; panel < PANELS; ++panel)
                            tma_store(parcel + (strip * PANELS + panel) * PIECE_BYTES, params.dq_map,
                                      rows.at(64 * panel, strip * 16 / PACK), Eviction::first);
                } else if (step.turn) {
                    bulk_add(parcel, reinterpret_cast<float*>(params.sums + step.strip), bytes);
                } else {
                    bulk_store(parcel, params.sums + step.strip, bytes);
                }
            });
        }
        in_one_lane([&] {
            if (closes) barrier_arrive(open);
            if (own_step) tma_wait_written<0>(), fence_async_global(), end_turn(params, step);
        });
        if (closes) {
            const Rows rows(own_step ? params.dk_strides : params.dv_strides, step.batch, step.key_row, step.dkv_head,
                            step.keys);
            send(count + 1 + own_step, [&] {
#pragma unroll
                for (int panel = 0; panel < PANELS; ++panel)
                    tma_store(KTile{parcel}.box(panel), own_step ? params.dk_map : params.dv_map,
                              rows.at(64 * panel, 0), Eviction::first);
            });
        }
    });
}
