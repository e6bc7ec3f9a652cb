// out (+)= activation(A B^T + bias), for every dtype, layout and form of grouping.
//
// A tile of m x n does m n / (m + n) products for each element that it loads, so large problems take the largest tile
// that registers hold, and pairs of blocks multicast the operand that they share. Blocks are persistent: one warp feeds
// a ring of stages by TMA, across tile borders, and consumer warpgroups only issue wgmmas. The epilogue hides under the
// next tile (DEFERRED) or under the other warpgroup's (PINGPONG).
//
// With few tokens, the time is that of reading the weights once. They take wgmma's 64-row side (SWAPPED), so that no
// work is spent on padding, and a cluster splits K (SPLIT) until every SM streams. Such a block uses half an SM, so the
// next kernel's block moves in beside it and prefetches its own weights while this one finishes.
#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"

// L2 is coherent, so a prefetch is right even while the previous kernel still writes the weights.
INLINE void prefetch_weights(const Params& p) {
    Work tile;
    if (GROUPING != Grouping::batch || !Scheduler().next(p, tile)) return;
#pragma unroll 1
    for (int step = 0; step < lesser(tile.steps(), p.common.prefetch_steps); ++step) {
        const Range depth = {tile.depth.begin + step * BLOCK_K, tile.depth.end};
        if constexpr (SWAPPED) OperandA::prefetch(p.a[0], tile.rows, depth, tile.a_batch);
        else OperandB::prefetch(p.b[0], tile.columns, depth, tile.b_batch);
    }
}

INLINE void load_operands(const Params& p, Shared shared) {
    Slot<STAGES> slot;
    Scheduler scheduler;
    for (Work tile; scheduler.next(p, tile);) {
        const Eviction weights = tile.weights_read_once ? Eviction::first : Eviction::normal;
        const Eviction for_a = SWAPPED ? weights : Eviction::normal, for_b = SWAPPED ? Eviction::normal : weights;
#pragma unroll 1
        for (Range depth = tile.depth; depth.size() > 0; depth.begin += BLOCK_K, slot.next()) {
            shared.ring().wait_empty(slot);
            if (elect_one()) {
                const u32 full = shared.ring().full(slot.stage);
                barrier_arrive_expecting(full, Shared::STAGE_BYTES);
                shared.a(slot.stage).load(p.a[tile.problem], tile.rows, depth, tile.a_batch, full, for_a);
                shared.b(slot.stage).load(p.b[tile.problem], tile.columns, depth, tile.b_batch, full, for_b);
            }
            // No sooner, so that the next kernel's prefetch fills the gap between the two and competes with neither.
            if (depth.size() <= p.common.lead_steps * BLOCK_K) let_next_kernel_start();
        }
    }
    let_next_kernel_start();
    shared.ring().drain(slot);
}

INLINE void load_scales(const Params& p, Shared shared) {
    Slot<STAGES> slot;
    Scheduler scheduler;
    for (Work tile; scheduler.next(p, tile);) {
        const Shape& shape = p.shape[tile.problem];
        ScalesA::Source a(p.a_scales[tile.problem], shape.a_scales, tile.rows, tile.depth.begin, tile.a_batch);
        ScalesB::Source b(p.b_scales[tile.problem], shape.b_scales, tile.columns, tile.depth.begin, tile.b_batch);
#pragma unroll 1
        for (int step = tile.steps(); step > 0; --step, slot.next()) {
            shared.ring().wait_empty(slot);
            a.load_step(shared.a_scales(slot.stage));
            b.load_step(shared.b_scales(slot.stage));
            barrier_arrive_after_copies(shared.ring().full(slot.stage));
        }
    }
}

INLINE void consume(const Params& p, Shared shared, Seat seat) {
    constexpr bool STARTED = SCALED || HAS_BIAS;  // otherwise the first wgmma overwrites the sums
    const auto pass_turn = [&] {
        if constexpr (PINGPONG) named_arrive(TURN_BARRIER + 1 - seat.warpgroup, CONSUMER_THREADS);
    };
    Outbox<Out> outbox;
    const auto send_some = [&] {
        if constexpr (DEFERRED) outbox.send_next(p, shared, seat);
    };

    Slot<STAGES> slot;
    Scheduler scheduler;
    if (seat.warpgroup == 1) pass_turn();
    int turn = 0;
    for (Work tile; scheduler.next(p, tile); turn ^= 1) {
        if (PINGPONG && turn != seat.warpgroup) {
            slot.skip(tile.steps());
            continue;
        }
        Sums sums;
        if (STARTED || tile.steps() == 0) start_sums(sums, p, tile, seat);
        if constexpr (PINGPONG) named_sync(TURN_BARRIER + seat.warpgroup, CONSUMER_THREADS);
        with_width(tile.columns.size(), [&]<int WIDTH>(Int<WIDTH>) {
            if constexpr (SCALED) multiply_scaled<WIDTH>(sums, tile.steps(), shared, slot, seat, send_some), pass_turn();
            else multiply_plain<WIDTH>(sums, STARTED, tile.steps(), shared, slot, seat, send_some, pass_turn);
        });

        const Output output(p, tile, seat);
        if constexpr (SPLIT > 1) {
            reduce_split_and_store(sums, output, shared, seat);
            break;  // the grid has a cluster for each tile
        } else if (!ACCUMULATE || GROUPING == Grouping::batch || tile.steps() > 0) {
            for_each_four([&](int slab, int entry) { output.finish(&sums[slab][entry], slab, entry); });
            if constexpr (STAGED) {
                if constexpr (DEFERRED) outbox.send_rest(p, shared, seat);
                outbox.fill(sums, tile);
                if constexpr (!DEFERRED) outbox.send_rest(p, shared, seat);
            } else {
                for_each_four([&](int slab, int entry) { output.store(&sums[slab][entry], slab, entry); });
            }
        }
    }
    if constexpr (DEFERRED) outbox.send_rest(p, shared, seat);
    if (STAGED && seat.warp == 0) tma_wait_read<0>();
}

KERNEL(Params, p) {
    constexpr int LOADER = 4 * CONSUMERS;
    const Shared shared;
    const int warp = shuffle(thread_index() / 32, 0);  // the shuffle tells the compiler that it is uniform
    if (warp == LOADER && elect_one()) {
        prefetch_map(p.a[0]), prefetch_map(p.b[0]);
        prefetch_weights(p);
    } else if (warp == 0 && elect_one()) {
        if constexpr (STAGED) prefetch_map(p.d[0]);
        shared.ring().init(SCALED && SCALE_MODE != 2 ? 1 + 32 : 1, 4 * TEAM);
        if constexpr (SPLIT > 1) barrier_init(shared.sums_barrier(), 4 * CONSUMERS);
        fence_barrier_init();
    }
    sync_block();
    if constexpr (CLUSTER > 1) sync_cluster();
    wait_for_previous_kernel();

    if (warp >= LOADER) {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
        if (warp == LOADER) load_operands(p, shared);
        else if (SCALED && SCALE_MODE != 2 && warp == LOADER + 1) load_scales(p, shared);
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, shared, {int(u32(warp) / 4), int(u32(warp) % 4), lane_index()});
    }
}
