// out (+)= activation(A B^T + bias), for every dtype, layout and form of grouping.
//
// A tile of m x n does m n / (m + n) products for each element that it loads, so large problems take the largest tile
// that registers hold, and pairs of blocks multicast the operand that they share. Blocks are persistent: loaders feed
// a ring of stages by TMA, across tile borders, and consumer warpgroups only issue wgmmas. The epilogue hides under the
// next tile (DEFERRED) or under the other warpgroup's (PINGPONG). A part-filled last wave takes as long as a full one,
// so with the tokens along the columns (SWAPPED), their tiles are as wide as fills whole waves (FLEXIBLE). Uneven tiles
// go to whichever block is free (DEALT).
//
// With few tokens, the time is that of reading the weights once. They take wgmma's 64-row side (SWAPPED), so that no
// work is spent on padding, and a cluster splits K (SPLIT) until every SM streams. Such a block uses half an SM, so the
// next kernel's block moves in beside it and prefetches its own weights while this one finishes.
#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/quantized_output.cuh"

INLINE Boxes boxes_of(bool weights, const Params& p, Shared shared, const Work& tile) {
    const int i = tile.problem;
    if (GATED && weights)
        return SWAPPED ? shared.a(0).gated_boxes(p.a[i], tile.rows, tile.depth, tile.a_batch)
                       : shared.b(0).gated_boxes(p.b[i], tile.columns, tile.depth, tile.b_batch);
    if (FLEXIBLE && EDGES_KNOWN && !weights)
        return shared.b(0).fitted_box(p.b[i], p.common.loaded_width, tile.columns, tile.depth, tile.b_batch);
    return weights == SWAPPED ? shared.a(0).boxes(p.a[i], p.a_strip[i], tile.rows, tile.depth, tile.a_batch)
                              : shared.b(0).boxes(p.b[i], p.b_strip[i], tile.columns, tile.depth, tile.b_batch);
}

// With no table to read, a block finds its first tile while the previous kernel still runs.
constexpr bool STARTS_EARLY = GROUPING == Grouping::batch;

// L2 is coherent, so a prefetch is right even while the previous kernel still writes the weights.
INLINE void prefetch(bool weights, const Params& p, Shared shared, const Work& tile) {
    constexpr bool MAY_STREAM = STARTS_EARLY && (SWAPPED || BLOCK_M * BLOCK_N < 128 * 256);
    if (!MAY_STREAM) return prefetch_map(weights == SWAPPED ? p.a[0] : p.b[0]);
    Boxes boxes = boxes_of(weights, p, shared, tile);
    prefetch_map(*boxes.map);
#pragma unroll 1
    for (int left = weights ? lesser(tile.steps(), p.common.prefetch_steps) : 0; left > 0; --left, boxes.next_step())
        boxes.for_each([&](Coordinates at, u32) { tma_prefetch(*boxes.map, at); });
}

// Weights that are read once leave L2 first, so results gather there. Written back a few at a time, those cost memory
// three times as much as in a burst. So in a part of each period, all blocks load weights that push the results out.
INLINE Eviction eviction_now(const Params& p) {
    const u32 flush = SPLIT > 1 || LOADS_BY_TURNS ? 0 : p.common.flush_nanoseconds;  // one wave stores little
    return flush && shuffle(nanoseconds(), 0) % FLUSH_PERIOD < flush ? Eviction::normal : Eviction::first;
}

// A warp for each operand: one that issued both would take longer over a step than a small tile's wgmmas do.
INLINE void load_operand(bool weights, const Params& p, Shared shared, Scheduler scheduler) {
    const bool draws = DEALT && weights;
    Slot<STAGES> slot;
    for (const Work& tile = scheduler.tile; !scheduler.done; scheduler.advance(p)) {
        Boxes boxes = boxes_of(weights, p, shared, tile);
        const int lead = weights ? p.common.lead_steps : 0;
        const int draw_at = lesser(tile.steps(), Dealer::LEAD_STEPS);
        u32 drawn = 0;
        if (draws && draw_at == 0) Dealer::draw(p, drawn);
#pragma unroll 1
        for (int left = tile.steps(); left > 0; --left, slot.next(), boxes.next_step()) {
            shared.ring().wait_empty(slot);
            const u32 full = shared.ring().full(slot.stage);
            if (elect_one()) barrier_arrive_expecting(full, boxes.bytes);
            const Eviction eviction = weights && tile.weights_read_once ? eviction_now(p) : Eviction::normal;
            if (boxes.is_own_turn(left)) boxes.load(slot.stage * Shared::STAGE_BYTES, full, eviction);
            // No sooner, so that the next kernel's prefetch fills the gap between the two and competes with neither.
            if (left == lead) let_next_kernel_start();
            if (draws && left == draw_at) Dealer::draw(p, drawn);
        }
        if (draws) scheduler.dealer.deal(drawn);
    }
    if (weights) {
        if (p.common.lead_steps >= 0) let_next_kernel_start();
        shared.ring().drain(slot);
        if constexpr (DEALT) scheduler.dealer.drain();
    }
}

// What TMA cannot load. `start` takes a tile, and returns what loads a step of it into a stage.
INLINE void load_by_lanes(const Params& p, Shared shared, Scheduler scheduler, auto start) {
    Slot<STAGES> slot;
    for (const Work& tile = scheduler.tile; !scheduler.done; scheduler.advance(p)) {
        auto load_step = start(tile);
#pragma unroll 1
        for (int left = tile.steps(); left > 0; --left, slot.next()) {
            shared.ring().wait_empty(slot);
            load_step(slot.stage, shared.ring().full(slot.stage));
        }
    }
}

INLINE void gather_tokens(const Params& p, Shared shared, Scheduler scheduler) {
    load_by_lanes(p, shared, scheduler, [&](const Work& tile) {
        return [=, gather = Gather(p, tile)](u32 stage, u32 full) mutable {
            gather.load_step(shared.tokens(stage));
            barrier_arrive_after_copies(full);
        };
    });
}

template <bool OF_A, bool OF_B> INLINE void load_scales(const Params& p, Shared shared, Scheduler scheduler) {
    if constexpr (SCALED)
        load_by_lanes(p, shared, scheduler, [&](const Work& tile) {
            return [=, a = ScalesA::Source(p, tile), b = ScalesB::Source(p, tile)](u32 stage, u32 full) mutable {
                if (OF_A) a.load_step(shared.a_scales(stage), full);
                if (OF_B) b.load_step(shared.b_scales(stage), full);
            };
        });
}

// Of the producer's four warps. Scales have two where they can, since their pointers crowd one warp's registers.
constexpr int PRODUCER_WARPS = SCALED ? 4 : GATHERED ? 3 : 2;

INLINE void produce(int warp, const Params& p, Shared shared, Scheduler scheduler) {
    if constexpr (GATHERED) {
        if (warp == 0) load_operand(true, p, shared, scheduler);
        else if (warp == 1) load_scales<true, true>(p, shared, scheduler);
        else gather_tokens(p, shared, scheduler);
    } else {
        // One loop for both compiles faster, but is too slow for the short steps of a large cluster.
        if (LOADS_BY_TURNS && warp == 0) load_operand(true, p, shared, scheduler);
        else if (LOADS_BY_TURNS && warp == 1) load_operand(false, p, shared, scheduler);
        else if (warp <= 1) load_operand(warp == 0, p, shared, scheduler);
        else if (warp == 2) load_scales<true, false>(p, shared, scheduler);
        else load_scales<false, true>(p, shared, scheduler);
    }
}

INLINE void consume(const Params& p, Shared shared, Scheduler scheduler, Seat seat) {
    constexpr bool STARTED = SCALED || HAS_BIAS;  // otherwise the first wgmma overwrites the sums
    Outbox<Out> outbox;
    const auto send_some = [&] {
        if constexpr (DEFERRED) outbox.send_if_due(p, shared, seat);
    };

    Slot<STAGES> slot;
    const Work& tile = scheduler.tile;
    if ((PINGPONG || TAKES_TURNS) && seat.warpgroup == 1) pass_turn(seat);
    for (int turn = 0;; turn ^= 1, scheduler.advance(p)) {
        if constexpr (DEFERRED) outbox.spread_over(scheduler.done ? 0 : tile.steps(), p, shared, seat);
        if (scheduler.done) break;
        if (PINGPONG && turn != seat.warpgroup) {
            slot.skip(tile.steps());
            continue;
        }
        if constexpr (GROUPING == Grouping::spans && !QUANTIZED) clear_padding(p, tile);
        if (TEAM > 1 && SPLIT == 1 && tile.rows.size() <= seat.slab_row(0)) {
            sit_out(tile.steps(), shared, slot);
            continue;
        }

        Sums sums;
        if (STARTED || tile.steps() == 0) start_sums(sums, p, tile, seat);
        if constexpr (PINGPONG) wait_for_turn(seat);
        with_width<WIDTH_BY_STEP ? BLOCK_N : NARROWEST, BLOCK_N>(tile, [&]<int WIDTH>(Int<WIDTH>) {
            if constexpr (SCALED) multiply_scaled<WIDTH>(sums, tile, shared, slot, seat);
            else multiply_plain<WIDTH>(sums, STARTED, tile, shared, slot, seat, send_some);
        });

        if constexpr (GATE == Gate::interleaved) separate_parts(sums, seat);
        const Output output(p, tile, seat);
        if constexpr (SPLIT > 1) {
            reduce_split_and_store(sums, output, shared, seat);
            break;  // the grid has a cluster for each tile
        } else if (!ACCUMULATE || GROUPING == Grouping::batch || tile.steps() > 0 ||
                   (HAS_BIAS && tile.bias_group >= 0)) {
            if constexpr (Output::FINISHES)
                for_each_four([&](int slab, int entry) { output.finish(sums, slab, entry); });
            if constexpr (QUANTIZED) {
                store_quantized<Out>(sums, p, tile, seat);
            } else if constexpr (STAGED) {
                outbox.fill(sums, tile, p, shared, seat);
            } else {
                for_each_four([&](int slab, int entry) { output.store(&sums[slab][entry], slab, entry); });
            }
        }
    }
    if (STAGED && seat.warp == 0) tma_wait_read<0>();
}

KERNEL(Params, p) {
    constexpr int LOADER = 4 * CONSUMERS;
    const Shared shared;
    const int warp = shuffle(thread_index() / 32, 0);  // the shuffle tells the compiler that it is uniform
    Scheduler scheduler;  // a zeroed tile would keep the fixed sizes from being constants
    scheduler.dealer = shared.dealer();
    if constexpr (STARTS_EARLY) scheduler.start(p);
    if (warp == LOADER || warp == LOADER + 1) {
        if (elect_one()) prefetch(warp == LOADER, p, shared, scheduler.tile);
    } else if (warp == 0 && elect_one()) {
        if constexpr (STAGED) prefetch_map(p.d[0]);
        shared.ring().init((GATHERED ? 1 + Gather::LANES : 2) + ScalesA::ARRIVALS + ScalesB::ARRIVALS, 4 * TEAM);
        if constexpr (SPLIT > 1) barrier_init(shared.sums_barrier(), 4 * CONSUMERS);
        if constexpr (DEALT) shared.dealer().ring().init(1, 4 * CONSUMERS + PRODUCER_WARPS);
        fence_barrier_init();
    }
    sync_block();
    if constexpr (CLUSTER > 1) sync_cluster();
    wait_for_previous_kernel();

    // A tile that is found before the roles part would spill where registers are tight.
    if (warp >= LOADER) {
        if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
        if constexpr (!STARTS_EARLY) scheduler.start(p);
        produce(warp - LOADER, p, shared, scheduler);
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
        if constexpr (!STARTS_EARLY) scheduler.start(p);
        consume(p, shared, scheduler, {int(u32(warp) / 4), int(u32(warp) % 4), lane_index()});
    }
}
