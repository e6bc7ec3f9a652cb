// The backward kernels' parameters, steps and shared memory.
//
// A thread block holds BLOCK_N keys of one KV head, with their dK and dV in registers. In each step it meets them with
// a tile of BLOCK_M queries, and sends on its share of that tile's dQ. The blocks of keys take turns at a tile: the
// first stores float32 sums, later ones add to them, and the last reads them and writes dQ. So nothing clears or
// converts the sums, and a tile that sees only one block of keys has none.
#pragma once
#include "attention/backward_shares.cuh"
#include "attention/fragments.cuh"
#include "attention/region.cuh"
#include "attention/rows.cuh"
#include "attention/softmax.cuh"
#include "pipeline.cuh"
#include "tile.cuh"

// A tile is TOKENS tokens of PACK heads each. float32 arrives as two bfloat16 PARTS side by side.
constexpr int TOKENS = BLOCK_M / PACK;
constexpr bool CAPPED = SCORE == Score::capped;
using QTile = SharedTile<Element, BLOCK_M, PARTS * QK_COLUMNS>;
using DoutTile = SharedTile<Element, BLOCK_M, PARTS * V_COLUMNS>;
using KTile = SharedTile<Element, BLOCK_N, PARTS * QK_COLUMNS>;
using VTile = SharedTile<Element, BLOCK_N, PARTS * V_COLUMNS>;
using ScoreTile = SharedTile<Element, BLOCK_N, PARTS * BLOCK_M>;

// The sums of dQ for 16 rows, in the order of the registers that hold them.
struct Strip { Float4 panels[QK_COLUMNS / 64][8][32]; };

struct Places {
    i64 strips;    // for each PACK heads
    i64 arrivals;  // where the counters of shares begin
};

// See backward_steps.cuh.
struct Order {
    int lots;             // of packed sequences
    int unsplit, splits;  // the units of a batch that are not split, and the splits of those after them
    int joins_later;      // a launch after this one adds the shares, and not the last split of each block
    int strict;           // additions too keep to their turns
    int abreast, final_abreast, reversed, upward;
};

struct Params {
    TensorMap q_map, k_map, v_map, dout_map, dq_map, dk_map, dv_map;
    char *dq, *dk, *dv;
    const float *lse, *delta;
    const Region* regions;
    const Lot* lots;
    u32* counters;  // of the blocks drawn, the turns at the tile that starts at each strip, and each block's shares
    Strip* sums;
    Label* labels;
    Share* shares;
    Strides q_strides, k_strides, v_strides, dout_strides, dq_strides, dk_strides, dv_strides;
    Places places;
    Order order;
    Sizes sizes;
    Scaling scaling;

    // The slope of a logit in q.k, where the cap does not bend it.
    INLINE float scale() const { return scaling.inner * scaling.exponent * LN_2; }
};

// All that consumers need of most steps, in one word. While wgmma holds shared memory, each load takes 200 clocks.
struct Flags {
    enum : u32 {
        EXISTS = 1,
        CLOSES = 2,         // the block of keys
        BEFORE_CLOSE = 4,   // the next step does
        ODD = 8,            // the number of blocks before this one
        FOLLOWS = 16,       // this is not the tile's first turn
        FINISHES = 32,      // this is its last
        MASKED = 64,
        COARSE = 128,       // an LSE is too large to cancel exactly in the exponent
        HANDS_ON = 256,     // dK and dV go into a share
        HALF = 512,         // from this step on, no query sees the second half of the block
        BEFORE_HALF = 1024,
    };

    u32 bits;

    // For a whole warp. The vote tells ptxas that it does not diverge.
    INLINE bool has(u32 flag) const { return ballot(bits & flag); }
};

struct alignas(16) Step {
    Flags flags;
    int tokens;
    i64 strip;
    int lower, upper, keys;  // token t sees the block's keys in [lower + t, upper + t) that are below `keys`
    int turn;
    int batch, row, head, key_row, kv_head;
    Split split;

    INLINE int strips() const { return ceil_div(tokens * PACK, 16); }
};

// Where a row's LSE or delta lies among a tile's. The four that one lane of a quad holds as columns lie together.
constexpr u32 statistic_offset(u32 row) { return 4 * (row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2); }

// A ring whose place follows from a count, of steps or of blocks of keys, that every warp keeps.
template <int STAGES> struct Ring : Pipeline<STAGES> {
    using Base = Pipeline<STAGES>;

    INLINE u32 full(u32 count) const { return Base::full(count % STAGES); }
    INLINE void wait_full(u32 count) const { Base::wait_full({count % STAGES, count / STAGES % 2}); }
    INLINE void wait_empty(u32 count) const { Base::wait_empty({count % STAGES, count / STAGES % 2}); }
    INLINE void wait_released(u32 count) const { wait_empty(count + STAGES); }
    INLINE void release(u32 count) const { Base::release(count % STAGES); }
};

struct Shared {
    static constexpr int V = KTile::BYTES, Q = V + VTile::BYTES, DOUT = Q + Q_STAGES * QTile::BYTES;
    static constexpr int SCORES = DOUT + DOUT_STAGES * DoutTile::BYTES;
    static constexpr int OUTBOX = SCORES + SCORE_TILES * ScoreTile::BYTES;
    static constexpr int STEPS = OUTBOX + OUTBOX_BYTES, STEP_BYTES = 64 + 8 * BLOCK_M;
    static constexpr int RINGS = STEPS + STEP_STAGES * STEP_BYTES;
    static_assert(sizeof(Step) <= 64 && RINGS + 16 * (5 + Q_STAGES + DOUT_STAGES + STEP_STAGES) <= SHARED_BYTES);

    u32 base;

    INLINE KTile k() const { return {base}; }
    INLINE VTile v() const { return {base + V}; }
    INLINE QTile q(u32 count) const { return {base + Q + count % Q_STAGES * QTile::BYTES}; }
    INLINE DoutTile dout(u32 count) const { return {base + DOUT + count % DOUT_STAGES * DoutTile::BYTES}; }
    INLINE ScoreTile scores(u32 count) const { return {base + SCORES + count % SCORE_TILES * ScoreTile::BYTES}; }
    INLINE u32 outbox() const { return base + OUTBOX; }
    INLINE u32 step(u32 count) const { return base + STEPS + count % STEP_STAGES * STEP_BYTES; }
    INLINE u32 lse(u32 count) const { return step(count) + 64; }  // in log2
    INLINE u32 delta(u32 count) const { return lse(count) + 4 * BLOCK_M; }

    // The narrow kernel saves two waits a step: dout comes on q's barrier, and dS on that of the parcel for dQ.
    INLINE Ring<1> k_ring() const { return {base + RINGS}; }
    INLINE Ring<1> v_ring() const { return {base + RINGS + 16}; }
    INLINE Ring<1> score_ring() const { return {base + RINGS + 32}; }
    INLINE Ring<2> parcel_ring() const { return {base + RINGS + 48}; }  // full when open, and released to be sent
    INLINE Ring<Q_STAGES> q_ring() const { return {base + RINGS + 80}; }
    INLINE Ring<DOUT_STAGES> dout_ring() const { return {q_ring().address + (NARROW ? 0 : 16 * Q_STAGES)}; }
    INLINE Ring<STEP_STAGES> step_ring() const { return {q_ring().address + 16 * (Q_STAGES + DOUT_STAGES)}; }

    INLINE void init() const {
        k_ring().init(1, 8), v_ring().init(1, 8), step_ring().init(1, 8 + 3);
        if constexpr (NARROW) q_ring().init(2, 8), parcel_ring().init(1 + 8, 8);
        else q_ring().init(1, 8), dout_ring().init(1, 8), score_ring().init(8, 8), parcel_ring().init(1, 8);
    }

    // A step is ready once its queries are, since the loader waited for it.
    INLINE Step read_step(u32 count) const { return load_shared<Step>(step(count)); }
    INLINE Step await_step(u32 count) const { return step_ring().wait_full(count), read_step(count); }
};
