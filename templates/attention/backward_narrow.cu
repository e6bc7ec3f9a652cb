// Attention backward for 16-bit head dims up to 128. Each consumer warpgroup holds 64 keys.
//
// Scores are computed transposed, with keys as rows, so that the weights and dS feed dV and dK from registers. A step's
// five products hold the tensor cores for 2560 clocks, but they and the copies hold shared memory for about 3200, and
// any other access to it then waits some 200. So a step makes few, and starts them early. Only dQ needs the other
// warpgroup's dS. It goes with the next step's scores, by when that is there, and is written while they are computed.
//
// The last steps of a block often see only its first 64 keys. In those the second warpgroup does nothing but its dQ.
//
// Gradients leave through an outbox of two parcels. Each has a courier, which waits for turns and for TMA while the
// consumers carry on.
#include "attention/backward_block.cuh"

constexpr int PANELS = QK_COLUMNS / 64, PARCEL_BYTES = OUTBOX_BYTES / 2;
static_assert(PARTS == 1 && BLOCK_N == 128 && V_COLUMNS == QK_COLUMNS && BLOCK_M * PANELS == 128);
static_assert(Q_STAGES == DOUT_STAGES && PARCEL_BYTES == BLOCK_M / 16 * sizeof(Strip) && PARCEL_BYTES >= KTile::BYTES);

// A warp's part of a parcel: one panel of a strip, which on the last turn is replaced by its rounded values.
using Piece = SharedTile<Element, 16, 64>;
constexpr int PIECE_BYTES = 8 * RUN_BYTES;

INLINE u32 parcel_at(Shared shared, u32 count) { return shared.outbox() + count % 2 * PARCEL_BYTES; }

// Of a thread's columns. Registers allow 16 to be loaded ahead, unless a cap needs the LSE and delta together.
struct Statistics {
    static constexpr int AHEAD = CAPPED ? 0 : 4;

    u32 address;
    Float4 ahead[4];

    INLINE explicit Statistics(u32 array) : address(array + thread_index() % 4 * 16) {
#pragma unroll
        for (int i = 0; i < AHEAD; ++i) ahead[i] = load(i);
    }
    INLINE Float4 load(int index) const { return load_shared<Float4>(address + statistic_offset(16 * index)); }
    INLINE float operator[](int i) const {
        const Float4 four = i / 8 < AHEAD ? ahead[i / 8] : load(i / 8);
        return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
    }
};

// Writes a warp's 16 rows into a tile, from `row` on. `pair(i)` is accumulators 2i and 2i + 1, rounded.
template <int PAIRS, typename Tile, typename Pair> INLINE void store_rows(Tile tile, int row, Pair pair) {
    const u32 lane = lane_index(), first = tile.at(row + lane % 16, lane / 16 * 8);
    const auto word = [&](int i) { return i < PAIRS ? pair(i) : 0; };
#pragma unroll
    for (int i = 0; i < PAIRS; i += 4) {
        const u32 to = (first ^ 8 * i % 128) + i / 16 * Tile::PANEL_BYTES;  // the swizzle is an XOR too
        store_matrices<false>(to, word(i), word(i + 1), word(i + 2), word(i + 3));
    }
}

template <int COUNT, typename Tile> INLINE void store_scaled(Tile tile, int row, float (&values)[COUNT], float scale) {
    const auto pair = [&](int i) { return pack<Element>(values[2 * i] * scale, values[2 * i + 1] * scale); };
    store_rows<COUNT / 2>(tile, row, pair);
}

// Issues total += scores^T x tile.
template <int COUNT> INLINE void issue_sum(float (&total)[COUNT], u32 (&scores)[BLOCK_M / 4], QTile tile) {
    using Product = Wgmma<2 * COUNT, Element, Element>;
    pin(scores), pin(total);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < BLOCK_M / 16; ++slice)
        Product::template from_registers<true>(total, scores + 4 * slice, tile.mn_major(0, slice), true);
    wgmma_commit();
}

INLINE void hide_queries(float (&scores)[BLOCK_M / 2], const Step& step, int warp_key) {
    const auto key = [&](int row) { return warp_key + int(own_row(row) % 16); };
    const auto begin = [&](int row) { return (key(row) + 1 - step.upper) * PACK; };
    const auto end = [&](int row) { return key(row) < step.keys ? (key(row) + 1 - step.lower) * PACK : 0; };
    if (ballot(warp_key + 16 > step.upper)) hide<true>(scores, begin(0), begin(1));
    if (ballot(warp_key + 16 > step.keys || warp_key < step.lower + TOKENS - 1)) hide<false>(scores, end(0), end(1));
}

// On a tile's last turn, the courier has put the sums of the others into the piece.
INLINE void store_dq(float (&dq)[32], u32 piece, Flags flags, float scale) {
    const u32 own = piece + lane_index() * 16;
    pin(dq);
    if (flags.has(Flags::FINISHES)) {
        if (flags.has(Flags::FOLLOWS)) {
#pragma unroll
            for (int run = 0; run < 8; ++run) add_run(dq, run, load_shared<Float4>(own + run * RUN_BYTES));
        }
        sync_warp();
        store_scaled(Piece{piece}, 0, dq, scale);
    } else {
#pragma unroll
        for (int run = 0; run < 8; ++run) store_shared(own + run * RUN_BYTES, run_of(dq, run));
    }
}

INLINE void label_share(const Params& params, const Step& step) {
    if (step.flags.has(Flags::HANDS_ON) && thread_index() == 128)
        store_global(params.labels + step.split.share, {step.split, step.keys, step.batch, step.key_row, step.kv_head});
}

INLINE void differentiate(const Params& params, Shared shared, int group) {
    const u32 lane = lane_index(), warp = warp_in_group();
    const int first_key = 64 * group, warp_key = first_key + 16 * warp;
    const int dq_row = PANELS == 1 ? 64 * group : 0, dq_panel = PANELS == 1 ? 0 : group;
    const Ring<2> parcels = shared.parcel_ring();
    u32 count = 0, parcel = 0;

    // A parcel opens once its courier and every warp are ready.
    const auto get_ready = [&](u32 parcel) {
        sync_warp();
        if (lane == 0) barrier_arrive(parcels.full(parcel));
    };
    const auto close_parcel = [&] { sync_warp(), parcels.release(parcel++); };

    const auto share_dscores = [&](const u32* pairs) {
        if (SCORE_TILES == 1) parcels.wait_released(parcel - 1);  // the dQ before has read the tile
        store_rows<BLOCK_M / 4>(shared.scores(parcel), warp_key, [&](int i) { return pairs[i]; });
        fence_async_proxy();
        get_ready(parcel);
    };
    const auto start_dq = [&](float (&dq)[32]) {
        parcels.wait_full(parcel);
        issue_dq(dq, shared.scores(parcel), dq_row, shared.k(), 64 * dq_panel);
    };
    const auto send_dq = [&](float (&dq)[32], Flags flags) {
        const u32 piece = parcel_at(shared, parcel) + ((dq_row / 16 + warp) * PANELS + dq_panel) * PIECE_BYTES;
        store_dq(dq, piece, flags, params.scale());
        close_parcel();
    };
    const auto release_step = [&](Flags flags, u32 blocks) {
        if (flags.has(Flags::CLOSES)) shared.v_ring().release(blocks);
        else shared.step_ring().release(count);
    };
    const auto send_total = [&](auto& total, float scale) {
        parcels.wait_full(parcel);
        store_scaled(KTile{parcel_at(shared, parcel)}, warp_key, total, scale);
        close_parcel();
    };

    const u32 stops = Flags::CLOSES | group * Flags::BEFORE_HALF;
    for (u32 blocks = 0;; ++blocks) {
        const Flags opening = shared.await_step(count).flags;
        if (!opening.has(Flags::EXISTS)) break;
        float dk[DIM / 2] = {}, dv[V_DIM / 2] = {};
        Flags before{};
        shared.v_ring().wait_full(blocks), shared.k_ring().wait_full(blocks);
        for (bool works = !opening.has(group * Flags::HALF); works; works = !before.has(stops)) {
            float scores[BLOCK_M / 2], gradients[BLOCK_M / 2];
            u32 weights[1][BLOCK_M / 4], dscores[1][BLOCK_M / 4];
            const QTile q = shared.q(count), dout = shared.dout(count);
            shared.q_ring().wait_full(count);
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
            // A product would wait for the stores of dQ to leave their registers, so half of the weights come first.
            differentiate_softmax<CAPPED ? 0 : BLOCK_M / 4>(
                scores, gradients, params.scaling, shared, count, flags, lse,
                [&](const Step& step) { hide_queries(scores, step, warp_key); },
                [&] { issue_scores<V_DIM>(gradients, shared.v(), first_key, dout, 0); });
            round_to_operand(scores, weights), round_to_operand(gradients, dscores);

            issue_sum(dv, weights[0], dout);
            if (BLOCK_M > 64) share_dscores(dscores[0]);  // where it measured faster
            issue_sum(dk, dscores[0], q);
            if (BLOCK_M == 64) share_dscores(dscores[0]);
            release_step(flags, blocks);
            wgmma_wait<0>();
            pin(weights), pin(dscores), pin(dk), pin(dv);
            shared.q_ring().release(count++);
            sync_warp();  // or ptxas takes the loop for divergent, and keeps descriptors out of uniform registers
            before = flags;
        }

        // The last dQ, after any steps that this warpgroup sits out.
        for (;;) {
            const bool closes = before.has(Flags::CLOSES);
            if (before.has(Flags::EXISTS)) {
                float dq[32];
                start_dq(dq);
                if (closes) get_ready(parcel + 1), get_ready(parcel + 2);
                wgmma_wait<0>();
                if (closes) shared.k_ring().release(blocks);
                send_dq(dq, before);
            }
            if (closes) break;
            const u32 zeros[BLOCK_M / 4] = {};
            shared.q_ring().wait_full(count);
            before = shared.read_step(count).flags;
            share_dscores(zeros);
            release_step(before, blocks);
            shared.q_ring().release(count++);
            sync_warp();
        }

        if (params.order.splits > 1) {
            const Step step = shared.read_step(count - 1);
            const auto total = [&](int i) -> float& { return i < DIM / 2 ? dk[i] : dv[i - DIM / 2]; };
            if (params.order.joins_later) label_share(params, step);
            if (ballot(warp_key < step.keys)) join_splits<(DIM + V_DIM) / 2>(params, step, total);
        }
        shared.step_ring().release(count - 1);
        send_total(dv, 1), send_total(dk, params.scale());
        sync_warp();
    }
}

INLINE void copy_dq(const Params& params, const Step& step, u32 parcel, bool finishes) {
    if (finishes) {
        const Rows rows(params.dq_strides, step.batch, step.row, step.head, step.tokens);
#pragma unroll 1
        for (int strip = 0; strip < step.strips(); ++strip)
#pragma unroll
            for (int panel = 0; panel < PANELS; ++panel)
                tma_store(parcel + (strip * PANELS + panel) * PIECE_BYTES, params.dq_map,
                          rows.at(64 * panel, strip * 16 / PACK), Eviction::first);
    } else if (step.turn) {
        bulk_add(parcel, reinterpret_cast<float*>(params.sums + step.strip), step.strips() * sizeof(Strip));
    } else {
        bulk_store(parcel, params.sums + step.strip, step.strips() * sizeof(Strip));
    }
}

// Parcels alternate between the couriers. dV and then dK follow the dQ of a block's last step.
INLINE void send_gradients(const Params& params, Shared shared, u32 courier) {
    const u32 parcel = parcel_at(shared, courier), barrier = shared.parcel_ring().full(courier);
    const auto open = [&] { in_one_lane([&] { barrier_arrive(barrier); }); };
    const auto send = [&](u32 count, auto copy) {
        shared.parcel_ring().wait_released(count);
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
            const bool finishes = step.flags.has(Flags::FINISHES), loads = finishes && step.flags.has(Flags::FOLLOWS);
            if (!loads) open();
            wait_for_turn(params, step);
            if (loads) {
                in_one_lane([&] {
                    barrier_arrive_expecting(barrier, step.strips() * sizeof(Strip));
                    bulk_load(parcel, params.sums + step.strip, step.strips() * sizeof(Strip), barrier);
                });
            }
            send(count, [&] { copy_dq(params, step, parcel, finishes); });
            if (step.flags.has(Flags::CLOSES | Flags::BEFORE_CLOSE)) open();  // for dK or dV, which need not wait
            if (loads) discard_sums(params.sums + step.strip, step.strips() * sizeof(Strip));
            if (!finishes) in_one_lane([&] { tma_wait_written<0>(), fence_async_global(), end_turn(params, step); });
        } else if (closes && at.opens) {
            open();
        }
        if (closes) {
            const Strides& strides = own_step ? params.dk_strides : params.dv_strides;
            const Rows rows(strides, step.batch, step.key_row, step.kv_head, step.keys);
            const bool hands_on = step.flags.has(Flags::HANDS_ON);
            send(count + 1 + own_step, [&] {
                if (hands_on && !own_step && !params.order.joins_later) raise_counter(arrivals(params, step));
                if (hands_on) return;
#pragma unroll
                for (int panel = 0; panel < PANELS; ++panel)
                    tma_store(KTile{parcel}.box(panel), own_step ? params.dk_map : params.dv_map,
                              rows.at(64 * panel, 0), Eviction::first);
            });
        }
    });
}
