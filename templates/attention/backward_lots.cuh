// Divides packed sequences' blocks of keys into lots, in the order in which attention backward draws them.
//
// The host does not see the lengths, so this is decided here. A block that would outlast an SM's fair share of the
// steps is split. The blocks then go in classes of falling cost, which leaves short ones for the finish. Within a
// class, sequences go one after another, as suits L2.
#pragma once
#include "attention/region.cuh"
#include "warp.cuh"

struct Dealing {
    int classes, most_splits;
    int shares;                                     // that the workspace holds
    float steps_per_query, block_steps, add_steps;  // the last is for a split to add another's share
    float piece_share, spare_steps;                 // a piece takes that share of a KV head's steps, and these more
    float whole_steps;                              // by which a block may outlast a piece and not be split
};

// There are several classes only with at most this many sequences. The 32 longest may be split.
constexpr int LEADERS = 256;

INLINE int blocks_of(const Region& region) { return ceil_div(region.keys, BLOCK_N); }

// The most queries that see one block.
INLINE int widest(const Region& region) {
    return lesser<i64>(i64(region.upper) - region.lower + BLOCK_N - 1, region.queries);
}

// Roughly, for one KV head.
INLINE float steps_of(const Dealing& dealing, const Region& region) {
    const int blocks = blocks_of(region);
    const int blind_to_last = greater((blocks - 1) * BLOCK_N + 1 - region.upper, 0);
    const int queries = lesser(region.queries - blind_to_last / 2, widest(region));
    return blocks * multiply_add(queries, dealing.steps_per_query, dealing.block_steps);
}

// For a whole warp, whose lanes hold leaders in order. Their blocks in the class that has `later` ones after it.
INLINE Lot lot_of(const Dealing& dealing, const Region& region, int rank, int later, float piece, int kv_heads) {
    const int blocks = blocks_of(region), queries = widest(region);
    const float longest = queries * dealing.steps_per_query;
    const bool too_long = rank < 32 && longest > piece + dealing.whole_steps;
    int splits = too_long ? lesser<float>(longest * fast_reciprocal(piece) + 1, dealing.most_splits) : 1;
    while (splits * (splits - 1) * dealing.add_steps > longest) --splits;  // the last cost more to add than it saved
    const u32 wanted = splits > 1 ? lesser<i64>(i64(blocks) * splits * kv_heads, dealing.shares + 1) : 0;
    const u32 first_share = running_sum(wanted) - wanted;
    if (first_share + wanted > dealing.shares) splits = 1;

    // Eight classes end at 80, 61, 45, 32, 20, 11, 5 and 0% of a piece.
    const float scale = fast_reciprocal(dealing.classes * (dealing.classes + 3) * dealing.steps_per_query);
    const auto end_of = [&](int later) {
        const float least = piece * splits * later * (later + 3) * scale;  // more queries see each block of the class
        const int keys = queries > least ? region.queries + region.upper - 1 - int(least) : 0;
        return later ? lesser(ceil_div(keys, BLOCK_N), blocks) : blocks;
    };
    const int first = later + 1 < dealing.classes ? end_of(later + 1) : 0, count = end_of(later) - first;
    return {rank, first, count, splits, splits > 1 ? int(first_share) + first * splits * kv_heads : 0, count == blocks};
}

// For the whole block, with a warp for each class. In shared memory, `leaders` holds `count` regions in order, and
// `tallies` has a word for each warp. `steps` are of all regions.
INLINE void deal_leaders(const Dealing& dealing, u32 leaders, int count, u32 tallies, float steps, int kv_heads,
                         Lot* lots) {
    const int lane = lane_index(), warp = thread_index() / 32, later = dealing.classes - 1 - warp;
    const float piece = multiply_add(steps, dealing.piece_share, dealing.spare_steps);
    int listed = 0;
#pragma unroll 1
    for (bool writes = false;; writes = true) {  // the first round only counts
#pragma unroll 1
        for (int rank = lane; later >= 0 && rank - lane < count; rank += 32) {
            const Region region = rank < count ? load_shared<Region>(leaders + rank * sizeof(Region)) : Region{};
            const Lot lot = lot_of(dealing, region, rank, later, piece, kv_heads);
            const bool lists = lot.blocks || (dealing.classes == 1 && rank < count);  // followers leave no gap
            const u32 dealt = ballot(lists);
            if (writes && lists) store_global(lots + listed + count_set_bits(dealt & ~(~0u << lane)), lot);
            listed += count_set_bits(dealt);
        }
        if (writes) break;
        if (lane == 0) store_shared(tallies + 4 * warp, listed);
        sync_block();
        listed = sum_lanes(lane < warp ? load_shared<int>(tallies + 4 * lane) : 0);
    }
    // A list that is not full ends in a lot without a region, which outlasts all draws.
    if (!later && !lane && listed < dealing.classes * count) store_global(lots + listed, {-1, 0, 0x7FFFFFFF, 1});
}

// The others have a lot each.
INLINE void deal_follower(const Region& region, int rank, Lot* lots) {
    store_global(lots + rank, {rank, 0, blocks_of(region), 1, 0, true});
}
