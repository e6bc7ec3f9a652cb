// The forward kernel's loaders of keys and values from a paged cache. Each is a whole warp, whose lanes look pages up
// ahead of the copies. The warp competes with the softmax for issue slots, so its loops are unrolled and short.
#pragma once
#include "attention/forward_layout.cuh"

template <bool KEYS> struct PageLoader {
    using Tile = SharedTile<Element, BLOCK_N, KEYS ? QK_COLUMNS : V_COLUMNS>;
    static constexpr int COLUMNS = KEYS ? DIM : V_DIM, PADDED = KEYS ? ceil_div(DIM, 16) * 16 : V_DIM;

    const Params& params;
    Shared shared;
    Shared::KeyRing ring = KEYS ? shared.k_ring() : shared.v_ring();
    Slot<STAGES> slot = {};

    INLINE void run() {
        if (NARROW || params.boxes.rows == 0) load_all<0>();
        else if (params.boxes.rows == 16) load_all<16>();
        else if constexpr (BLOCK_N % 64 == 0) load_all<64>();
    }

private:
    template <int BOX_ROWS> INLINE void load_all() {
        for (u32 count = 0;; ++count) {
            const Work work = shared.await_work(count);
            if (!work.exists()) break;
            if constexpr (BOX_ROWS) load_boxes<BOX_ROWS>(work);
            else load_rows(work);
        }
        if constexpr (!KEYS) let_next_kernel_start();
        for (int i = 0; i < STAGES; ++i, slot.next()) barrier_wait(ring.full(slot.stage), slot.phase ^ 1);
    }

    // With FP8 it is opaque, or what follows from it stays in registers, of which the warp may have only 32.
    INLINE int lane() const {
        u32 thread = thread_index();
        if constexpr (NARROW) pin(thread);
        return thread % 32;
    }

    INLINE int row_of_key(const Work& work, int key) const { return params.paging.place(work.keys.first + key).row; }

    INLINE int page_of_key(const Work& work, int key) const {
        const int* const table = params.cache.pages_of(params.paging, work.sequence);
        if (!table || u32(key) >= work.keys.count) return work.sequence;
        return load_global(table + params.paging.place(work.keys.first + key).page);
    }

    INLINE Tile await_tile(const Work& work, int block) const {
        if (KEYS && lane() == 0) shared.want_work(work, block);
        ring.wait_empty(slot);
        return {KEYS ? shared.k(slot.stage).address : shared.v(slot.stage).address};
    }

    // By TMA. Each lane places one box, so the warp covers several blocks at once.
    template <int ROWS> INLINE void load_boxes(const Work& work) {
        constexpr int BOXES = BLOCK_N / ROWS, BLOCKS = 32 / BOXES;
        int key = (last_block(work) - lane() / BOXES) * BLOCK_N + lane() % BOXES * ROWS, page = page_of_key(work, key);
#pragma unroll 1
        for (int block = last_block(work); block >= 0;) {
            const Rows own(KEYS ? params.k_strides : params.v_strides, params.paging.clamped(page),
                           row_of_key(work, key), work.kv_head, clamp(work.keys.count - key, 0, ROWS));
            page = page_of_key(work, key -= BLOCKS * BLOCK_N);
#pragma unroll 1
            for (int first = 0; first < BLOCKS * BOXES && block >= 0; first += BOXES, --block, slot.next()) {
                const Tile tile = await_tile(work, block);
                if (elect_one()) barrier_arrive_expecting(ring.full(slot.stage), Tile::BYTES);
#pragma unroll
                for (int box = 0; box < BOXES; ++box) {
                    const Rows rows = own.of_lane(first + box);
                    if (!elect_one()) continue;
#pragma unroll
                    for (int panel = 0; panel < Tile::PANELS; ++panel)
                        tma_load(tile.box(panel, box * ROWS), KEYS ? params.k_map : params.v_map,
                                 rows.at(64 * panel, 0), ring.full(slot.stage));
                }
            }
        }
    }

    // By cp.async. Each lane finds one row in 32, and eight lanes copy it.
    INLINE void load_rows(const Work& work) {
        constexpr int ROUNDS = ceil_div(BLOCK_N, 32), BATCH = PRODUCER_REGISTERS > 32 && BLOCK_N % 32 == 0 ? 8 : 4;
        const CacheRows& cache = KEYS ? params.k_rows : params.v_rows;
        const char* const head = cache.chunk_of_lane(KEYS ? params.k : params.v, work.kv_head);
        int pages[ROUNDS];
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i) pages[i] = page_of_key(work, last_block(work) * BLOCK_N + 32 * i + lane());
#pragma unroll 1
        for (int block = last_block(work); block >= 0; --block, slot.next()) {
            const int key = block * BLOCK_N + lane(), present = work.keys.count - block * BLOCK_N - lane() / 8;
            u32 indices[ROUNDS];
#pragma unroll
            for (int i = 0; i < ROUNDS; ++i)
                indices[i] = cache.index(params.paging.clamped(pages[i]), row_of_key(work, key + 32 * i));
#pragma unroll
            for (int i = 0; i < ROUNDS; ++i) pages[i] = page_of_key(work, key - BLOCK_N + 32 * i);
            const Tile tile = await_tile(work, block);
#pragma unroll
            for (int first = 0; first < BLOCK_N; first += 4 * BATCH) {
                u32 own[BATCH];  // a shuffle queues behind the copies before it, so several go together
#pragma unroll
                for (int i = 0, row = first; i < BATCH; ++i, row += 4)
                    own[i] = shuffle(indices[row / 32], row % 32 + lane() / 8);
#pragma unroll
                for (int i = 0, row = first; i < BATCH; ++i, row += 4)  // the swizzle repeats every eight rows
                    copy_row<Cached, COLUMNS, PADDED>(Tile{tile.box(0, row / 8 * 8)}, row % 8 + lane() / 8,
                                                      cache.at(head, own[i]), row < present, Eviction::normal);
            }
            if constexpr (NARROW) widen(tile);
            else barrier_arrive_after_copies(ring.full(slot.stage));
        }
    }

    INLINE void widen(Tile tile) const {
        wait_for_copies();
        sync_warp();
        constexpr int BATCH = PRODUCER_REGISTERS > 32 ? 2 : 1;
#pragma unroll 1
        for (int row = 0; row < BLOCK_N; row += 16)
            widen_rows<Element, Cached, COLUMNS, 16, 2, BATCH>(Tile{tile.box(0, row)}, lane());
        fence_async_proxy();
        barrier_arrive(ring.full(slot.stage));
    }
};
