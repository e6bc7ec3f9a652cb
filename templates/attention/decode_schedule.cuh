// Shares the keys out evenly, from the lengths on the device.
//
// A team has a block for each KV head and each of `tiles` tiles of rows. Its members walk the same keys at the same
// time, so the heads of a token leave DRAM together and the tiles of a head meet in L2. A sequence with more rows takes
// several passes. The steps of all passes are laid end to end, with one more after each as the price of starting the
// next, and every team takes an equal span of them.
#pragma once
#include "attention/decode_layout.cuh"

struct Member {
    int team, kv_head, tile;

    INLINE explicit Member(const Batch& batch) {
        const u32 line = u32(block_index()) / batch.tiles;
        team = line / batch.kv_heads, kv_head = line % batch.kv_heads, tile = u32(block_index()) % batch.tiles;
    }
};

struct Demand {
    Span queries;
    VisibleKeys keys;
    int rows, passes, steps;

    // A sequence without keys still takes one step, all zeros and all hidden, so that it needs no path of its own.
    INLINE Demand(const Params& params, int sequence) {
        const Batch& batch = params.batch;
        const Span cached = params.cache.span(params.paging, sequence, batch.sequences);
        queries = Sequences{params.q_offsets, nullptr, nullptr}.span(sequence, batch.sequences, batch.q_rows);
        keys = params.band.visible(queries, cached, 0, queries.last - queries.first);
        rows = queries.end - queries.begin > batch.longest ? 0 : (queries.end - queries.begin) * GROUP;
        passes = rows <= 64 * batch.tiles ? rows > 0 : ceil_div(rows, 64 * batch.tiles);
        steps = ceil_div(greater(keys.count, 1), BLOCK_N);
    }

    INLINE i64 cost() const { return i64(passes) * (steps + 1); }
};

// A team's span is `share` long. It begins in or after `sequence`, which begins at `position`.
struct Start {
    i64 share, position;
    int sequence, last_sequence;
};

// By the whole block, so that a large batch costs one round of loads.
INLINE Start find_start(const Params& params, Shared shared, int team) {
    constexpr int WARPS = THREADS / 32;
    const int lane = thread_index() % 32, warp = thread_index() / 32;
    const int outside = params.q_offsets != nullptr, last = params.batch.sequences - 1 + outside;
    const int each = ceil_div(last + 1 + outside, THREADS), first = thread_index() * each - outside;
    i64 own = 0;
    for (int sequence = first; sequence < first + each && sequence <= last; ++sequence)
        own += Demand(params, sequence).cost();

    i64 through = own, total = 0;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const i64 below = shuffle_up(through, distance);
        if (lane >= distance) through += below;
    }
    if (lane == 31) store_shared(shared.search(warp), through);
    sync_block();
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
        const i64 sum = load_shared<i64>(shared.search(other));
        total += sum, through += other < warp ? sum : 0;
    }

    const i64 share = u64(greater(total - 2, 0ll)) / u32(params.batch.teams) + 1, low = team * share;
    if (through - own <= low && low < through)
        store_shared(shared.search(WARPS), through - own), store_shared(shared.search(WARPS + 1), first);
    sync_block();
    if (low >= total) return {share, 0, last + 1, last};
    return {share, load_shared<i64>(shared.search(WARPS)), load_shared<int>(shared.search(WARPS + 1)), last};
}

// By a warp. Calls take(work, sequence) for each piece of the block's work, and leaves the merge its note.
template <typename Take> INLINE void walk_span(const Params& params, Member member, Start start, Take take) {
    const i64 low = member.team * start.share, high = low + start.share;
    Split continued{};
    i64 position = start.position;
    for (int sequence = start.sequence; sequence <= start.last_sequence && position < high; ++sequence) {
        const bool real = sequence >= 0 && sequence < params.batch.sequences, scaled = NARROW && real;
        const float k_scale = scaled ? load_scale(params.k_scale, params.k_scale_strides, sequence, member.kv_head) : 1;
        const float v_scale = scaled ? load_scale(params.v_scale, params.v_scale_strides, sequence, member.kv_head) : 1;
        const Demand demand(params, sequence);
        int pass = 0;
        if (demand.passes > 1 && position < low)
            pass = lesser<u64>(u64(low - position) / u32(demand.steps + 1), demand.passes);
        for (i64 at; pass < demand.passes && (at = position + i64(pass) * (demand.steps + 1)) < high; ++pass) {
            const int begin = clamp<i64>(low - at, 0, demand.steps), end = lesser<i64>(high - at, demand.steps);
            const int first = (pass * params.batch.tiles + member.tile) * 64;
            if (begin == end || first >= demand.rows) continue;
            const QueryRows rows{params.q_offsets ? 0 : sequence, demand.queries.begin, member.kv_head * GROUP, first,
                                 lesser(demand.rows - first, 64), real};
            const Piece piece = begin ? CONTINUED : end < demand.steps ? BEGUN : WHOLE;
            take(Work{rows, demand.keys, begin, end, piece, k_scale, v_scale}, sequence);
            if (piece == CONTINUED) {
                const int first_team = u64(at) / u64(start.share);
                continued = {rows, first_team, int(u64(at + demand.steps - 1) / u64(start.share)) - first_team + 1};
            }
        }
        position += demand.cost();
    }
    if (params.batch.teams > 1 && thread_index() % 32 == 0)
        store_global(&scratch_of(params, block_index()).continued, continued);
}
