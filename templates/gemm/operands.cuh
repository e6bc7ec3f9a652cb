// How a stage of A, B and their scales lies in shared memory, and how it gets there.
#pragma once
#include "gemm/scheduler.cuh"
#include "tile.cuh"

// The boxes that one block loads of an operand's tile at each step of K. Plain data, so that one loop serves A and B.
struct Boxes {
    const TensorMap* map;
    Coordinates first;
    u32 address;       // of the first box, in stage 0
    int count, bytes;  // of boxes, and what a stage receives from all blocks
    int apart;         // rows or columns from one box to the next
    bool mn_major, multicast;

    INLINE void for_each(auto body) const {
#pragma unroll 1
        for (int i = 0, offset = 0; i < count; ++i, offset += apart) {
            Coordinates at = first;
            at.x += mn_major ? offset : 0, at.y += mn_major ? 0 : offset;
            body(at, address + offset * STEP_BYTES);
        }
    }

    INLINE void next_step() { first.x += mn_major ? 0 : BLOCK_K, first.y += mn_major ? BLOCK_K : 0; }
};

// EXTENT rows or columns of the product by BLOCK_K. SHARERS blocks need the same tile; each loads a part for all.
template <typename T, int EXTENT, bool MN_MAJOR, int STRIP, int SHARERS> struct Operand {
    using Tile =
        SharedTile<T, MN_MAJOR ? BLOCK_K : EXTENT, MN_MAJOR ? EXTENT : BLOCK_K, MN_MAJOR ? STRIP * sizeof(T) : 128>;
    static constexpr int BYTES = Tile::BYTES;

    Tile tile;

    INLINE u64 descriptor(int first, int step) const {
        return MN_MAJOR ? tile.mn_major(first, step) : tile.k_major(first, step);
    }

    // TMA zero-fills a row several times slower than it loads one. So a tile at the edge comes in strips, as many as
    // are real. The rest of the stage keeps stale values, which reach only sums that are never stored.
    INLINE Boxes boxes(const TensorMap& whole, const TensorMap& strip, Range across, Range depth, int batch) const {
        const int share = SHARERS > 1 ? cluster_rank() : 0, strips = ceil_div(clamp(across.size(), 0, EXTENT), STRIP);
        const int bytes = lesser(strips * STRIP, EXTENT) * STEP_BYTES;
        if constexpr (MN_MAJOR) {
            const int row = share * BLOCK_K / SHARERS;
            const Coordinates first = ragged(across.begin, depth.begin + row, depth.end, batch);
            return {&whole, first, tile.box(0, row), strips, bytes, STRIP, true, SHARERS > 1};
        } else {
            const bool full = bytes == BYTES;
            const int row = share * (full ? EXTENT / SHARERS : STRIP);
            const int count = full ? 1 : (strips + SHARERS - 1 - share) / SHARERS;
            const Coordinates first = ragged(depth.begin, across.begin + row, across.end, batch);
            return {full ? &whole : &strip, first, tile.box(0, row), count, bytes, SHARERS * STRIP, false, SHARERS > 1};
        }
    }
};

// One scale for each SEGMENT rows or columns of a tile, out of a tensor that has one for each GRANULE.
// Small asynchronous copies, unlike TMA, take any strides and any first row.
template <int EXTENT, int SEGMENT, int GRANULE> struct Scales {
    static constexpr int COUNT = SCALED ? EXTENT / SEGMENT : 0, BYTES = (COUNT + 3) / 4 * 16;

    u32 address;

    INLINE u32 at(int index) const { return address + u32(index) / SEGMENT * 4; }

    // A lane's part in loading a tile's scales. One warp has a step's time for all of it, so little is left to compute.
    struct Source {
        static constexpr int COPIES = ceil_div(greater(COUNT, 1), 32);
        const float* next[COPIES];
        i64 step;
        bool by_fours;  // which takes less of shared memory's bandwidth from the wgmmas

        INLINE Source(const float* scales, Shape::Strides strides, Range across, int k, int batch)
            : step(strides.along_k) {
            scales += batch * strides.batch + u32(k) / BLOCK_K * step;
            by_fours = GRANULE == 1 && strides.across == 1 && step % 4 == 0 && across.size() >= EXTENT &&
                       reinterpret_cast<u64>(scales + across.begin) % sizeof(Float4) == 0;
#pragma unroll
            for (int i = 0; i < COPIES; ++i) {
                const u32 offset = (32 * i + lane_index()) * (by_fours ? 4 : SEGMENT);
                next[i] = scales + u32(lesser<int>(across.begin + offset, across.end - 1)) / GRANULE * strides.across;
            }
        }

        template <typename T> INLINE void load_step_as(Scales to) {
            constexpr int ITEMS = COUNT * sizeof(float) / sizeof(T);
#pragma unroll
            for (int i = 0; i < ceil_div(ITEMS, 32); ++i) {
                const int item = 32 * i + lane_index();
                if (32 * (i + 1) <= ITEMS || item < ITEMS)
                    copy_async(to.address + item * sizeof(T), reinterpret_cast<const T*>(next[i]));
                next[i] += step;
            }
        }

        INLINE void load_step(Scales to) { by_fours ? load_step_as<Float4>(to) : load_step_as<float>(to); }
    };
};

using OperandA = Operand<A, BLOCK_M, A_MN_MAJOR, A_STRIP, CLUSTER_N>;
using OperandB = Operand<B, BLOCK_N, B_MN_MAJOR, B_STRIP, CLUSTER_M>;
using ScalesA = Scales<BLOCK_M, A_SCALE_SEGMENT, A_SCALE_GRANULE>;
using ScalesB = Scales<BLOCK_N, B_SCALE_SEGMENT, B_SCALE_GRANULE>;
