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

template <int WIDTH> INLINE void issue(float* sums, Shared shared, u32 stage, Seat seat, int pass, bool accumulate) {
    static_assert(STEP_BYTES == 4 * 32);
    u64 a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        a[i] = shared.a(stage, pass / SLABS).descriptor(seat.slab_row(pass % SLABS), i);
        b[i] = shared.b(stage, pass / SLABS).descriptor(0, i);
    }
    Wgmma<WIDTH, A, B>::template four_from_shared<A_MN_MAJOR, B_MN_MAJOR>(sums, a, b, accumulate);
}

// 16-bit operands sum in place, with one step always in flight. `meanwhile` runs under each step's wgmmas.
template <int WIDTH>
INLINE void multiply_plain(Sums& sums, bool started, int steps, Shared shared, Slot<STAGES>& slot, Seat seat,
                           auto meanwhile) {
    const auto all_issued = [&] {
        if constexpr (PINGPONG) pass_turn(seat);
    };
    // No path may reach the last wait without a wgmma, or ptxas serialises them all.
    if (steps == 0) return all_issued();
    pin_all<WIDTH>(sums);
    u32 previous = 0;
    int step = 0;
#pragma unroll 1
    do {
        shared.ring().wait_full(slot);
        wgmma_fence();
        // Two parts of B follow each other in shared memory as their sums do in registers, so one wgmma takes both.
#pragma unroll
        for (int pass = 0; pass < PASSES; pass += B_PARTS)
            issue<WIDTH * B_PARTS>(sums[pass], shared, slot.stage, seat, pass, started || step > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) shared.ring().release(previous);
        meanwhile();
        previous = slot.stage, slot.next();
    } while (++step < steps);
    all_issued();
    wgmma_wait<0>();
    pin_all<WIDTH>(sums);
    shared.ring().release(previous);
}

// FP8 products keep too few bits to sum in place, so each pass's product of each step is scaled and added in float32.
// This does STEPS steps, the first being loaded already. With more than one, the next product is in flight during each
// promotion; ptxas allows that only within an unrolled run. With one, the tensor cores serve the other warpgroups.
template <int WIDTH, int STEPS>
INLINE void promote_steps(Sums& sums, bool more, bool in_turns, Shared shared, Slot<STAGES>& slot, Seat seat,
                          auto meanwhile) {
    static_assert(STEPS == 1 || PASSES == 1);
    // A thread has two columns in every eight. Their scales are fetched under the wgmmas if registers allow.
    constexpr int SHARING = greater(B_SCALE_SEGMENT, 8), COLUMN_SCALES = ceil_div(WIDTH, SHARING);
    constexpr bool FETCH_EARLY = B_SCALE_SEGMENT > 1 || WIDTH / 4 <= SPARE_REGISTERS;
    Float2 fetched[COLUMN_SCALES];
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
        const auto fetch = [&](int part, int i) -> Float2 {
            const ScalesB scales = shared.b_scales(stage);
            if constexpr (B_SCALE_SEGMENT == 1) return load_shared<Float2>(scales.at(part, seat.column(4 * i)));
            const float both = load_shared<float>(scales.at(part, i * SHARING));
            return {both, both};
        };
        slot.next();
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int part = pass / SLABS;
            const bool last = pass == PASSES - 1;
            if (step == 0) start(product, stage, pass);
            if (pass == 0) meanwhile();
            const auto row_scale = [&](int entry) {
                return load_shared<float>(shared.a_scales(stage).at(part, seat.row(pass % SLABS, entry)));
            };
            const float upper = row_scale(0), lower = A_SCALE_SEGMENT == 1 ? row_scale(2) : upper;
#pragma unroll
            for (int i = 0; i < COLUMN_SCALES; ++i)
                if (FETCH_EARLY && pass < B_PARTS) fetched[i] = fetch(part, i);

            // Here the wait for the next stage costs nothing. After the promotion it would idle the tensor cores.
            if (last && (overlaps || more)) shared.ring().wait_full(slot);
            if (overlaps) start(products[(step + 1) % 2], slot.stage, pass), wgmma_wait<1>();
            else wgmma_wait<0>();
            pin_sums<WIDTH>(product);
            if (FETCH_EARLY && last) shared.ring().release(stage);
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i += 4) {
                const Float2 column = FETCH_EARLY ? fetched[2 * i / SHARING] : fetch(part, i / 4);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float scale = (j / 2 ? lower : upper) * (j % 2 ? column.y : column.x);
                    sums[pass][i + j] = multiply_add(scale, product[i + j], sums[pass][i + j]);
                }
            }
            // Or the promotion sinks below the next use of its product.
            if constexpr (STEPS > 1) pin_sums<WIDTH>(sums[pass]);
        }
        if constexpr (!FETCH_EARLY) {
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
    fence_async_proxy();
    named_sync(SHARED_STEP_BARRIER + at_work - 1, 128 * at_work);
}

template <int WIDTH>
INLINE void multiply_scaled(Sums& sums, const Work& tile, Shared shared, Slot<STAGES>& slot, Seat seat,
                            auto meanwhile) {
    const bool in_turns = TAKES_TURNS && (SPLIT > 1 || tile.rows.size() > 64);  // not if a warpgroup sits out
    const auto multiply = [&](int left) {
        if constexpr (OVERLAPPED) {
            constexpr int RUN = 4;
#pragma unroll 1
            for (; left >= RUN; left -= RUN)
                promote_steps<WIDTH, RUN>(sums, left > RUN, false, shared, slot, seat, meanwhile);
        }
#pragma unroll 1
        for (; left > 0; --left) promote_steps<WIDTH, 1>(sums, left > 1, in_turns, shared, slot, seat, meanwhile);
    };
    if constexpr (GROUPING == Grouping::depth) {
        // A step that the group shares with a neighbour begins a run of its own.
#pragma unroll 1
        for (Range own = {tile.foreign, tile.depth.size()}; own.end > 0;) {
            const int steps = greater(own.end / BLOCK_K, 1);
            shared.ring().wait_full(slot);
            if (own.begin > 0 || own.end < BLOCK_K) keep_columns(own, tile, shared, slot.stage, seat);
            multiply(steps);
            own = {0, own.end - steps * BLOCK_K};
        }
    } else if (tile.steps() > 0) {
        shared.ring().wait_full(slot);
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

// Calls body(Int<width>) with the narrowest wgmma that covers a tile's columns.
template <int WIDTH = WIDTH_STEP> INLINE void with_width(int columns, auto body) {
    if constexpr (WIDTH >= BLOCK_N) body(Int<BLOCK_N>{});
    else if (columns <= WIDTH) body(Int<WIDTH>{});
    else with_width<WIDTH + WIDTH_STEP>(columns, body);
}
