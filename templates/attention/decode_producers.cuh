// The decode kernel's producers: a warp that finds work and its pages, three that load, and four that widen FP8.
#pragma once
#include "attention/decode_schedule.cuh"

// A load would return only after the copies queued ahead of it, so table entries go to shared memory unawaited.
INLINE void find_pages(const Params& params, Shared shared, Member member, Start start) {
    const int lane = thread_index() % 32;
    const auto ring = shared.lookup_ring();
    Slot<LOOKUPS> slot, last{0, 1};
    u32 count = 0;
    const auto publish = [&](const Work& work) {
        if (lane == 0) store_shared(shared.work(count), work), barrier_arrive(shared.work_ready(count));
        ++count;
    };
    walk_span(params, member, start, [&](const Work& work, int sequence) {
        publish(work);
        for (int step = work.begin; step < work.end; ++step, last = slot, slot.next()) {
            ring.wait_empty(slot);
#pragma unroll
            for (int first = 0; first < BLOCK_N; first += 32) {
                const int index = step * BLOCK_N + first + lane;
                const u32 key = work.keys.first + index, place = shared.place(slot.stage, first + lane);
                const bool present = index < work.keys.count;
                if (present && params.cache.table) copy_async(place, params.cache.entry(params.paging, sequence, key));
                else store_shared(place, sequence);
                store_shared(place + 4, present ? int(key % params.paging.page_size) : -1);
            }
            barrier_arrive_after_copies(ring.full(slot.stage));
            sync_warp();
            if (lane == 0) barrier_arrive(ring.full(slot.stage));
        }
    });
    publish({});
    ring.wait_full(last);
}

INLINE void load_tiles(const Params& params, Shared shared, Member member) {
    constexpr int ROUND = 4 * LOADER_WARPS, PADDED = ceil_div(DIM, 16) * 16;
    const int own = thread_index() / 8 - 4;
    const char* const k = params.k + member.kv_head * params.k_strides.head;
    const char* const v = params.v + member.kv_head * params.v_strides.head;
    const Eviction eviction = EVICT ? Eviction::first : Eviction::normal;
    Slot<Q_STAGES> q_slot;
    Slot<LOOKUPS> lookup;
    Slot<STAGES> slot, last{0, 1};
    for (u32 count = 0;; ++count, q_slot.next()) {
        const Work work = shared.await_work(count);
        if (!work.exists()) break;
        shared.q_ring().wait_empty(q_slot);
        for (int row = own; row < ceil_div(work.rows.count, 16) * 16; row += ROUND)
            copy_row<Element, DIM, PADDED>(shared.q(q_slot.stage), row, params.q + work.rows.offset(params.q_strides, row),
                                           row < work.rows.count, Eviction::normal);

        for (int step = work.begin; step < work.end; ++step, lookup.next(), last = slot, slot.next()) {
            shared.lookup_ring().wait_full(lookup);
            Place places[ceil_div(BLOCK_N, ROUND)];
#pragma unroll
            for (int first = 0; first < BLOCK_N; first += ROUND)
                places[first / ROUND] = load_shared<Place>(shared.place(lookup.stage, lesser(first + own, BLOCK_N - 1)));
            shared.ring().wait_empty(slot);
#pragma unroll
            for (int first = 0; first < BLOCK_N; first += ROUND) {
                const Place place = places[first / ROUND];
                if (first + ROUND > BLOCK_N && first + own >= BLOCK_N) break;
                copy_row<Cached, DIM, PADDED>(shared.k(slot.stage), first + own,
                                              k + offset_of(place, params.paging, params.k_strides), place.row >= 0, eviction);
                if constexpr (!LATENT)
                    copy_row<Cached, V_DIM>(shared.v(slot.stage), first + own,
                                            v + offset_of(place, params.paging, params.v_strides), place.row >= 0, eviction);
            }
            barrier_arrive_after_copies(shared.landed(slot.stage));
            sync_warp();
            shared.lookup_ring().release(lookup.stage);
        }
    }
    let_next_kernel_start();
    barrier_wait(shared.landed(last.stage), last.phase);
}

template <typename Narrow> INLINE void widen_stage(Shared shared, Slot<STAGES> slot) {
    barrier_wait(shared.landed(slot.stage), slot.phase);
    widen_tile<Element, Narrow, DIM>(shared.k(slot.stage));
    if constexpr (!LATENT) widen_tile<Element, Narrow, V_DIM>(shared.v(slot.stage));
    fence_async_proxy();
    sync_warp();
    if (thread_index() % 32 == 0) barrier_arrive(shared.ring().full(slot.stage));
}

template <typename Narrow> INLINE void widen_stages(Shared shared) {
    Slot<STAGES> slot;
    for (u32 count = 0;; ++count) {
        const Work work = shared.await_work(count);
        if (!work.exists()) break;
        for (int step = work.begin; step < work.end; ++step, slot.next()) widen_stage<Narrow>(shared, slot);
    }
}

// The chain of lengths, pages and keys is most of a small step, so its first links should be in L2 when it begins.
INLINE void prefetch_tables(const Params& params) {
    constexpr int LINES = 8, LINE_ENTRIES = 32;
    if (thread_index() >= LINES) return;
    const u32 index = u32(block_index()) * LINES + thread_index(), sequences = greater(params.batch.sequences, 1);
    const u32 sequence = index % sequences, entry = index / sequences * LINE_ENTRIES;
    if (index * LINE_ENTRIES < params.batch.sequences) {
        prefetch_global(params.cache.lengths + index * LINE_ENTRIES);
        if (params.q_offsets) prefetch_global(params.q_offsets + index * LINE_ENTRIES);
    }
    if (params.cache.table && u64(entry) * params.paging.page_size < params.paging.capacity)
        prefetch_global(params.cache.table + sequence * params.paging.table_stride + entry);
}
