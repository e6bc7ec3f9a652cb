// The forward kernel's loader for caches that TMA cannot serve: those of small pages, and those of FP8.
//
// Beside busy tensor cores a warp issues an instruction only every nine clocks or so. So this is a warpgroup of its
// own, and its step is kept short. FP8 lands in a staging area a step ahead, and the thread that copied it widens it.
#pragma once
#include "attention/forward_layout.cuh"

// Adjacent lanes copy a row of a panel, and the warpgroup takes a block of keys in rounds.
constexpr int ROW_LANES = NARROW ? 4 : 8, ROUND_ROWS = 128 / ROW_LANES, ROUNDS = ceil_div(BLOCK_N, ROUND_ROWS);
static_assert(!BY_ROWS || BLOCK_N % ROUND_ROWS == 0);

INLINE u32 loader_row() { return u32(thread_index()) % 128 / ROW_LANES; }
INLINE u32 lane_of_row() { return u32(thread_index()) % ROW_LANES; }

// A thread's part in a block of keys. The i-th lane of a row knows the place of the row of round i.
struct KeyBlock {
    int kv_head = -1;
    int present = 0;  // keys, from the thread's first on
    Place place = {};

    INLINE bool exists() const { return kv_head >= 0; }
};

// The blocks of all pieces of work, one after another.
struct KeyBlocks {
    static constexpr int FOREVER = 16;  // more blocks than are asked for after the last

    u32 count = 0;
    int block = -1, wanting = 0, first = 0, keys = 0, sequence = 0, kv_head = 0;
    const int* pages = nullptr;

    INLINE KeyBlock next(const Params& params, Shared shared) {
        if (block < 0) {
            const Work work = shared.await_work(count++);
            block = work.exists() ? last_block(work) : FOREVER, wanting = lesser(block, 1);
            first = work.keys.first, keys = work.keys.count, sequence = work.sequence;
            kv_head = work.exists() ? work.kv_head : -1, pages = params.cache.pages_of(params.paging, sequence);
        }
        if (block == wanting && u32(thread_index()) % 128 == 0) barrier_arrive(shared.work_wanted());
        const int own = block-- * BLOCK_N + loader_row(), key = own + lane_of_row() * ROUND_ROWS;
        const auto [entry, row] = params.paging.place(first + key);
        return {kv_head, keys - own, {load_global_if(pages && key < keys, pages + entry, sequence), row}};
    }
};

template <bool KEYS, typename Wide> struct RowLoader {
    using Tile = SharedTile<Element, BLOCK_N, KEYS ? QK_COLUMNS : V_COLUMNS>;
    static constexpr int COLUMNS = KEYS ? DIM : V_DIM, PADDED = KEYS ? ceil_div(DIM, 16) * 16 : V_DIM;
    static constexpr int CHUNKS = ROUNDS * Tile::PANELS;  // of a thread, round by round

    const Params& params;
    Shared shared;
    Slot<STAGES> slot = {};

    INLINE void fetch(const KeyBlock& block) {
        const CacheRows& cache = KEYS ? params.k_rows : params.v_rows;
        const char* const head = cache.start_of(KEYS ? params.k : params.v, block.kv_head, 16 * lane_of_row());
        const u32 index = cache.index(params.paging.clamped(block.place.page), block.place.row);
        const char* rows[ROUNDS];  // a shuffle queues behind the copies before it, so they all go first
#pragma unroll
        for (int i = 0; i < ROUNDS; ++i) rows[i] = cache.at(head, shuffle_within<ROW_LANES>(index, i));
        const u32 to = NARROW ? 0 : first_place(0);
        if constexpr (!NARROW) ring().wait_empty(slot);
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i) {
            const int round = i / Tile::PANELS, panel = i % Tile::PANELS;
            if (is_within(PADDED, i))
                copy_or_clear_async<Eviction::normal>(NARROW ? staged(i) : to + offset_of(i),
                                                      rows[round] + 64 * sizeof(Cached) * panel,
                                                      round * ROUND_ROWS < block.present && is_within(COLUMNS, i));
        }
    }

    // One arrival a warp, since each wakes all the warps that wait on any barrier.
    INLINE void publish() {
        sync_warp();
        if (elect_one()) barrier_arrive(ring().full(slot.stage));
        slot.next();
    }

    INLINE void widen() {
        constexpr int BATCH = CHUNKS % 4 == 0 && LOADER_REGISTERS > 48 ? 4 : CHUNKS % 2 == 0 ? 2 : 1;
        const u32 to[2] = {first_place(0), first_place(1)};
        wait_for_copies<1>();
#pragma unroll
        for (int first = 0; first < CHUNKS; first += BATCH) {
            Words4 narrow[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) narrow[i] = load_shared<Words4>(staged(first + i));
            if (first == 0) ring().wait_empty(slot);
#pragma unroll
            for (int i = 0; i < 2 * BATCH; ++i)
                if (is_within(COLUMNS, first + i / 2))
                    store_shared(to[i % 2] + offset_of(first + i / 2),
                                 widen_eight<Wide, Cached>(narrow[i / 2].word + i % 2 * 2));
        }
        fence_async_proxy();
        publish();
    }

private:
    INLINE Shared::KeyRing ring() const { return KEYS ? shared.k_ring() : shared.v_ring(); }
    INLINE u32 staged(int chunk) const { return shared.staging(KEYS) + (128 * chunk + u32(thread_index()) % 128) * 16; }

    INLINE static int own_column() { return lane_of_row() * 64 / ROW_LANES; }
    INLINE static bool is_within(int columns, int chunk) {
        const int first = chunk % Tile::PANELS * 64;
        return first + 64 <= columns || first + own_column() < columns;
    }

    // Of the thread's first chunk, which in FP8 has two halves. The swizzle is the same in every round.
    INLINE u32 first_place(int half) const {
        const Tile tile{KEYS ? shared.k(slot.stage).address : shared.v(slot.stage).address};
        u32 place = tile.at(loader_row(), own_column() + 8 * half);
        return pin(place), place;
    }
    INLINE static u32 offset_of(int chunk) {
        return Tile{0}.box(chunk % Tile::PANELS, chunk / Tile::PANELS * ROUND_ROWS);
    }
};

// Keys go a block ahead of values, which is the order in which their stages come free.
INLINE void load_rows(const Params& params, Shared shared) {
    RowLoader<true, Element> k{params, shared};
    RowLoader<false, Value> v{params, shared};
    KeyBlocks blocks;
    KeyBlock values, keys = blocks.next(params, shared);
    for (bool staged = false; keys.exists() || values.exists() || staged;) {
        const KeyBlock later = blocks.next(params, shared);
        if constexpr (NARROW) if (values.exists()) k.widen();
        if (keys.exists()) k.fetch(keys);
        commit_copies();
        if constexpr (NARROW) if (staged) v.widen();
        if (values.exists()) v.fetch(values);
        commit_copies();
        if constexpr (NARROW) {
            staged = values.exists();
        } else {
            if (keys.exists()) wait_for_copies<1>(), k.publish();
            if (values.exists()) wait_for_copies<0>(), v.publish();
        }
        values = keys, keys = later;
    }
    let_next_kernel_start();
}
