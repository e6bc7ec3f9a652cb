// How a stage of A, B and their scales lies in shared memory, and how it gets there.
#pragma once
#include "gemm/scheduler.cuh"
#include "tile.cuh"

// A pair's blocks each load half of a tile for both. In larger clusters the shares would be small, so they take turns.
constexpr bool LOADS_BY_TURNS = CLUSTER_M * CLUSTER_N > 2;

// The blocks that need the same tile of an operand.
struct Sharers {
    u16 blocks;  // a bit for each
    int count, own;
};

// The boxes that one block loads of an operand's tile at each step of K. Plain data, so that one loop serves A and B.
struct Boxes {
    const TensorMap* map;
    Coordinates first;
    u32 address;       // of the first box, in stage 0
    int count, bytes;  // of boxes, and what a stage receives from all blocks
    int apart;         // rows or columns from one box to the next
    bool mn_major;
    Sharers sharers;
    int second_from = 1 << 30, second_skip = 0;  // from this offset on, a second part, which lies that much further

    INLINE void for_each(auto body) const {
#pragma unroll 1
        for (int i = 0, offset = 0; i < count; ++i, offset += apart) {
            const int moved = offset + (GATE == Gate::halves && offset >= second_from ? second_skip : 0);
            Coordinates at = first;
            at.x += mn_major ? moved : 0, at.y += mn_major ? 0 : moved;
            body(at, address + offset * STEP_BYTES);
        }
    }

    INLINE bool is_own_turn(int step) const { return !LOADS_BY_TURNS || (step & (sharers.count - 1)) == sharers.own; }

    INLINE void load(u32 stage_offset, u32 full, Eviction eviction) const {
        for_each([&](Coordinates at, u32 to) {
            if (sharers.count > 1) {
                if (elect_one()) tma_load_multicast(to + stage_offset, *map, at, full, sharers.blocks, eviction);
            } else if (elect_one()) {
                tma_load(to + stage_offset, *map, at, full, eviction);
            }
        });
    }

    INLINE void next_step() { first.x += mn_major ? 0 : BLOCK_K, first.y += mn_major ? BLOCK_K : 0; }
};

// EXTENT rows or columns of the product by BLOCK_K, which is loaded in SHARES parts.
template <bool OF_A, typename T, int EXTENT, bool MN_MAJOR, int STRIP> struct Operand {
    static constexpr int SHARES = LOADS_BY_TURNS ? 1 : OF_A ? CLUSTER_N : CLUSTER_M;
    using Tile =
        SharedTile<T, MN_MAJOR ? BLOCK_K : EXTENT, MN_MAJOR ? EXTENT : BLOCK_K, MN_MAJOR ? STRIP * sizeof(T) : 128>;
    static constexpr int BYTES = Tile::BYTES;

    Tile tile;

    static INLINE int own_share() { return SHARES > 1 ? cluster_rank() : 0; }
    static INLINE Sharers sharers() {
        constexpr int ALL = (1 << CLUSTER_M * CLUSTER_N) - 1, FIRST_COLUMN = (1 << CLUSTER_M) - 1;
        if constexpr (OF_A) return {u16(ALL / FIRST_COLUMN << cluster_row()), CLUSTER_N, cluster_column()};
        else return {u16(FIRST_COLUMN << CLUSTER_M * cluster_column()), CLUSTER_M, cluster_row()};
    }

    INLINE u64 descriptor(int first, int step) const {
        return MN_MAJOR ? tile.mn_major(first, step) : tile.k_major(first, step);
    }

    // TMA zero-fills a row several times slower than it loads one. So a tile at the edge comes in strips, as many as
    // are real, or where the launcher knows the edge in one strip of just that size. The rest of the stage keeps stale
    // values, which reach only sums that are never stored.
    INLINE Boxes boxes(const TensorMap& whole, const TensorMap& strip, Range across, Range depth, int batch) const {
        const int share = own_share(), strips = ceil_div(clamp(across.size(), 0, EXTENT), STRIP);
        const int bytes = lesser(strips * STRIP, EXTENT) * STEP_BYTES;
        if constexpr (MN_MAJOR) {
            const int row = share * BLOCK_K / SHARES;
            const Coordinates first = ragged(across.begin, depth.begin + row, depth.end, batch);
            return {&whole, first, tile.box(0, row), strips, bytes, STRIP, true, sharers()};
        } else if constexpr (EDGES_KNOWN) {
            const int real = clamp(across.size(), 0, EXTENT), row = real == EXTENT ? share * EXTENT / SHARES : 0;
            const int count = real == EXTENT || (real > 0 && share == 0);
            const Coordinates first = ragged(depth.begin, across.begin + row, across.end, batch);
            const TensorMap* const map = real == EXTENT ? &whole : &strip;
            return {map, first, tile.box(0, row), count, real * STEP_BYTES, 0, false, sharers()};
        } else {
            const bool full = bytes == BYTES;
            const int row = share * (full ? EXTENT / SHARES : STRIP);
            const int count = full ? 1 : (strips + SHARES - 1 - share) / SHARES;
            const Coordinates first = ragged(depth.begin, across.begin + row, across.end, batch);
            return {full ? &whole : &strip, first, tile.box(0, row), count, bytes, SHARES * STRIP, false, sharers()};
        }
    }

    // The first `width` rows, where the launcher has fitted the map's box to flexible tiles.
    INLINE Boxes fitted_box(const TensorMap& fitted, int width, Range across, Range depth, int batch) const {
        const int row = own_share() * (width / SHARES);
        const Coordinates first = ragged(depth.begin, across.begin + row, across.end, batch);
        return {&fitted, first, tile.box(0, row), 1, width * STEP_BYTES, 0, false, sharers()};
    }

    // Both parts of gated weights, whole: past the edge, the first runs on into the second, or into zeros.
    INLINE Boxes gated_boxes(const TensorMap& whole, Range features, Range depth, int batch) const {
        const int begin = GATE == Gate::interleaved ? 2 * features.begin : features.begin;
        const int row = own_share() * Tile::ROWS / SHARES, apart = MN_MAJOR ? STRIP : EXTENT;
        const Coordinates first = MN_MAJOR ? ragged(begin, depth.begin + row, depth.end, batch)
                                           : ragged(depth.begin, begin + row, 2 * features.end, batch);
        return {&whole, first,    tile.box(0, row), 2 * EXTENT / apart, 2 * BYTES,
                apart,  MN_MAJOR, sharers(),        EXTENT,             features.end - EXTENT};
    }
};

// Tokens that a table names. TMA cannot follow one, so two warps copy their rows, eight lanes to a row.
struct Gather {
    static constexpr int TOKENS = SWAPPED ? BLOCK_N : BLOCK_M, UNIT = 16, LANES = 64, AT_ONCE = LANES / 8;
    u32 starts[TOKENS / AT_ONCE];  // of the lane's rows, in units
    int count, column;             // of real tokens from its first on, and the lane's next byte in a row
    const u8* source;

    static INLINE int first_row() { return u32(thread_index()) % LANES / 8; }

    INLINE Gather(const Params& p, const Work& tile)
        : count((SWAPPED ? tile.columns : tile.rows).size() - first_row()), column(lane_index() % 8 * UNIT),
          source(p.source + column) {
#pragma unroll
        for (int i = 0; i < TOKENS / AT_ONCE; ++i)
            starts[i] = token_at(p, tile, first_row() + i * AT_ONCE) * u32(p.common.source_pitch / UNIT);
    }

    INLINE void load_step(u32 address) {
        constexpr int ROW_BYTES = DEPTH * sizeof(A);
        const int bytes = ROW_BYTES % STEP_BYTES ? clamp(ROW_BYTES - column, 0, UNIT) : UNIT;
        const u32 to = SharedTile<u8, TOKENS, STEP_BYTES>{address}.at(first_row(), lane_index() % 8 * UNIT);
#pragma unroll
        for (int i = 0; i < TOKENS / AT_ONCE; ++i) {
            pin(starts[i]);  // or each becomes an address, of twice the registers
            if (i * AT_ONCE < count) copy_part_async(to + i * AT_ONCE * STEP_BYTES, source + u64(starts[i]) * UNIT, bytes);
        }
        column += STEP_BYTES, source += STEP_BYTES;
    }
};

// One scale for each SEGMENT rows or columns of a tile, out of a tensor that has one for each GRANULE.
//
// Small copies take any strides and any first row. They also queue behind the consumers' loads of the scales that they
// replace, which a bulk copy can overtake once the stage is released.
template <bool OF_A, int EXTENT, int SEGMENT, int GRANULE> struct Scales {
    static constexpr bool WEIGHTS = OF_A == SWAPPED, PAIRED = OF_A && SEGMENT == 1;
    static constexpr int IN_PART = EXTENT / SEGMENT, COUNT = SCALED ? IN_PART * (WEIGHTS ? PARTS : 1) : 0;
    static constexpr int BYTES = (COUNT + 3) / 4 * 16, ARRIVALS = lesser(COUNT, 32);

    u32 address;

    // With PAIRED, a thread's two rows, which are eight apart, have their scales side by side.
    INLINE u32 at(int part, u32 offset) const {
        const u32 place = PAIRED ? offset / 16 * 16 + offset % 8 * 2 + offset / 8 % 2 : offset / SEGMENT;
        return address + (WEIGHTS * part * IN_PART + place) * sizeof(float);
    }
    static INLINE u32 offset_at(u32 place) {
        return PAIRED ? place / 16 * 16 + place / 2 % 8 + place % 2 * 8 : place * SEGMENT;
    }

    // A lane's part in loading a tile's scales. One warp has a step's time for all of it, so little is left to compute.
    struct Source {
        static constexpr int COPIES = ceil_div(greater(COUNT, 1), 32);
        const float* next[COPIES];
        i64 step;

        INLINE Source(const Params& p, const Work& tile) {
            const Shape::Strides strides = OF_A ? p.shape[tile.problem].a_scales : p.shape[tile.problem].b_scales;
            step = strides.along_k;
            const float* const scales = (OF_A ? p.a_scales : p.b_scales)[tile.problem] +
                                        (OF_A ? tile.a_batch : tile.b_batch) * strides.batch +
                                        u32(tile.depth.begin) / BLOCK_K * step;
#pragma unroll
            for (int i = 0; i < COPIES; ++i) {
                const u32 item = lesser(32 * i + lane_index(), COUNT - 1), offset = offset_at(item % IN_PART);
                const u32 index = WEIGHTS ? feature_at(tile, item / IN_PART, offset) : token_at(p, tile, offset);
                next[i] = scales + index / GRANULE * strides.across;
            }
        }

        INLINE void load_step(Scales to, u32 full) {
#pragma unroll
            for (int i = 0; i < COPIES; next[i++] += step)
                if (const int item = 32 * i + lane_index(); 32 * (i + 1) <= COUNT || item < COUNT)
                    copy_async(to.address + item * sizeof(float), next[i]);
            if (lane_index() < ARRIVALS) barrier_arrive_after_copies(full);
            sync_warp();  // or a lane that nothing waits for could miss a phase
        }
    };
};

using OperandA = Operand<true, A, BLOCK_M, A_MN_MAJOR, A_STRIP>;
using OperandB = Operand<false, B, BLOCK_N, B_MN_MAJOR, B_STRIP>;
using ScalesA = Scales<true, BLOCK_M, A_SCALE_SEGMENT, A_SCALE_GRANULE>;
using ScalesB = Scales<false, BLOCK_N, B_SCALE_SEGMENT, B_SCALE_GRANULE>;
