// The forward kernel's parameters and shared memory.
#pragma once
#include "attention/pages.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"
#include "pipeline.cuh"
#include "tile.cuh"

// If no run of 16 or 64 `rows` straddles a page, TMA loads such runs. With no rows, keys are loaded BY_ROWS.
struct Boxes { int rows; };

struct Params {
    TensorMap q_map, k_map, v_map, out_map;
    char* out;
    float* lse;         // may be null
    const Sink* sinks;  // may be null
    u32* counter;       // of the tiles drawn so far; if null, tiles are dealt out in a fixed order
    Sequences queries, keys;
    const char *k, *v, *k_scale, *v_scale;  // these and the cache's tables are null unless CACHED
    CacheTables cache;
    Strides q_strides, k_strides, v_strides, out_strides;
    Band band;
    Paging paging;
    CacheRows k_rows, v_rows;
    Strides k_scale_strides, v_scale_strides;
    Boxes boxes;
    Shape shape;
    Scaling scaling;
};

// Keys from a CACHED call lie in pages, or have been gathered from there. Those of FP8 are NARROW until then.
constexpr bool BY_ROWS = LOADER_REGISTERS > 0, SCALED = sizeof(Cached) == 1, NARROW = SCALED && PAGED;

// Rows outside all sequences have no keys, and no scales either.
INLINE float scale_of(const Work& work, const char* scales, const Strides& strides) {
    return SCALED && work.keys.count ? load_scale(scales, strides, work.sequence, work.kv_head) : 1;
}

// The scale of an FP8 cache's keys. It joins the softmax's own factor, unless that would leave its range.
struct KeyScale {
    Scaling scaling;
    float joined = 1;
    bool apart = false;

    INLINE void set(Scaling plain, float scale) {
        if constexpr (SCALED) {
            const float exponent = plain.exponent * scale;
            scaling = {plain.inner * scale, plain.exponent, plain.slack}, joined = 1;
            if constexpr (SCORE == decltype(SCORE)::product) {
                apart = ballot(!(exponent > 1e-30f && exponent < 1e30f));
                if (!apart) scaling = {1, exponent, plain.slack * fast_reciprocal(scale)}, joined = scale;
            }
        }
    }

    template <int COUNT> INLINE void apply(float (&scores)[COUNT]) const {
        if (!SCALED || !apart) return;
#pragma unroll
        for (float& score : scores) score *= scaling.inner;
    }

    INLINE void restore(Softmax& softmax) const {
        if constexpr (SCALED) softmax.reference[0] *= joined, softmax.reference[1] *= joined;
    }
};

// A warpgroup's 64 rows are TOKENS tokens of PACK heads each. A cluster's warpgroups share one piece of work.
constexpr int TOKENS = 64 / PACK, WORK_TOKENS = TOKENS * WARPGROUPS * CLUSTER;

// float32 arrives as two bfloat16 PARTS side by side: the rounded value and the rest.
constexpr int QK_COLUMNS = ceil_div(DIM, 64) * 64, V_COLUMNS = ceil_div(V_DIM, 64) * 64;
using QTile = SharedTile<Element, 64, PARTS * QK_COLUMNS>;
using KTile = SharedTile<Element, BLOCK_N, PARTS * QK_COLUMNS>;
using VTile = SharedTile<Element, BLOCK_N, PARTS * V_COLUMNS>;
using OutTile = SharedTile<Element, 64, V_COLUMNS>;

// With several stages for queries, a tile's output leaves through the stage that held them, by TMA. With one, the next
// queries need it first, and threads store the output themselves.
constexpr bool STAGED = Q_STAGES > 1;
static_assert(!STAGED || PARTS == 1);

// No reader lags the scheduler by this many pieces of work, so their ring needs no barriers for release.
constexpr int WORK_STAGES = 16;
static_assert(STAGES + Q_STAGES + 4 <= WORK_STAGES);

// Work without keys still takes one block of them, all zeros and all hidden, so that it needs no path of its own.
INLINE int last_block(const Work& work) { return u32(greater(work.keys.count, 1) - 1) / BLOCK_N; }

struct Shared {
    static constexpr int Q_BYTES = STAGED ? greater(QTile::BYTES, OutTile::BYTES) : QTile::BYTES;
    static constexpr int K = WARPGROUPS * Q_STAGES * Q_BYTES, V = K + STAGES * KTile::BYTES;
    static constexpr int STAGING = V + STAGES * VTile::BYTES;
    static constexpr int WORK = STAGING + NARROW * (KTile::BYTES + VTile::BYTES) / 2;
    static constexpr int WORK_READY = WORK + WORK_STAGES * sizeof(Work);
    static constexpr int WORK_WANTED = WORK_READY + WORK_STAGES * 8, RINGS = WORK_WANTED + 8;
    using KeyRing = Pipeline<STAGES, CLUSTER>;
    using QueryRing = Pipeline<Q_STAGES>;
    static_assert(RINGS + 2 * KeyRing::BYTES + WARPGROUPS * QueryRing::BYTES <= SHARED_BYTES);

    u32 base;

    INLINE QTile q(int group, u32 stage) const { return {base + (stage * WARPGROUPS + group) * Q_BYTES}; }
    INLINE KTile k(u32 stage) const { return {base + K + stage * KTile::BYTES}; }
    INLINE VTile v(u32 stage) const { return {base + V + stage * VTile::BYTES}; }
    INLINE u32 staging(bool keys) const { return base + STAGING + (keys ? 0 : KTile::BYTES / 2); }  // of FP8
    INLINE KeyRing k_ring() const { return {base + RINGS}; }
    INLINE KeyRing v_ring() const { return {base + RINGS + KeyRing::BYTES}; }
    INLINE QueryRing q_ring(int group) const { return {base + RINGS + 2 * KeyRing::BYTES + group * QueryRing::BYTES}; }

    // A block's pieces of work are counted from 0.
    INLINE u32 work(u32 count) const { return base + WORK + count % WORK_STAGES * u32(sizeof(Work)); }
    INLINE u32 work_ready(u32 count) const { return base + WORK_READY + count % WORK_STAGES * 8; }
    INLINE u32 work_wanted() const { return base + WORK_WANTED; }
    INLINE Work read_work(u32 count) const { return load_shared<Work>(work(count)); }
    INLINE Work await_work(u32 count) const {
        barrier_wait(work_ready(count), count / WORK_STAGES % 2);
        return read_work(count);
    }

    // Late enough that the first block to run dry gets the next tile, and early enough to hide its loads.
    INLINE void want_work(const Work& work, int block) const {
        if (block == lesser(last_block(work), 2)) barrier_arrive(work_wanted());
    }

    INLINE void init(int key_arrivals) const {
        for (int count = 0; count < WORK_STAGES; ++count) barrier_init(work_ready(count), 1);
        barrier_init(work_wanted(), 1);
        k_ring().init(key_arrivals, 4 * WARPGROUPS);
        v_ring().init(key_arrivals, 4 * WARPGROUPS);
        for (int group = 0; group < WARPGROUPS; ++group) q_ring(group).init(1, 4);
    }
};

// Of a warpgroup, within the work.
INLINE int first_token(int group) { return (block_index() % CLUSTER * WARPGROUPS + group) * TOKENS; }
