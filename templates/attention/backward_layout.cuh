// The backward kernels' parameters, steps and shared memory.
//
// A block holds BLOCK_N keys of one KV head, with their dK and dV in registers. In each step it meets them with a tile
// of BLOCK_M queries, and sends on its share of that tile's dQ. Blocks take turns at a tile: the first stores float32
// sums, later ones add to them, and the last reads them and writes dQ. So nothing clears or converts the sums, and a
// tile that sees only one block of keys has none.
#pragma once
#include "attention/fragments.cuh"
#include "attention/region.cuh"
#include "attention/rows.cuh"
#include "attention/softmax.cuh"
#include "pipeline.cuh"
#include "tile.cuh"

// A tile is TOKENS tokens of PACK heads each. float32 arrives as two bfloat16 PARTS side by side.
constexpr int TOKENS = BLOCK_M / PACK;
constexpr bool CAPPED = SCORE == Score::capped;
constexpr int OPENERS = NARROW ? 9 : 1;
using QTile = SharedTile<Element, BLOCK_M, PARTS * QK_COLUMNS>;
using DoutTile = SharedTile<Element, BLOCK_M, PARTS * V_COLUMNS>;
using KTile = SharedTile<Element, BLOCK_N, PARTS * QK_COLUMNS>;
using VTile = SharedTile<Element, BLOCK_N, PARTS * V_COLUMNS>;
using ScoreTile = SharedTile<Element, BLOCK_N, PARTS * BLOCK_M>;

// The sums of dQ for 16 rows, in the order of the registers that hold them.
struct Strip { Float4 panels[QK_COLUMNS / 64][8][32]; };

struct Order {
    i64 strips;                  // for each PACK heads
    int splits;                  // blocks that share a block of keys, each with its own copy of dK and dV
    int abreast, final_abreast;  // see backward_steps.cuh
    int reversed;
    int strict;                  // additions too go in the order of their turns
    float scale;
};

struct Params {
    TensorMap q_map, k_map, v_map, dout_map, dq_map, dk_map, dv_map;
    char *dq, *dk, *dv;
    const float *lse, *delta;
    const Region* regions;
    u32* counters;  // of the blocks of keys drawn, and then of the turns taken at the tile that starts at each strip
    Strip* sums;
    Strides q_strides, k_strides, v_strides, dout_strides, dq_strides, dk_strides, dv_strides;
    Order order;
    Sizes sizes;
    Scaling scaling;
};

// All that consumers need of most steps, in one load. While wgmma holds shared memory, each load takes 200 clocks.
struct Flags {
    enum : u32 {
        EXISTS = 1,
        CLOSES = 2,    // the block of keys
        FOLLOWS = 4,   // this is not the tile's first turn
        FINISHES = 8,  // this is its last
        MASKED = 16,
        COARSE = 32,   // an LSE is too large to cancel exactly in the exponent
        ODD = 64,      // of the count of blocks of keys, for a kernel with no register to keep it in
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
    int batch, row, head, key_row, kv_head, dkv_head;

    INLINE int strips() const { return ceil_div(tokens * PACK, 16); }
};

// Where a row's LSE or delta lies among a tile's. The four that one lane of a quad holds as columns lie together.
constexpr u32 statistic_offset(u32 row) { return 4 * (row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2); }

// A ring whose place follows from a count, of steps or of blocks of keys, that every warp keeps.
template <int STAGES> struct Ring : Pipeline<STAGES> {
    using Base = Pipeline<STAGES>;

    INLINE u32 full(u32 count) const { return Base::full(count % STAGES); }
    INLINE u32 empty(u32 count) const { return Base::empty(count % STAGES); }
    INLINE void wait_full(u32 count) const { Base::wait_full({count % STAGES, count / STAGES % 2}); }
    INLINE void wait_empty(u32 count) const { Base::wait_empty({count % STAGES, count / STAGES % 2}); }
    INLINE void release(u32 count) const { Base::release(count % STAGES); }
};

struct Shared {
    static constexpr int V = KTile::BYTES, Q = V + VTile::BYTES, DOUT = Q + Q_STAGES * QTile::BYTES;
    static constexpr int SCORES = DOUT + DOUT_STAGES * DoutTile::BYTES;
    static constexpr int OUTBOX = SCORES + SCORE_TILES * ScoreTile::BYTES;
    static constexpr int STEPS = OUTBOX + 2 * PARCEL_BYTES, STEP_BYTES = 64 + 8 * BLOCK_M;
    static constexpr int ZEROS = STEPS + STEP_STAGES * STEP_BYTES, RINGS = ZEROS + 4 * BLOCK_M;
    static_assert(sizeof(Step) <= 64 && RINGS + 16 * (5 + Q_STAGES + DOUT_STAGES + STEP_STAGES) <= SHARED_BYTES);

    u32 base;

    INLINE KTile k() const { return {base}; }
    INLINE VTile v() const { return {base + V}; }
    INLINE QTile q(u32 count) const { return {base + Q + count % Q_STAGES * QTile::BYTES}; }
    INLINE DoutTile dout(u32 count) const { return {base + DOUT + count % DOUT_STAGES * DoutTile::BYTES}; }
    INLINE ScoreTile scores(int index) const { return {base + SCORES + index * ScoreTile::BYTES}; }
    INLINE u32 parcel(u32 count) const { return base + OUTBOX + count % 2 * PARCEL_BYTES; }
    INLINE u32 step(u32 count) const { return base + STEPS + count % STEP_STAGES * STEP_BYTES; }
    INLINE u32 lse(u32 count) const { return step(count) + 64; }  // in log2
    INLINE u32 delta(u32 count) const { return lse(count) + 4 * BLOCK_M; }
    INLINE u32 zeros() const { return base + ZEROS; }

    INLINE Ring<1> k_ring() const { return {base + RINGS}; }
    INLINE Ring<1> v_ring() const { return {base + RINGS + 16}; }
    INLINE Ring<1> score_ring() const { return {base + RINGS + 32}; }
    // A parcel is full once its courier lets the consumers write, and they release it to be sent.
    INLINE Ring<2> outbox() const { return {base + RINGS + 48}; }
    INLINE Ring<Q_STAGES> q_ring() const { return {base + RINGS + 80}; }
    INLINE Ring<DOUT_STAGES> dout_ring() const { return {q_ring().address + (NARROW ? 0 : 16 * Q_STAGES)}; }
    INLINE Ring<STEP_STAGES> step_ring() const { return {q_ring().address + 16 * (Q_STAGES + DOUT_STAGES)}; }

    INLINE void init() const {
        k_ring().init(1, 8), v_ring().init(1, 8), q_ring().init(NARROW ? 2 : 1, 8);
        if (!NARROW) dout_ring().init(1, 8);
        score_ring().init(8, 8), outbox().init(OPENERS, 8), step_ring().init(1, 8 + 3);
    }

    INLINE Step read_step(u32 count) const { return load_shared<Step>(step(count)); }
    INLINE Step await_step(u32 count) const { return step_ring().wait_full(count), read_step(count); }
};
