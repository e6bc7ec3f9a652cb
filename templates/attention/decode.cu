// Attention over a cache for few queries, where the time goes into reading the keys.
//
// At 3 TB/s an SM gets 64 keys and values of head dim 128 every 2500 clocks, or every 1250 in FP8. A wgmma of 64 rows,
// most of them padding, needs 1450 for its chain of waits, and FP8 would have to be widened through shared memory. So
// each warp works alone with mma.sync, on 16 rows and strips of 16 keys, and widens in registers. The fewer rows a tile
// has, the more warps share its keys. They join their results at the end.
#include "attention/decode_producers.cuh"

constexpr int STRIPS = BLOCK_N / 16, QK_STEPS = ceil_div(DIM, 16), V_STEPS = ceil_div(V_DIM, 16);

// A warp's 16 rows on their way to being joined. Each has its output, and then its weight.
constexpr int ROW_BYTES = 64 * V_STEPS + 32;
static_assert(CONSUMER_WARPS * 16 * ROW_BYTES == EXCHANGE_BYTES);

INLINE u32 widened(u32 pair) {
    if constexpr (NARROW) return widen_fp8<Element, Cached>(pair);
    else return pair;
}

// A lane gets four adjacent FP8 columns of a key, rather than two pairs, and takes the same ones of the queries.
INLINE void load_queries(QTile q, int row, u32 (&queries)[QK_STEPS][4]) {
    const u32 lane = u32(thread_index()) % 32;
#pragma unroll
    for (int step = 0; step < QK_STEPS; ++step) {
        if constexpr (NARROW) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const Words2 four = load_shared<Words2>(q.at(row + lane / 4 + 8 * half, 16 * step + lane % 4 * 4));
                queries[step][half] = four.word[0], queries[step][2 + half] = four.word[1];
            }
        } else {
            load_matrices<false>(q.at(row + lane % 16, 16 * step + lane / 16 * 8), queries[step]);
        }
    }
}

// Calls use(step, matrices) for each 16 columns of a strip. Matrices 0 and 1 hold 16 bytes of eight keys each.
template <int STEPS, bool TRANSPOSE, typename Tile, typename Use> INLINE void read_strip(Tile tile, int key, Use use) {
    const u32 lane = u32(thread_index()) % 32;
#pragma unroll
    for (int step = 0; step < STEPS; step += NARROW ? 2 : 1) {
        u32 four[4];
        load_matrices<TRANSPOSE>(tile.at(key + lane % 16, 16 * step + lane / 16 * 16 / sizeof(Cached)), four);
        use(step, four);
        if (NARROW && step + 1 < STEPS) use(step + 1, four + 2);
    }
}

INLINE void multiply_keys(KTile k, int key, const u32 (&queries)[QK_STEPS][4], float (&scores)[8]) {
    float halves[2][8] = {};  // two chains of products, for half the latency
    read_strip<QK_STEPS, false>(k, key, [&](int step, const u32* keys) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
            mma<Element>(halves[step % 2] + 4 * i, queries[step], widened(keys[i]),
                         widened(NARROW ? keys[i] >> 16 : keys[2 + i]));
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = halves[0][i] + halves[1][i];
}

// Of 16 columns, the two products give the first and the last eight. In FP8 they give the even and the odd ones.
INLINE void add_values(VTile v, int key, const float (&weights)[8], float (&output)[8 * V_STEPS]) {
    u32 rounded[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rounded[i] = pack<Element>(weights[2 * i], weights[2 * i + 1]);
    read_strip<V_STEPS, true>(v, key, [&](int step, const u32* values) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const auto pair = [&](int half) {
                return widened(NARROW ? permute_bytes(values[half], 0, i ? 0x31 : 0x20) : values[2 * i + half]);
            };
            mma<Element>(output + 8 * step + 4 * i, rounded, pair(0), pair(1));
        }
    });
}

INLINE void share_rows(u32 to, int count, const Softmax& softmax, const float (&output)[8 * V_STEPS]) {
    const u32 lane = u32(thread_index()) % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const Weight weight{softmax.reference[half], softmax.whole_sum(half)};
        const int row = lane / 4 + 8 * half;
        if (row >= count) continue;
        if (lane % 4 == 0) store_shared(to + row * ROW_BYTES + 64 * V_STEPS, weight);
#pragma unroll
        for (int step = 0; step < V_STEPS; ++step) {
            const float* own = output + 8 * step + 2 * half;
            const u32 place = to + row * ROW_BYTES + 64 * step + lane % 4 * (NARROW ? 16 : 8);
            if constexpr (NARROW) store_shared(place, Float4{own[0], own[4], own[1], own[5]});
            else store_shared(place, Float2{own[0], own[1]}), store_shared(place + 32, Float2{own[4], own[5]});
        }
    }
}

// In the join a thread takes WIDTH vectors of a row, so that one token's rows usually take one round.
constexpr int WIDTH = GROUP * VECTORS > 32 * CONSUMER_WARPS ? 2 : 1, ROW_THREADS = VECTORS / WIDTH;

INLINE u32 consumer_index() { return thread_index() - 128; }

// By all consumers. Each 16 rows were shared by `slices` adjacent warps. `to` is for the thread's first round.
INLINE void join_rows(const Params& params, Shared shared, const Work& work, int slices, Destination to) {
    for (u32 index = consumer_index(); index < work.rows.count * ROW_THREADS; index += 32 * CONSUMER_WARPS) {
        const u32 row = index / ROW_THREADS, column = index % ROW_THREADS;
        const u32 first = shared.exchange() + (row / 16 * 16 * slices + row % 16) * ROW_BYTES;
        Partial<WIDTH> parts[CONSUMER_WARPS];
#pragma unroll
        for (int slice = 0; slice < CONSUMER_WARPS; ++slice) {
            if (slice >= slices) continue;
            const u32 from = first + slice * 16 * ROW_BYTES;
            parts[slice].weight = load_shared<Weight>(from + 64 * V_STEPS);
#pragma unroll
            for (int i = 0; i < WIDTH; ++i)
                parts[slice].output[i] = load_shared<Float4>(from + 16 * (column + i * ROW_THREADS));
        }
        if (index != consumer_index()) to = {params, work.rows, work.piece, int(row)};
        to.write(params, column, join(parts, params.scaling.exponent), work.v_scale);
    }
}

INLINE void attend(const Params& params, Shared shared, int warp) {
    Slot<1> q_slot;
    Slot<STAGES> slot;
    for (u32 count = 0;; ++count, q_slot.next()) {
        const Work work = shared.await_work(count);
        if (!work.exists()) break;
        const int shift = (work.rows.count > 16) + (work.rows.count > 32), slices = CONSUMER_WARPS >> shift;
        const int row = (warp << shift) / CONSUMER_WARPS * 16;
        const int keys = row < work.rows.count ? work.keys.count : 0;
        const Destination to(params, work.rows, work.piece, consumer_index() / ROW_THREADS);

        u32 queries[QK_STEPS][4];
        shared.q_ring().wait_full(q_slot);
        load_queries(shared.q(), row, queries);
        sync_warp();
        shared.q_ring().release(0);

        float output[8 * V_STEPS] = {};
        Softmax softmax = Softmax::empty();
        const int first_key = work.begin * BLOCK_N + (warp & (slices - 1)) * 16;
        int key = first_key;
        for (int step = work.begin; step < work.end; ++step, slot.next()) {
            barrier_wait(shared.keys_full(slot.stage), slot.phase);
            for (; key < lesser((step + 1) * BLOCK_N, keys); key += 16 * slices) {
                float scores[8], factors[2];
                multiply_keys(shared.k(slot.stage), u32(key) / 16 % STRIPS * 16, queries, scores);
                work.score(scores, row, key, params.scaling);
                if (softmax.weigh<false>(scores, params.scaling, factors) && key > first_key) {
#pragma unroll
                    for (int i = 0; i < 8 * V_STEPS; ++i) output[i] *= factors[row_of(i)];
                }
                shared.ring().wait_full(slot);
                add_values(shared.v(slot.stage), u32(key) / 16 % STRIPS * 16, scores, output);
            }
            shared.ring().wait_full(slot);  // for a warp that had no strip in this step
            sync_warp();
            shared.ring().release(slot.stage);
        }

        if (count) named_sync(1, 32 * CONSUMER_WARPS);  // the last rows have been joined
        share_rows(shared.exchange() + warp * 16 * ROW_BYTES, work.rows.count - row, softmax, output);
        named_sync(2, 32 * CONSUMER_WARPS);
        join_rows(params, shared, load_shared<Work>(shared.work(count)), slices, to);
    }
}

KERNEL(Params, params) {
    const Shared shared{shared_base()};
    run_block(params, shared, [&](int warp) { attend(params, shared, warp); });
}
