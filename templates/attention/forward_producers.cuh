// The forward kernel's four producer warps: one finds work, and the others load Q, K and V for it.
#pragma once
#include "attention/forward_layout.cuh"

struct Keys {
    const Params& params;

    INLINE Span span(int sequence, int count, int rows) const {
        return PAGED ? params.cache.span(params.paging, sequence, count) : params.keys.span(sequence, count, rows);
    }
};

// For one thread. DRAM would be idle while the first packed tiles are found, and in a small call these are their keys.
INLINE void prefetch_keys(const Params& params) {
    const u32 kv_heads = u32(params.shape.heads) / params.shape.group, head = block_index() % kv_heads;
    const int row = block_index() / kv_heads * BLOCK_N, rows = params.shape.k_rows - row;
    const auto prefetch = [&](int panels, const TensorMap& map, const Strides& strides) {
#pragma unroll 1
        for (int panel = 0; panel < panels; ++panel)
            tma_prefetch(map, Rows(strides, 0, row, head, rows).at(panel * 64, 0));
    };
    if (rows <= 0) return;
    prefetch(KTile::PANELS, params.k_map, params.k_strides), prefetch(VTile::PANELS, params.v_map, params.v_strides);
}

INLINE void find_work(const Params& params, Shared shared) {
    const Keys keys{params};
    Schedule<WORK_TOKENS, PACK, Keys> schedule{params.shape, params.queries, keys, params.band};
    const u32 cluster = block_index() / CLUSTER, clusters = block_count() / CLUSTER;
    const bool leader = lane_index() == 0;
    const bool stopped = CACHED && params.counter && ballot(load_global(params.counter) == STOPPED);
    for (u32 count = 0;; ++count) {
        // Dealt back and forth, so that falling costs even out.
        u32 number = count * clusters + (count % 2 ? clusters - 1 - cluster : cluster);
        if (count && params.counter) number = clusters + shuffle(leader ? atomic_add(params.counter, 1) : 0, 0);
        Work work = stopped ? Work{.tokens = -1} : schedule.find(number);
        if (PAGED && WINDOWED && params.boxes.rows && params.cache.table && work.keys.count) {  // start on a box
            const auto [first, keys, lower, upper] = work.keys;
            const int early = u32(first) % params.boxes.rows;
            work.keys = {first - early, keys + early, lower + early, upper + early};
        }
        if (leader) {
            store_shared(shared.work(count), work);
            barrier_arrive(shared.work_ready(count));
        }
        if (!work.exists()) return;
        barrier_wait(shared.work_wanted(), count % 2);
    }
}

// Keys go backwards, so that the blocks on the causal diagonal come first.
template <bool KEYS> INLINE void load_blocks(const Params& params, Shared shared) {
    const TensorMap& map = KEYS ? params.k_map : params.v_map;
    const auto ring = KEYS ? shared.k_ring() : shared.v_ring();
    const int share = block_index() % CLUSTER * (BLOCK_N / CLUSTER);
    Slot<STAGES> slot;
    for (u32 count = 0;; ++count) {
        const Work work = shared.await_work(count);
        if (!work.exists()) break;
        const Rows rows(KEYS ? params.k_strides : params.v_strides, work.batch, work.keys.first, work.kv_head,
                        work.keys.count);
        const auto load = [&](auto tile, int row) {
            barrier_arrive_expecting(ring.full(slot.stage), tile.BYTES);
#pragma unroll
            for (int panel = 0; panel < tile.PANELS; ++panel) {
                const Coordinates at = rows.at(panel * 64, row + share);
                if constexpr (CLUSTER == 1) tma_load(tile.box(panel), map, at, ring.full(slot.stage));
                else tma_load_multicast(tile.box(panel, share), map, at, ring.full(slot.stage), (1 << CLUSTER) - 1);
            }
        };
#pragma unroll 1
        for (int block = last_block(work); block >= 0; --block, slot.next()) {
            if constexpr (KEYS) shared.want_work(work, block);
            ring.wait_empty(slot);
            if constexpr (KEYS) load(shared.k(slot.stage), block * BLOCK_N);
            else load(shared.v(slot.stage), block * BLOCK_N);
        }
    }
    if constexpr (!KEYS) let_next_kernel_start();
    ring.drain(slot);
}

// Loads queries and, if STAGED, first stores the output that their stage came back with.
INLINE void move_queries(const Params& params, Shared shared) {
    Slot<Q_STAGES> slot;
    const auto store = [&](int count) {
        if (!STAGED || count < 0) return;
        const Work work = shared.read_work(count);
        const Rows rows(params.out_strides, work.batch, work.row, work.head, work.stored);
#pragma unroll 1
        for (int group = 0; group < WARPGROUPS; ++group) {
            shared.q_ring(group).wait_empty(slot);
#pragma unroll
            for (int panel = 0; panel < OutTile::PANELS; ++panel)
                tma_store(shared.q(group, slot.stage).box(panel), params.out_map,
                          rows.at(panel * 64, first_token(group)));
        }
        tma_commit();
    };
    int count = 0;
    for (;; ++count, slot.next()) {
        store(count - Q_STAGES);
        const Work work = shared.await_work(count);
        if (!work.exists()) break;
        const Rows rows(params.q_strides, work.batch, work.row, work.head, work.tokens);
        if constexpr (STAGED) {
            tma_wait_read<0>();
        } else {  // the stage comes free only a step before it is needed
#pragma unroll 1
            for (int group = 0; group < WARPGROUPS; ++group)
#pragma unroll
                for (int panel = 0; panel < QTile::PANELS; ++panel)
                    tma_prefetch(params.q_map, rows.at(panel * 64, first_token(group)));
        }
#pragma unroll 1
        for (int group = 0; group < WARPGROUPS; ++group) {
            const auto ring = shared.q_ring(group);
            ring.wait_empty(slot);
            barrier_arrive_expecting(ring.full(slot.stage), QTile::BYTES);
#pragma unroll
            for (int panel = 0; panel < QTile::PANELS; ++panel)
                tma_load(shared.q(group, slot.stage).box(panel), params.q_map, rows.at(panel * 64, first_token(group)),
                         ring.full(slot.stage), Eviction::first);
        }
    }
    if constexpr (STAGED) {
#pragma unroll 1
        for (int lag = Q_STAGES - 1; lag > 0; --lag) slot.next(), store(count - lag);
        tma_wait_read<0>();
    }
}
