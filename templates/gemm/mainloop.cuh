// Multiplying one tile: wait for a stage, issue its wgmmas, release it.
#pragma once
#include "gemm/memory.cuh"

template <int WIDTH> INLINE void pin_sums(float* sums) {
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) pin(sums[i]);
}

template <int WIDTH> INLINE void pin_all(Sums& sums) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) pin_sums<WIDTH>(sums[slab]);
}

template <int WIDTH> INLINE void issue(float* sums, Shared shared, u32 stage, Seat seat, int slab, bool accumulate) {
    static_assert(STEP_BYTES == 4 * 32);
    u64 a[4], b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
        a[i] = shared.a(stage).descriptor(seat.slab_row(slab), i), b[i] = shared.b(stage).descriptor(0, i);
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
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab)
            issue<WIDTH>(sums[slab], shared, slot.stage, seat, slab, started || step > 0);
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

// FP8 products keep too few bits to sum in place, so each slab's product of each step is scaled and added in float32.
// This does STEPS steps, the first being loaded already. With more than one, the next product is in flight during each
// promotion; ptxas allows that only within an unrolled run. With one, the tensor cores serve the other warpgroups.
template <int WIDTH, int STEPS>
INLINE void promote_steps(Sums& sums, bool more, bool in_turns, Shared shared, Slot<STAGES>& slot, Seat seat,
                          auto meanwhile) {
    static_assert(STEPS == 1 || SLABS == 1);
    // A thread has two columns in every eight. Their scales are fetched under the wgmmas if registers allow.
    constexpr int SHARING = greater(B_SCALE_SEGMENT, 8), COLUMN_SCALES = ceil_div(WIDTH, SHARING);
    constexpr bool FETCH_EARLY = B_SCALE_SEGMENT > 1 || WIDTH / 4 <= SPARE_REGISTERS;
    Float2 fetched[COLUMN_SCALES];
    float products[2][WIDTH / 2];
    const auto start = [&](float* product, u32 stage, int slab) {
        if (in_turns) wait_for_turn(seat);
        wgmma_fence();
        issue<WIDTH>(product, shared, stage, seat, slab, false);
        wgmma_commit();
        if (in_turns) pass_turn(seat);
    };
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        const u32 stage = slot.stage;
        const bool overlaps = step + 1 < STEPS;
        float* const product = products[step % 2];
        const auto fetch = [&](int i) -> Float2 {
            const ScalesB scales = shared.b_scales(stage);
            if constexpr (B_SCALE_SEGMENT == 1) return load_shared<Float2>(scales.at(seat.column(4 * i)));
            const float both = load_shared<float>(scales.at(i * SHARING));
            return {both, both};
        };
        slot.next();
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            if (step == 0) start(product, stage, slab);
            if (slab == 0) meanwhile();
            const float upper = load_shared<float>(shared.a_scales(stage).at(seat.row(slab, 0)));
            const float lower =
                A_SCALE_SEGMENT == 1 ? load_shared<float>(shared.a_scales(stage).at(seat.row(slab, 2))) : upper;
#pragma unroll
            for (int i = 0; i < COLUMN_SCALES; ++i)
                if (FETCH_EARLY && slab == 0) fetched[i] = fetch(i);

            // Here the wait for the next stage costs nothing. After the promotion it would idle the tensor cores.
            if (slab == SLABS - 1 && (overlaps || more)) shared.ring().wait_full(slot);
            if (overlaps) start(products[(step + 1) % 2], slot.stage, slab), wgmma_wait<1>();
            else wgmma_wait<0>();
            pin_sums<WIDTH>(product);
            if (FETCH_EARLY && slab == SLABS - 1) shared.ring().release(stage);
#pragma unroll
            for (int i = 0; i < WIDTH / 2; i += 4) {
                const Float2 column = FETCH_EARLY ? fetched[2 * i / SHARING] : fetch(i / 4);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float scale = (j / 2 ? lower : upper) * (j % 2 ? column.y : column.x);
                    sums[slab][i + j] = multiply_add(scale, product[i + j], sums[slab][i + j]);
                }
            }
            // Or the promotion sinks below the next use of its product.
            if constexpr (STEPS > 1) pin_sums<WIDTH>(sums[slab]);
        }
        if constexpr (!FETCH_EARLY) {
            sync_warp();
            shared.ring().release(stage);
        }
    }
}

template <int WIDTH>
INLINE void multiply_scaled(Sums& sums, const Work& tile, Shared shared, Slot<STAGES>& slot, Seat seat,
                            auto meanwhile) {
    const bool in_turns = TAKES_TURNS && (SPLIT > 1 || tile.rows.size() > 64);  // not if a warpgroup sits out
    int left = tile.steps();
    if (left > 0) shared.ring().wait_full(slot);
    if constexpr (OVERLAPPED) {
        constexpr int RUN = 4;
#pragma unroll 1
        for (; left >= RUN; left -= RUN)
            promote_steps<WIDTH, RUN>(sums, left > RUN, false, shared, slot, seat, meanwhile);
    }
#pragma unroll 1
    for (; left > 0; --left) promote_steps<WIDTH, 1>(sums, left > 1, in_turns, shared, slot, seat, meanwhile);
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
