// Where a tile's results go: into the output or, if several blocks shared its keys, into pieces that are merged.
#pragma once
#include "attention/paged_params.cuh"

constexpr int VECTORS = V_DIM / 4;  // in a row of the output
constexpr int PIECES_OF_LANE = MAX_TEAMS / 32;  // in the merge

// Up to 64 of a sequence's rows for one KV head, from its `first` on. Row r is head r % GROUP of token r / GROUP.
struct QueryRows {
    int batch, row, head;  // of the sequence's row 0
    int first, count;
    int real;  // or else they lie outside all sequences, and only need clearing

    INLINE int token(int index) const { return u32(first + index) / GROUP; }
    INLINE int head_of(int index) const { return head + u32(first + index) % GROUP; }
    INLINE i64 offset(const Strides& strides, int index) const {
        return strides.offset(batch, row + token(index), head_of(index));
    }
};

// A tile whose keys were split over `pieces` teams in a row. With no rows, there is none.
struct alignas(16) Split {
    QueryRows rows;
    int first_team;
    u16 pieces, lane_bits;  // of the merge's lanes that share them
};

// A row's softmax over some of its keys. An LSE in its place would round the sum away beside huge logits.
struct alignas(8) Weight { float reference = MINUS_INFINITY, sum = 0; };

struct Piece {
    Weight weights[64];
    Float4 outputs[64 * VECTORS];
};

// A block's part of the workspace. It shares at most two tiles with others: it continues one, and begins one.
struct Scratch {
    Split split;  // of the first
    Piece continued, begun;
};
static_assert(sizeof(Scratch) == SCRATCH_BYTES);

// The pieces of a tile are adjacent.
INLINE Scratch* scratch_of(const Params& params, u32 member, u32 team) {
    return reinterpret_cast<Scratch*>(params.scratch) + (member * params.batch.teams + team);
}

// WIDTH vectors of a row's output, not yet divided by the sum.
template <int WIDTH> struct Partial {
    Weight weight;
    Float4 output[WIDTH] = {};
};

// Joins the parts of `lanes` adjacent lanes. With more than one, the whole warp must call.
template <int WIDTH, int COUNT>
INLINE Partial<WIDTH> join(const Partial<WIDTH> (&parts)[COUNT], float exponent, int lanes = 1) {
    Partial<WIDTH> whole;
    const auto for_each_sum = [&](const Partial<WIDTH>& part, auto visit) {
        visit(whole.weight.sum, part.weight.sum);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            auto& [x, y, z, w] = whole.output[i];
            const Float4 term = part.output[i];
            visit(x, term.x), visit(y, term.y), visit(z, term.z), visit(w, term.w);
        }
    };
    float& top = whole.weight.reference;
#pragma unroll
    for (const auto& part : parts) top = max_number(top, part.weight.reference);
    for (int mask = 1; mask < lanes; mask *= 2) top = max_number(top, shuffle_xor(top, mask));
#pragma unroll
    for (const auto& part : parts) {
        const float factor = fast_exp2((part.weight.reference - (top == MINUS_INFINITY ? 0 : top)) * exponent);
        for_each_sum(part, [&](float& sum, float term) { sum = multiply_add(term, factor, sum); });
    }
    for (int mask = 1; mask < lanes; mask *= 2)
        for_each_sum(whole, [&](float& sum, float own) { sum += shuffle_xor(own, mask); });
    return whole;
}

// Of one row: the output, or else a piece. It is worked out ahead of the row's values, while they load.
struct Destination {
    bool whole;
    char* output;
    void* total;  // the LSE, or the weight of a piece; may be null
    float sink = MINUS_INFINITY;

    INLINE Destination(const Params& params, const QueryRows& rows, Piece* piece, int row) : whole(!piece) {
        if (whole) {
            const i64 line = i64(rows.batch) * params.batch.heads + rows.head_of(row);
            output = params.out + rows.offset(params.out_strides, row);
            total = params.lse ? params.lse + line * params.batch.q_rows + rows.row + rows.token(row) : nullptr;
            if (params.sinks && rows.real)
                sink = to_float(load_global(static_cast<const Sink*>(params.sinks) + rows.head_of(row)));
        } else {
            output = reinterpret_cast<char*>(piece->outputs + row * VECTORS), total = piece->weights + row;
        }
    }

    // Returns the factor for the row's output. With `writes`, also writes its total.
    INLINE float finish(const Params& params, Weight weight, bool writes) const {
        if (!whole) {
            if (writes) store_global(static_cast<Weight*>(total), weight);
            return 1;
        }
        RowTotal result = row_total(weight.reference, weight.sum, params.scaling);
        if (params.sinks) result.add_sink(sink);
        if (total && writes) store_global(static_cast<float*>(total), result.lse);
        return result.factor;
    }

    // Writes vectors `first`, `first` + VECTORS / WIDTH and so on.
    template <int WIDTH>
    INLINE void write(const Params& params, int first, const Partial<WIDTH>& partial, float scale) const {
        const float factor = scale * finish(params, partial.weight, first == 0);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
            const Float4 own = partial.output[i];
            const float x = own.x * factor, y = own.y * factor, z = own.z * factor, w = own.w * factor;
            const int at = first + i * VECTORS / WIDTH;
            if (whole) store_global(reinterpret_cast<Words2*>(output) + at, {pack<Element>(x, y), pack<Element>(z, w)});
            else store_global(reinterpret_cast<Float4*>(output) + at, {x, y, z, w});
        }
    }
};

// Has the parameters read, a word of each line, and `derived` worked out before the wait for the previous kernel. After
// it, misses in the constant cache and divisions would add 0.3 us. Only a use keeps ptxas from putting them off.
INLINE void settle_before_wait(const Params& params, u32 derived) {
#pragma unroll
    for (int i = 0; i < sizeof(Params) / 4; i += 8) derived ^= reinterpret_cast<const u32*>(&params)[i];
    if (derived == 1) prefetch_global(params.q);
}
