// Multiplying one tile: wait for a stage, issue its wgmmas, release it.
#pragma once
#include "gemm/memory.cuh"

constexpr int WGMMAS_PER_STEP = STEP_BYTES / 32;

template <int WIDTH> INLINE void pin_sums(float* sums) {
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) pin(sums[i]);
}

template <int WIDTH> INLINE void pin_all(Sums& sums) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) pin_sums<WIDTH>(sums[slab]);
}

template <int WIDTH> INLINE void issue(float* sums, Shared shared, u32 stage, Seat seat, int slab, bool accumulate) {
    const int slab_row = seat.slab_row(slab);
#pragma unroll
    for (int i = 0; i < WGMMAS_PER_STEP; ++i) {
        Wgmma<WIDTH, A, B>::template from_shared<A_MN_MAJOR, B_MN_MAJOR>(
            sums, shared.a(stage).descriptor(slab_row, i), shared.b(stage).descriptor(0, i), accumulate || i > 0);
    }
}

// 16-bit operands sum in place, with one step always in flight. `meanwhile` runs under each step's wgmmas.
template <int WIDTH>
INLINE void multiply_plain(Sums& sums, bool started, int steps, Shared shared, Slot<STAGES>& slot, Seat seat, auto meanwhile) {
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

// FP8 products keep too few bits to sum in place, so each step's is scaled and added in float32. The tensor cores
// meanwhile serve the other warpgroups.
template <int WIDTH>
INLINE void multiply_scaled(Sums& sums, const Work& tile, Shared shared, Slot<STAGES>& slot, Seat seat, auto meanwhile) {
    // A thread has two columns in every eight. Their scales are fetched under the wgmmas if registers allow.
    constexpr int SHARING = greater(B_SCALE_SEGMENT, 8), COLUMN_SCALES = ceil_div(WIDTH, SHARING);
    constexpr bool FETCH_EARLY = B_SCALE_SEGMENT > 1 || WIDTH / 4 <= SPARE_REGISTERS;
    const bool in_turns = TAKES_TURNS && (SPLIT > 1 || tile.rows.size() > BLOCK_M - 64 * SLABS);
    if (AHEAD && tile.steps() > 0) shared.ring().wait_full(slot);
#pragma unroll UNROLL
    for (int left = tile.steps(); left > 0; --left) {
        if (!AHEAD) shared.ring().wait_full(slot);
        const u32 stage = slot.stage;
        slot.next();
        const ScalesA a_scales = shared.a_scales(stage);
        const ScalesB b_scales = shared.b_scales(stage);
        const auto fetch = [&](int i) -> Float2 {
            if constexpr (B_SCALE_SEGMENT == 1) return load_shared<Float2>(b_scales.at(seat.column(4 * i)));
            const float both = load_shared<float>(b_scales.at(i * SHARING));
            return {both, both};
        };
        Float2 fetched[COLUMN_SCALES];
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            float product[WIDTH / 2];
            if (in_turns) wait_for_turn(seat);
            wgmma_fence();
            issue<WIDTH>(product, shared, stage, seat, slab, false);
            wgmma_commit();
            if (in_turns) pass_turn(seat);
            if (slab == 0) meanwhile();
            const float upper = load_shared<float>(a_scales.at(seat.row(slab, 0)));
            const float lower = A_SCALE_SEGMENT == 1 ? load_shared<float>(a_scales.at(seat.row(slab, 2))) : upper;
            if (FETCH_EARLY && slab == 0) {
#pragma unroll
                for (int i = 0; i < COLUMN_SCALES; ++i) fetched[i] = fetch(i);
            }
            if (AHEAD && slab == SLABS - 1 && left > 1) shared.ring().wait_full(slot);
            wgmma_wait<0>();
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
        }
        if constexpr (!FETCH_EARLY) {
            sync_warp();
            shared.ring().release(stage);
        }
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
