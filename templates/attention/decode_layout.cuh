// The decode kernel's shared memory.
#pragma once
#include "attention/decode_results.cuh"
#include "pipeline.cuh"

// A LATENT cache holds no values of its own: they are the first columns of the keys.
constexpr bool NARROW = sizeof(Cached) == 1;
constexpr int LOADER_WARPS = 3, CONSUMERS = LATENT ? 2 : 1, Q_STAGES = LATENT ? 1 : 2;

using QTile = SharedTile<Element, 64, ceil_div(DIM, 64) * 64>;
using KTile = SharedTile<Element, BLOCK_N, ceil_div(DIM, 64) * 64>;
using VTile = SharedTile<Element, BLOCK_N, ceil_div(V_DIM, 64) * 64>;

// Steps [begin, end) over a tile's keys, BLOCK_N at a time. With no steps, the block has no work left.
struct alignas(16) Work {
    QueryRows rows;
    VisibleKeys keys;  // of the whole sequence
    int begin, end;
    Piece piece;
    float k_scale, v_scale;

    INLINE bool exists() const { return begin < end; }
};

// Pages are looked up this many steps ahead. No reader lags the scheduler by WORK_STAGES pieces of work, so their ring
// needs no barriers for release.
constexpr int LOOKUPS = 8, WORK_STAGES = 16;
static_assert(LOOKUPS + STAGES + 2 <= WORK_STAGES);

struct Shared {
    static constexpr int STAGE_BYTES = KTile::BYTES + (LATENT ? 0 : VTile::BYTES), KEYS = Q_STAGES * QTile::BYTES;
    static constexpr int PLACES = KEYS + STAGES * STAGE_BYTES, WORK = PLACES + LOOKUPS * BLOCK_N * sizeof(Place);
    static constexpr int FACTORS = WORK + WORK_STAGES * sizeof(Work), SEARCH = FACTORS + (LATENT ? 4096 : 0);
    static constexpr int WORK_READY = SEARCH + 144, LANDED = WORK_READY + 8 * WORK_STAGES, WEIGHED = LANDED + 8 * STAGES;
    static constexpr int RING = WEIGHED + 8 * STAGES, LOOKUP_RING = RING + Pipeline<STAGES>::BYTES;
    static constexpr int Q_RING = LOOKUP_RING + Pipeline<LOOKUPS>::BYTES;
    static_assert(Q_RING + Pipeline<Q_STAGES>::BYTES <= SHARED_BYTES && (!LATENT || STAGES == 2));

    u32 base;

    INLINE QTile q(u32 stage) const { return {base + stage * QTile::BYTES}; }
    INLINE KTile k(u32 stage) const { return {base + KEYS + stage * STAGE_BYTES}; }
    INLINE VTile v(u32 stage) const { return {k(stage).address + (LATENT ? 0 : KTile::BYTES)}; }
    INLINE u32 place(u32 stage, int row) const { return base + PLACES + (stage * BLOCK_N + row) * u32(sizeof(Place)); }
    INLINE u32 search(int index) const { return base + SEARCH + 8 * index; }

    // What a thread of the first consumer hands to its twin in the second. The weights take the place of the keys'
    // last panel, which is not part of the values.
    INLINE u32 weights(u32 stage, int quarter) const {
        return k(stage).box(KTile::PANELS - 1) + (128 * quarter + u32(thread_index()) % 128) * 16;
    }
    INLINE u32 step_factors(u32 stage) const { return base + FACTORS + (128 * stage + u32(thread_index()) % 128) * 8; }
    INLINE u32 final_factors(u32 count) const { return step_factors(STAGES + count % 2); }

    // A stage has landed, is full once it is also widened, and is weighed once its weights are in place.
    INLINE Pipeline<STAGES> ring() const { return {base + RING}; }
    INLINE u32 landed(u32 stage) const { return NARROW ? base + LANDED + 8 * stage : ring().full(stage); }
    INLINE u32 weighed(u32 stage) const { return base + WEIGHED + 8 * stage; }
    INLINE Pipeline<LOOKUPS> lookup_ring() const { return {base + LOOKUP_RING}; }
    INLINE Pipeline<Q_STAGES> q_ring() const { return {base + Q_RING}; }  // queries land with their first keys

    // A block's pieces of work are counted from 0.
    INLINE u32 work(u32 count) const { return base + WORK + count % WORK_STAGES * u32(sizeof(Work)); }
    INLINE u32 work_ready(u32 count) const { return base + WORK_READY + count % WORK_STAGES * 8; }
    INLINE Work await_work(u32 count) const {
        barrier_wait(work_ready(count), count / WORK_STAGES % 2);
        return load_shared<Work>(work(count));
    }

    INLINE void init() const {
        for (int count = 0; count < WORK_STAGES; ++count) barrier_init(work_ready(count), 1);
        ring().init(NARROW ? 4 : 32 * LOADER_WARPS, 4 * CONSUMERS);
        for (int stage = 0; stage < STAGES; ++stage) {
            if constexpr (NARROW) barrier_init(landed(stage), 32 * LOADER_WARPS);
            if constexpr (LATENT) barrier_init(weighed(stage), 4);
        }
        lookup_ring().init(32 + 1, LOADER_WARPS);
        q_ring().init(1, 4);
    }
};
