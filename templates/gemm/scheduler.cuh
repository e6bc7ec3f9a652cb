// Which tiles a block computes. All the forms of grouping live here and nowhere else.
// Every warp finds a number's tile by itself. No sum depends on which block takes it, so results repeat bit for bit.
#pragma once
#include "gemm/dealer.cuh"

struct Range {
    int begin, end;
    INLINE int size() const { return end - begin; }
};

// A part of the product. A tile's rows and columns may end past BLOCK_M and BLOCK_N, at their group's end.
struct Work {
    Range rows, columns, depth;
    int problem, a_batch, b_batch, out_batch;
    int bias_group;  // -1 for none
    int foreign;     // leading columns of K that are another group's, where FP8 groups meet inside a step
    bool weights_read_once;
    Range padding;     // tokens after a span, of which its tiles each clear a share:
    int padding_step;  // one in this many

    INLINE int steps() const { return ceil_div(depth.size(), BLOCK_K); }
};

// Device tables are clamped, so a wrong one touches nothing outside the tensors.
INLINE Range clamped(int begin, int end, int limit) {
    begin = clamp(begin, 0, limit);
    return {begin, clamp(end, begin, limit)};
}

// Where all lanes ask for the same group, a shuffle tells the compiler so, and the tile stays in uniform registers.
template <bool UNIFORM = true> INLINE Work group_work(const Params& p, int group) {
    const int problem = GROUPING == Grouping::list ? group : 0;
    const Shape& shape = p.shape[problem];
    Work work = {{0, ROWS ? ROWS : shape.rows},
                 {0, COLUMNS ? COLUMNS : shape.columns},
                 {0, DEPTH ? DEPTH : shape.depth},
                 problem};
    Range& tokens = SWAPPED ? work.columns : work.rows;
    const auto table = [&](int index) {
        const int entry = load_global(p.group_table + index);
        return UNIFORM ? shuffle(entry, 0) : entry;
    };
    int batch = group;
    bool rest = false;
    if constexpr (GROUPING == Grouping::offsets) {
        // One group more than the caller's takes the rows past the last offset and, having no depth, zeroes them.
        rest = group == p.common.groups - 1;
        tokens = clamped(group ? table(group - 1) : 0, rest ? tokens.end : table(group), tokens.end);
        if (rest) work.depth.end = 0;
    } else if constexpr (GROUPING == Grouping::spans) {
        const int span = p.common.span_width * group, most = tokens.end;
        batch = table(span + 2);
        const bool known = u32(batch) < u32(SWAPPED ? p.common.a_batches : p.common.b_batches);
        tokens = clamped(table(span), known ? table(span + 1) : 0, most);
        work.padding = clamped(tokens.end, p.common.span_width > 3 ? table(span + 3) : 0, most);
    } else if constexpr (GROUPING == Grouping::counts) {
        tokens = clamped(0, table(group), tokens.end);
    } else if constexpr (GROUPING == Grouping::depth) {
        work.depth = clamped(group ? table(group - 1) : 0, table(group), work.depth.end);
        // Steps must start where scale blocks do.
        if (SCALED && work.depth.size() > 0) work.depth.begin -= work.foreign = u32(work.depth.begin) % BLOCK_K;
    }
    work.bias_group = rest ? -1 : batch;
    work.a_batch = lesser(batch, p.common.a_batches - 1);
    work.b_batch = lesser(batch, p.common.b_batches - 1);
    work.out_batch =
        GROUPING == Grouping::batch || GROUPING == Grouping::counts || GROUPING == Grouping::depth ? group : 0;
    return work;
}

// Which of the weights' rows, or of the bias's entries, a tile has at `offset` into a part. Past the edge, the last.
INLINE int feature_at(const Work& tile, int part, int offset) {
    const Range features = SWAPPED ? tile.rows : tile.columns;
    if constexpr (GATE == Gate::interleaved)
        return lesser(2 * features.begin + part * BLOCK_N + offset, 2 * features.end - 1);
    else return lesser(features.begin + offset, features.end - 1) + part * features.end;
}

// The row of the caller's a that a tile has at `offset`. Past the edge, the last.
INLINE int token_at(const Params& p, const Work& tile, int offset) {
    const Range tokens = SWAPPED ? tile.columns : tile.rows;
    const int token = lesser(tokens.begin + offset, tokens.end - 1);
    if constexpr (GATHERED) return clamp(load_global(p.row_table + token), 0, p.common.source_rows - 1);
    else return token;
}

// A cluster takes CLUSTER_M x CLUSTER_N neighbouring tiles of one group at a time: one "patch".
INLINE int patches_down(const Work& work) { return ceil_div(work.rows.size(), BLOCK_M * CLUSTER_M); }
INLINE int patches_across(const Params& p, const Work& work) {
    return FLEXIBLE && EDGES_KNOWN ? p.common.across : ceil_div(work.columns.size(), BLOCK_N * CLUSTER_N);
}
INLINE int patches(const Params& p, const Work& work) { return patches_down(work) * patches_across(p, work); }

INLINE u32 cluster_count() { return u32(block_count()) / CLUSTER; }

// This block's tile of a patch: the `index`-th of its group, and the `patch`-th of all.
INLINE Work tile_of(const Params& p, Work work, u32 index, u32 patch) {
    // Patches go down bands of rows, and bands turn back at the edge, so a wave is square and shares operands in L2.
    const u32 down = patches_down(work), across = patches_across(p, work), rank = cluster_rank();
    const u32 band_rows = p.common.band;
    const u32 band = index / across / band_rows, within = index - band * band_rows * across;
    const u32 height = lesser<u32>(band_rows, down - band * band_rows);
    u32 row = within % height;
    if constexpr (!SWAPPED && !DEALT) {
        // A block moves one row on with each wave, or the same blocks would get every tile of a few last tokens.
        const u32 wave = (patch - row) / cluster_count();
        row = (row + wave % height * (height + 1 - cluster_count() % height)) % height;
    }
    row += band * band_rows;
    const u32 column = band % 2 ? across - 1 - within / height : within / height;
    work.weights_read_once = (SWAPPED ? across : down) == 1;
    work.padding.begin += index * CLUSTER + rank, work.padding_step = down * across * CLUSTER;
    work.rows.begin += (row * CLUSTER_M + cluster_row()) * BLOCK_M;
    if constexpr (FLEXIBLE) {
        // Widths differ by one step at most: a sliver would wait on its weights with nothing to compute.
        constexpr int UNIT = WIDTH_STEP * CLUSTER_N;
        const u32 units = ceil_div(work.columns.size(), UNIT), each = units / across, wider = units - each * across;
        const int width = (each + (column < wider)) * WIDTH_STEP;
        work.columns.begin += (column * each + lesser(column, wider)) * UNIT + cluster_column() * width;
        work.columns.end = lesser(work.columns.end, work.columns.begin + width);
    } else {
        work.columns.begin += (column * CLUSTER_N + cluster_column()) * BLOCK_N;
    }
    if constexpr (SPLIT > 1) {
        const u32 steps = work.steps(), begin = work.depth.begin;
        work.depth.begin = begin + steps * rank / SPLIT * BLOCK_K;
        work.depth.end = lesser<int>(work.depth.end, begin + steps * (rank + 1) / SPLIT * BLOCK_K);
    }
    return work;
}

// A warp's place among its block's tiles. All 32 lanes call start() and advance() together.
struct Scheduler {
    Dealer dealer;
    Work tile;
    bool done;
    u32 patch = u32(block_index()) / CLUSTER;

    // Groups of unequal size are looked at 32 at a time, a lane each.
    int window = -32;
    u32 lane_begin = 0, lane_end = 0;

    INLINE void start(const Params& p) { done = !find(p); }

    INLINE void advance(const Params& p) {
        patch = cluster_count() + (DEALT ? dealer.receive() : patch);
        start(p);
    }

    INLINE bool find(const Params& p) {
        u32 group, first;
        if constexpr (GROUPING == Grouping::batch || GROUPING == Grouping::depth) {
            const u32 each = patches(p, group_work(p, 0));
            group = patch / each, first = group * each;
            if (group >= p.common.groups) return false;
        } else {
            u32 ahead;
            while (!(ahead = ballot(patch < lane_end))) {
                if ((window += 32) >= p.common.groups) return false;
                count_window(p);
            }
            const int lane = lowest_set_bit(ahead);
            group = shuffle(window + lane, 0), first = shuffle(shuffle(lane_begin, lane), 0);
        }
        tile = tile_of(p, group_work(p, group), patch - first, patch);
        return true;
    }

    INLINE void count_window(const Params& p) {
        const int group = window + lane_index();
        const u32 own = group < p.common.groups ? patches(p, group_work<false>(p, group)) : 0;
        lane_end = shuffle(lane_end, 31) + running_sum(own);
        lane_begin = lane_end - own;
    }
};
