// How a stage of A, B and their scales lies in shared memory, and how it gets there.
#pragma once
#include "gemm/scheduler.cuh"
#include "tile.cuh"

// EXTENT rows or columns of the product by BLOCK_K. SHARERS blocks need the same tile; each loads a part for all.
template <typename T, int EXTENT, bool MN_MAJOR, int SWIZZLE, int SHARERS> struct Operand {
    using Tile = SharedTile<T, MN_MAJOR ? BLOCK_K : EXTENT, MN_MAJOR ? EXTENT : BLOCK_K, SWIZZLE>;
    static constexpr int BYTES = Tile::BYTES, BOX_ROWS = Tile::ROWS / SHARERS;

    Tile tile;

    INLINE u64 descriptor(int first, int step) const {
        return MN_MAJOR ? tile.mn_major(first, step) : tile.k_major(first, step);
    }

    static INLINE int box_row() { return SHARERS > 1 ? cluster_rank() * BOX_ROWS : 0; }

    static INLINE Coordinates box_origin(Range across, Range depth, int batch, int panel) {
        const Range inner = MN_MAJOR ? across : depth, outer = MN_MAJOR ? depth : across;
        return ragged(inner.begin + panel * Tile::PANEL_COLUMNS, outer.begin + box_row(), outer.end, batch);
    }

    static INLINE void prefetch(const TensorMap& map, Range across, Range depth, int batch) {
#pragma unroll
        for (int panel = 0; panel < Tile::PANELS; ++panel) tma_prefetch(map, box_origin(across, depth, batch, panel));
    }

    INLINE void load(const TensorMap& map, Range across, Range depth, int batch, u32 barrier, Eviction eviction) const {
#pragma unroll
        for (int panel = 0; panel < Tile::PANELS; ++panel) {
            const Coordinates origin = box_origin(across, depth, batch, panel);
            const u32 to = tile.box(panel, box_row());
            if constexpr (SHARERS > 1) tma_load_multicast(to, map, origin, barrier, (1 << SHARERS) - 1, eviction);
            else tma_load(to, map, origin, barrier, eviction);
        }
    }
};

// One scale for each SEGMENT rows or columns of a tile, out of a tensor that has one for each GRANULE.
// Four-byte copies, unlike TMA, take any strides and any first row.
template <int EXTENT, int SEGMENT, int GRANULE> struct Scales {
    static constexpr int COUNT = SCALED ? EXTENT / SEGMENT : 0, BYTES = (COUNT + 3) / 4 * 16;

    u32 address;

    INLINE u32 at(int index) const { return address + u32(index) / SEGMENT * 4; }

    // A lane's part in loading a tile's scales. One warp has a step's time for all of it, so little is left to compute.
    struct Source {
        static constexpr int COPIES = ceil_div(greater(COUNT, 1), 32);
        const float* next[COPIES];
        i64 step;

        INLINE Source(const float* scales, Shape::Strides strides, Range across, int k, int batch) : step(strides.along_k) {
            scales += batch * strides.batch + u32(k) / BLOCK_K * step;
#pragma unroll
            for (int i = 0; i < COPIES; ++i) {
                const u32 index = lesser(across.begin + (32 * i + lane_index()) * SEGMENT, across.end - 1);
                next[i] = scales + index / GRANULE * strides.across;
            }
        }

        INLINE void load_step(Scales to) {
            const u32 own = to.address + 4 * lane_index();
#pragma unroll
            for (int i = 0; i < COPIES; ++i) {
                if (SCALE_MODE != 1 && (32 * (i + 1) <= COUNT || 32 * i + lane_index() < COUNT)) copy_async(own + 128 * i, next[i]);
                next[i] += step;
            }
        }
    };
};

using OperandA = Operand<A, BLOCK_M, A_MN_MAJOR, 128, CLUSTER_N>;
using OperandB = Operand<B, BLOCK_N, B_MN_MAJOR, B_SWIZZLE, CLUSTER_M>;
using ScalesA = Scales<BLOCK_M, A_SCALE_SEGMENT, A_SCALE_GRANULE>;
using ScalesB = Scales<BLOCK_N, B_SCALE_SEGMENT, B_SCALE_GRANULE>;
