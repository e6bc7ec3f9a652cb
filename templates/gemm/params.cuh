// What the launcher passes. "Rows" are wgmma's 64-row side and come from A; "columns" come from B.
// With SWAPPED, A is the caller's b and B the caller's a, so tokens run along the columns.
#pragma once
#include "warp.cuh"

struct Shape {
    i64 out_row_stride, out_column_stride, out_batch_stride;
    struct Strides { i64 across, along_k, batch; } a_scales, b_scales;
    int rows, columns, depth;
};

struct Common {
    i64 bias_stride, bias_group_stride;
    i64 out_scales_stride;     // for an output in FP8, from one block of columns to the next
    i64 source_pitch;          // with GATHERED, the bytes from one row of `source` to the next
    int source_rows;
    int span_width;            // 4 where spans also say how far to clear
    int groups;                // batch entries, groups, spans or listed problems
    int a_batches, b_batches;  // 1 where all groups share the operand
    int across;                // with FLEXIBLE and EDGES_KNOWN: the patches that the columns are divided into,
    int loaded_width;          // and the columns that each of their tiles loads
    u32 flush_nanoseconds;     // see eviction_now()
    int band;                  // rows of patches that are taken column by column
    int prefetch_steps;        // of weights, sent to L2 while the previous kernel finishes
    int lead_steps;            // the next kernel may start when a tile has this many left to load; if -1, at the end
};

// PROBLEMS is 1 unless the call is a list.
struct Params {
    TensorMap a[PROBLEMS], b[PROBLEMS], a_strip[PROBLEMS], b_strip[PROBLEMS], d[PROBLEMS];
    Out* out[PROBLEMS];
    const float *a_scales[PROBLEMS], *b_scales[PROBLEMS];
    const Bias* bias;
    const int* group_table;  // offsets, counts or spans
    u32* counter;            // with DEALT
    const int* row_table;    // with GATHERED: the row of `source` behind each token
    const u8* source;
    float* out_scales;
    Shape shape[PROBLEMS];
    Common common;
};

constexpr bool SCALED = sizeof(A) == 1, QUANTIZED = sizeof(Out) == 1;
constexpr int STEP_BYTES = BLOCK_K * sizeof(A);

// Each tile has a width of its own, from NARROWEST to BLOCK_N, so that any number of tokens fills whole waves of tiles.
constexpr bool FLEXIBLE = NARROWEST < BLOCK_N;

// Ping-pong gives each consumer warpgroup tiles of its own; otherwise they split each tile's rows.
constexpr int TEAM = PINGPONG ? 1 : CONSUMERS;
constexpr int SLABS = BLOCK_M / TEAM / 64;
static_assert(SLABS * TEAM * 64 == BLOCK_M && BLOCK_N % 16 == 0 && CLUSTER == CLUSTER_M * CLUSTER_N * SPLIT);

// A gated tile of the output takes two parts of the weights: those for its gate, and those for what the gate scales.
constexpr bool GATED = GATE != Gate::none;
constexpr int PARTS = GATED ? 2 : 1, A_PARTS = SWAPPED ? PARTS : 1, B_PARTS = SWAPPED ? 1 : PARTS;
static_assert(!GATED || SLABS == 1);

// A warpgroup makes a pass over each stage for each of its slabs, or for each part.
constexpr int PASSES = SLABS * PARTS;

// Two FP8 warpgroups with short passes fall into step, and promote at the same time, unless they take turns.
constexpr bool TAKES_TURNS = SCALED && !OVERLAPPED && CONSUMERS == 2 && PASSES == 1 && BLOCK_N >= 96 && BLOCK_N <= 160;

// A thread's sums, in wgmma's order: Seat gives each entry's row and column.
using Sums = float[PASSES][BLOCK_N / 2];

// Where a consumer thread stands in its tile.
struct Seat {
    int warpgroup, warp, lane;

    INLINE int slab_row(int slab) const { return ((PINGPONG ? 0 : warpgroup) * SLABS + slab) * 64; }
    INLINE int row(int slab, int entry) const { return slab_row(slab) + 16 * warp + lane / 4 + entry / 2 % 2 * 8; }
    INLINE int column(int entry) const { return entry / 4 * 8 + lane % 4 * 2 + entry % 2; }
};

INLINE int cluster_rank() { return u32(block_index()) % CLUSTER; }
INLINE int cluster_row() { return u32(cluster_rank()) % CLUSTER_M; }
INLINE int cluster_column() { return u32(cluster_rank()) / CLUSTER_M % CLUSTER_N; }

// Named barriers, one of each for every consumer warpgroup. 0 is sync_block().
constexpr int STAGING_BARRIER = 1, TURN_BARRIER = STAGING_BARRIER + CONSUMERS;
constexpr int SHARED_STEP_BARRIER = TURN_BARRIER + CONSUMERS;  // one for each number of warpgroups at work

// Two consumer warpgroups' turns at the tensor cores.
INLINE void wait_for_turn(Seat seat) { named_sync(TURN_BARRIER + seat.warpgroup, 256); }
INLINE void pass_turn(Seat seat) { named_arrive(TURN_BARRIER + 1 - seat.warpgroup, 256); }
