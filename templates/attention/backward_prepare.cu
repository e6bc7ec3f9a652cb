// What attention backward needs first: each row's delta, each sequence's region and lots, zeros for the gradients
// outside the regions, and cleared counters. Reading `out` and `dout` takes nearly all of the time.
// Each job has blocks of its own, so that their waits for memory overlap. Each also waits for the previous kernel.
#include "attention/backward_lots.cuh"
#include "attention/rows.cuh"

struct Extents {
    i64 counters, label_words;
    i64 dq_words, dk_words, dv_words;  // in a row of all heads
    int clearing;                      // blocks
    int early;                         // blocks that may start while the previous kernel ends, and so prefetch
};

struct Params {
    const char *out, *dout;
    const float* dlse;  // may be null
    float* delta;
    Region* regions;
    Lot* lots;
    u32 *labels, *counters;
    Words4 *dq, *dk, *dv;
    Sequences queries, keys;
    Strides out_strides, dout_strides;
    Band band;
    Extents extents;
    Sizes sizes;
    Dealing dealing;
};

// A row takes LANES lanes, and a warp takes ROWS rows of one head at a time.
constexpr int LANES = V_DIM > 128 ? 32 : V_DIM > 64 ? 16 : 8, UNROLL = 4;
static_assert(ROWS == 32 / LANES * UNROLL);

struct alignas(16) Eight { Element element[8]; };

INLINE Region region_of(const Params& params, int sequence, Span& q, Span& k) {
    q = params.queries.span(sequence, params.sizes.sequences, params.sizes.q_rows);
    k = params.keys.span(sequence, params.sizes.sequences, params.sizes.k_rows);
    return Region::of(sequence, q, k, params.band);
}

// A block sorts each run of this many packed sequences, longest first. The leaders come from the first run.
constexpr int RUN = 1024;

INLINE void list_regions(const Params& params, int first) {
    constexpr int WARPS = THREADS / 32;
    const u32 orders = shared_base(), leaders = orders + 4 * RUN, steps = leaders + LEADERS * sizeof(Region);
    static_assert(4 * RUN + LEADERS * sizeof(Region) + 8 * WARPS <= SHARED_BYTES);
    const Sizes& sizes = params.sizes;
    const int count = lesser(sizes.sequences - first, RUN);
    const int leading = first || !sizes.packed ? 0 : lesser(count, LEADERS);
    // The index breaks ties.
    const auto order_of = [](const Region& region, int index) { return lesser(region.queries, 1 << 20) * RUN - index; };
    params.queries.prefetch(sizes.sequences), params.keys.prefetch(sizes.sequences);
    wait_for_previous_kernel();
    let_next_kernel_start();

    Span q, k;
    float total = 0;
#pragma unroll 1
    for (int index = thread_index(); index < ceil_div(count, 4) * 4; index += THREADS) {
        const Region region = index < count ? region_of(params, first + index, q, k) : Region{};
        store_shared(orders + 4 * index, order_of(region, index)), total += steps_of(params.dealing, region);
    }
    total = sum_lanes(total);
    if (lane_index() == 0) store_shared(steps + thread_index() / 8, total);
    sync_block();

#pragma unroll 1
    for (int index = thread_index(); index < count; index += THREADS) {
        const Region region = region_of(params, first + index, q, k);
        int rank = first + (sizes.packed ? 0 : index);
#pragma unroll 2
        for (int four = 0; sizes.packed && four < count; four += 4)
            for (const int order : load_shared<Words4>(orders + 4 * four).word) rank += order > order_of(region, index);
        store_global(params.regions + rank, region);
        if (rank < leading) store_shared(leaders + rank * sizeof(Region), region);
        else if (sizes.packed) deal_follower(region, rank, params.lots);
    }
    if (!leading) return;
    sync_block();

    total = sum_lanes<WARPS>(load_shared<float>(steps + 4 * (thread_index() % WARPS)));
    const float all_steps = total * sizes.sequences * fast_reciprocal(count);
    deal_leaders(params.dealing, leaders, leading, steps + 4 * WARPS, all_steps, sizes.kv_heads, params.lots);
}

// Several blocks share a sequence if there are few. Packed tensors have rows before the first and after the last.
INLINE void clear(const Params& params, int block, int blocks) {
    wait_for_previous_kernel();
    const auto clear_words = [&](u32* words, i64 count) {
#pragma unroll 1
        for (i64 i = block * THREADS + thread_index(); i < count; i += blocks * THREADS) store_global(words + i, 0u);
    };
    clear_words(params.counters, params.extents.counters), clear_words(params.labels, params.extents.label_words);
    const Sizes& sizes = params.sizes;
    const int sequences = sizes.sequences + 2 * sizes.packed, shares = greater(blocks / sequences, 1);
    for (int job = block; job < sequences * shares; job += blocks) {
        const int sequence = job / shares - sizes.packed;
        Span q, k;
        const Region region = region_of(params, sequence, q, k);
        const auto clear = [&](Words4* tensor, int rows, i64 words, Span span, int first, int count) {
            tensor += (sizes.packed ? 0 : i64(sequence) * rows) * words;
#pragma unroll 1
            for (i64 i = span.begin * words + job % shares * THREADS + thread_index(); i < (span.end - count) * words;
                 i += shares * THREADS)
                store_global(tensor + (i < first * words ? i : i + count * words), {});
        };
        clear(params.dq, sizes.q_rows, params.extents.dq_words, q, region.q_first, region.queries);
        clear(params.dk, sizes.k_rows, params.extents.dk_words, k, region.k_first, region.keys);
        clear(params.dv, sizes.k_rows, params.extents.dv_words, k, region.k_first, region.keys);
    }
}

// delta = out . dout - dlse, laid out like the LSE.
INLINE void write_deltas(const Params& params, int block, int blocks) {
    const Sizes& sizes = params.sizes;
    const int lane = lane_index(), column = lane % LANES * 8, runs = ceil_div(sizes.q_rows, ROWS);
    const i64 jobs = i64(sizes.packed ? 1 : sizes.sequences) * runs * sizes.heads;
    for (i64 job = (block * THREADS + thread_index()) / 32; job < jobs; job += blocks * THREADS / 32) {
        const i64 run = job / sizes.heads;
        const int head = job - run * sizes.heads, batch = run / runs;
        const int first = (run - i64(batch) * runs) * ROWS + lane / LANES * UNROLL;
        const char* from[2] = {params.out + params.out_strides.offset(batch, first, head),
                               params.dout + params.dout_strides.offset(batch, first, head)};
        const i64 steps[2] = {params.out_strides.row, params.dout_strides.row};
        Eight loaded[UNROLL][2][PARTS] = {};
        const auto for_each_load = [&](auto act) {
#pragma unroll
            for (int i = 0; i < UNROLL * 2 * PARTS; ++i) {
                const int row = i / (2 * PARTS), side = i / PARTS % 2, part = i % PARTS;
                const char* const at = from[side] + row * steps[side] + 2 * (column + part * ceil_div(V_DIM, 64) * 64);
                if (first + row < sizes.q_rows && column < V_DIM)
                    act(loaded[row][side][part], reinterpret_cast<const Eight*>(at));
            }
        };
        if (block_index() < params.extents.early) for_each_load([](Eight&, auto at) { prefetch_global(at); });
        wait_for_previous_kernel();
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1300
        from[0] = opaque(from[0]), from[1] = opaque(from[1]);  // or 13.5 keeps the prefetched addresses, and spills
#endif
        for_each_load([](Eight& to, auto at) { to = load_global(at); });
        float delta = 0;
#pragma unroll
        for (int row = 0; row < UNROLL; ++row) {
            const auto value = [&](int side, int i) {
                const float high = to_float(loaded[row][side][0].element[i]);
                return PARTS == 1 ? high : high + to_float(loaded[row][side][PARTS - 1].element[i]);
            };
            float sum = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i) sum = multiply_add(value(0, i), value(1, i), sum);
            sum = sum_lanes<LANES>(sum);
            if (lane % LANES == row) delta = sum;
        }
        const int row = first + lane % LANES;
        const i64 index = (i64(batch) * sizes.heads + head) * sizes.q_rows + row;
        if (lane % LANES < UNROLL && row < sizes.q_rows)
            store_global(params.delta + index, params.dlse ? delta - load_global(params.dlse + index) : delta);
    }
}

KERNEL(Params, params) {
    const int sorting = ceil_div(params.sizes.sequences, RUN), others = sorting + params.extents.clearing;
    if (block_index() < sorting) list_regions(params, block_index() * RUN);
    else if (block_index() < others) clear(params, block_index() - sorting, params.extents.clearing);
    else write_deltas(params, block_index() - others, block_count() - others);
    let_next_kernel_start();
}
