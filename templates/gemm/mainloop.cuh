// Multiplying one tile: wait for a stage, issue its wgmmas, release it.
#pragma once
#include "gemm/memory.cuh"

template <int WIDTH> INLINE void pin_sums(float* sums) {
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) pin(sums[i]);
}

template <int WIDTH> INLINE void pin_all(Sums& sums) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) pin_sums<WIDTH>(sums[pass]);
}

// Calls body(Int<width>) with the narrowest wgmma, out of a range, that covers a tile's columns.
template <int WIDTH, int WIDEST> INLINE void with_width(const Work& tile, auto body) {
    if constexpr (WIDTH >= WIDEST) body(Int<WIDEST>{});
    else if (tile.columns.size() <= WIDTH) body(Int<WIDTH>{});
    else with_width<WIDTH + WIDTH_STEP, WIDEST>(tile, body);
}

// A loop for each width compiles half as fast. Choosing at each step is free where another warpgroup fills the pause.
// After copies of a bias, though, it makes ptxas serialise the wgmmas.
constexpr bool WIDTH_BY_STEP = !SCALED && TEAM > 1 && !HAS_BIAS;

template <int WIDTH> INLINE void issue(float* sums, Shared shared, u32 stage, Seat seat, int pass, bool accumulate) {
    static_assert(STEP_BYTES == 4 * 32);
    const auto in_stage = [&](u64 first) { return moved_descriptor(first, stage * (Shared::STAGE_BYTES / 16)); };
    u64 a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        a[i] = in_stage(shared.a(0, pass / SLABS).descriptor(seat.slab_row(pass % SLABS), i));
        b[i] = in_stage(shared.b(0, pass / SLABS).descriptor(0, i));
    }
    Wgmma<WIDTH, A, B>::template four_from_shared<A_MN_MAJOR, B_MN_MAJOR>(sums, a, b, accumulate);
}

// 16-bit operands sum in place. `meanwhile` runs under each step's wgmmas. One step is always in flight, which holds
// its stage until the next has landed. With RELEASES_EARLY that stage is worth more to the loads.
template <int WIDEST>
INLINE void multiply_plain(Sums& sums, bool started, const Work& tile, Shared shared, Slot<STAGES>& slot, Seat seat,
                           auto meanwhile) {
    const int steps = tile.steps();
    const auto all_issued = [&] {
        if constexpr (PINGPONG) pass_turn(seat);
    };
    // No path may reach the last wait without a wgmma, or ptxas serialises them all.
    if (steps == 0) return all_issued();
    pin_all<WIDEST>(sums);
    u32 previous = 0;
    int step = 0;
#pragma unroll 1
    do {
        shared.ring().wait_full(slot);
        with_width<WIDTH_BY_STEP ? NARROWEST : WIDEST, WIDEST>(tile, [&]<int WIDTH>(Int<WIDTH>) {
            wgmma_fence();
            // Two parts of B follow each other in shared memory as their sums do in registers: one wgmma takes both.
#pragma unroll
            for (int pass = 0; pass < PASSES; pass += B_PARTS)
                issue<WIDTH * B_PARTS>(sums[pass], shared, slot.stage, seat, pass, started || step > 0);
            wgmma_commit();
        });
        if constexpr (RELEASES_EARLY) {
            meanwhile();
            wgmma_wait<0>();
            shared.ring().release(slot.stage);
        } else {
            wgmma_wait<1>();
            if (step > 0) shared.ring().release(previous);
            meanwhile();
        }
        previous = slot.stage, slot.next();
    } while (++step < steps);
    all_issued();
    wgmma_wait<0>();
    pin_all<WIDEST>(sums);
    if constexpr (!RELEASES_EARLY) shared.ring().release(previous);
}

// A thread's scales for a step: of its two rows in each pass and, unless each column has its own, of the columns.
// Behind the wgmmas' reads a load from shared memory takes as long as a small step, so they are fetched a step ahead.
template <int WIDTH> struct StepScales {
    static constexpr bool BY_COLUMN = B_SCALE_SEGMENT == 1;
    Float2 rows[SLABS * A_PARTS];
    float segments[B_PARTS][BY_COLUMN ? 1 : ceil_div(WIDTH, B_SCALE_SEGMENT)];

    INLINE void await(Shared shared, Slot<STAGES> slot, Seat seat) {
        shared.ring().wait_full(slot);
#pragma unroll
        for (int pass = 0; pass < SLABS * A_PARTS; ++pass) {
            const u32 address = shared.a_scales(slot.stage).at(pass / SLABS, seat.row(pass % SLABS, 0));
            if constexpr (ScalesA::PAIRED) rows[pass] = load_shared<Float2>(address);
            else rows[pass].x = rows[pass].y = load_shared<float>(address);
        }
#pragma unroll
        for (int part = 0; part < (BY_COLUMN ? 0 : B_PARTS); ++part)
#pragma unroll
            for (int column = 0; column < WIDTH; column += B_SCALE_SEGMENT)
                segments[part][column / B_SCALE_SEGMENT] =
                    load_shared<float>(shared.b_scales(slot.stage).at(part, column));
    }
};

// FP8 products keep too few bits to sum in place, so each pass's product of each step is scaled and added in float32.
// This does STEPS steps, the first being awaited already. With more than one, the next product is in flight during each
// promotion; ptxas allows that only within an unrolled run. With one, the tensor cores serve the other warpgroups.
template <int WIDTH, int STEPS>
INLINE void promote_steps(Sums& sums, StepScales<WIDTH>& ahead, bool more, bool in_turns, Shared shared,
                          Slot<STAGES>& slot, Seat seat) {
    static_assert(STEPS == 1 || PASSES == 1);
    // A thread has two columns in every eight. Scales of their own are fetched under the wgmmas if registers allow.
    constexpr bool BY_COLUMN = StepScales<WIDTH>::BY_COLUMN, FETCH_LATE = BY_COLUMN && WIDTH / 4 > SPARE_REGISTERS;
    Float2 fetched[WIDTH / 8];
    float products[2][WIDTH / 2];
    const auto start = [&](float* product, u32 stage, int pass) {
        if (in_turns) wait_for_turn(seat);
        wgmma_fence();
        issue<WIDTH>(product, shared, stage, seat, pass, false);
        wgmma_commit();
        if (in_turns) pass_turn(seat);
    };
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        const u32 stage = slot.stage;
        const bool overlaps = step + 1 < STEPS;
        float* const product = products[step % 2];
        const StepScales<WIDTH> scales = ahead;
        const auto fetch = [&](int part, int entry) {
            return load_shared<Float2>(shared.b_scales(stage).at(part, seat.column(entry)));
        };
        slot.next();
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int part = pass / SLABS % B_PARTS;
            const bool last = pass == PASSES - 1;
            if (step == 0) start(product, stage, pass);
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i += 4)
                if (BY_COLUMN && !FETCH_LATE && pass < B_PARTS) fetched[i / 4] = fetch(part, i);

            // Here the wait for the next stage costs nothing. After the promotion it would idle the tensor cores.
            if (last && (overlaps || more)) ahead.await(shared, slot, seat);
            if (overlaps) start(products[(step + 1) % 2], slot.stage, pass), wgmma_wait<1>();
            else wgmma_wait<0>();
            pin_sums<WIDTH>(product);
            if (last && !FETCH_LATE) shared.ring().release(stage);
            const Float2 row = scales.rows[pass % (SLABS * A_PARTS)];
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i += 4) {
                const float shared_scale = BY_COLUMN ? 0 : scales.segments[part][2 * i / B_SCALE_SEGMENT];
                const Float2 column = !BY_COLUMN   ? Float2{shared_scale, shared_scale}
                                      : FETCH_LATE ? fetch(part, i)
                                                   : fetched[i / 4];
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float scale = (j / 2 ? row.y : row.x) * (j % 2 ? column.y : column.x);
                    sums[pass][i + j] = multiply_add(scale, product[i + j], sums[pass][i + j]);
                }
            }
            // Or the promotion sinks below the next use of its product.
            if constexpr (STEPS > 1) pin_sums<WIDTH>(sums[pass]);
        }
        if constexpr (FETCH_LATE) {
            sync_warp();
            shared.ring().release(stage);
        }
    }
}

// Zeroes all but the `own` columns of a stage, in both operands since the others may hold NaN.
INLINE void keep_columns(Range own, const Work& tile, Shared shared, u32 stage, Seat seat) {
    const int column = thread_index() % 128, at_work = ceil_div(clamp(tile.rows.size(), 1, BLOCK_M), 64 * SLABS);
    const SharedTile<u8, BLOCK_M + BLOCK_N, STEP_BYTES> both = {shared.a(stage).tile.address};
    if (column < own.begin || column >= own.end)
#pragma unroll 1
        for (int row = seat.warpgroup; row < both.ROWS; row += at_work) store_shared(both.at(row, column), u8(0));
    sync_warp();
    fence_async_proxy();
    named_sync(SHARED_STEP_BARRIER + at_work - 1, 128 * at_work);
}

template <int WIDTH>
INLINE void multiply_scaled(Sums& sums, const Work& tile, Shared shared, Slot<STAGES>& slot, Seat seat) {
    const bool in_turns = TAKES_TURNS && (SPLIT > 1 || tile.rows.size() > 64);  // not if a warpgroup sits out
    const auto multiply = [&](int left) {
        StepScales<WIDTH> ahead;
        ahead.await(shared, slot, seat);
        if constexpr (OVERLAPPED) {
            constexpr int RUN = 4;
#pragma unroll 1
            for (; left >= RUN; left -= RUN)
                promote_steps<WIDTH, RUN>(sums, ahead, left > RUN, false, shared, slot, seat);
        }
#pragma unroll 1
        for (; left > 0; --left)
            promote_steps<WIDTH, 1>(sums, ahead, left > 1, in_turns, shared, slot, seat);
    };
    if constexpr (GROUPING == Grouping::depth) {
        // A step that the group shares with a neighbour begins a run of its own.
#pragma unroll 1
        for (Range own = {tile.foreign, tile.depth.size()}; own.end > 0;) {
            const int steps = greater(own.end / BLOCK_K, 1);
            if (own.begin > 0 || own.end < BLOCK_K) {
                shared.ring().wait_full(slot);
                keep_columns(own, tile, shared, slot.stage, seat);
            }
            multiply(steps);
            own = {0, own.end - steps * BLOCK_K};
        }
    } else if (tile.steps() > 0) {
        multiply(tile.steps());
    }
}

// A warpgroup whose rows all lie past the edge leaves the tensor cores to the others, but keeps the ring turning.
INLINE void sit_out(int steps, Shared shared, Slot<STAGES>& slot) {
#pragma unroll 1
    for (; steps > 0; --steps, slot.next()) {
        shared.ring().wait_full(slot);
        sync_warp();
        shared.ring().release(slot.stage);
    }
}
