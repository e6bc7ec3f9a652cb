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

// A block shares at most two tiles with others.
enum Piece { CONTINUED, BEGUN, WHOLE };

// A row's softmax over some of its keys. An LSE in its place would round the sum away beside huge logits.
struct alignas(8) Weight { float reference = MINUS_INFINITY, sum = 0; };

struct Results {
    Weight weights[64];
    Float4 outputs[64 * VECTORS];
};

// A block's part of the workspace.
struct Scratch {
    Split continued;
    Results results[2];
};
static_assert(sizeof(Scratch) == SCRATCH_BYTES);

INLINE Scratch& scratch_of(const Params& params, int block) {
    return reinterpret_cast<Scratch*>(params.scratch)[block];
}

// Four columns of a row's output, not yet divided by the sum.
struct Partial {
    Weight weight;
    Float4 output = {};
};

// Joins the parts of `lanes` adjacent lanes. With more than one, the whole warp must call.
template <int COUNT> INLINE Partial join(const Partial (&parts)[COUNT], float exponent, int lanes = 1) {
    float top = MINUS_INFINITY, sums[5] = {};
#pragma unroll
    for (const Partial& part : parts) top = max_number(top, part.weight.reference);
    for (int mask = 1; mask < lanes; mask *= 2) top = max_number(top, shuffle_xor(top, mask));
#pragma unroll
    for (const auto& [weight, output] : parts) {
        const float factor = fast_exp2((weight.reference - (top == MINUS_INFINITY ? 0 : top)) * exponent);
        const float terms[5] = {weight.sum, output.x, output.y, output.z, output.w};
#pragma unroll
        for (int i = 0; i < 5; ++i) sums[i] = multiply_add(terms[i], factor, sums[i]);
    }
    for (int mask = 1; mask < lanes; mask *= 2) {
#pragma unroll
        for (float& sum : sums) sum += shuffle_xor(sum, mask);
    }
    return {{top, sums[0]}, {sums[1], sums[2], sums[3], sums[4]}};
}

// Of one row. It is worked out ahead of the row's values, while they load.
struct Destination {
    bool whole;
    char* output;
    void* total;  // the LSE, or the weight of a piece; may be null
    float sink = MINUS_INFINITY;

    INLINE Destination(const Params& params, const QueryRows& rows, Piece piece, int row) : whole(piece == WHOLE) {
        if (whole) {
            const i64 line = i64(rows.batch) * params.batch.heads + rows.head_of(row);
            output = params.out + rows.offset(params.out_strides, row);
            total = params.lse ? params.lse + line * params.batch.q_rows + rows.row + rows.token(row) : nullptr;
            if (params.sinks && rows.real)
                sink = to_float(load_global(static_cast<const Sink*>(params.sinks) + rows.head_of(row)));
        } else {
            Results& results = scratch_of(params, block_index()).results[piece];
            output = reinterpret_cast<char*>(results.outputs + row * VECTORS), total = results.weights + row;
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

    INLINE void write(const Params& params, int vector, const Partial& partial, float scale) const {
        const float factor = scale * finish(params, partial.weight, vector == 0);
        const auto [x, y, z, w] = partial.output;
        if (whole)
            store_global(reinterpret_cast<Words2*>(output) + vector,
                         {pack<Element>(x * factor, y * factor), pack<Element>(z * factor, w * factor)});
        else store_global(reinterpret_cast<Float4*>(output) + vector, {x * factor, y * factor, z * factor, w * factor});
    }
};

// Has the parameters read, a word of each line, and `derived` worked out before the wait for the previous kernel. After
// it, misses in the constant cache and divisions would add 0.3 us. Only a use keeps ptxas from putting them off.
INLINE void settle_before_wait(const Params& params, u32 derived) {
#pragma unroll
    for (int i = 0; i < sizeof(Params) / 4; i += 8) derived ^= reinterpret_cast<const u32*>(&params)[i];
    if (derived == 1) prefetch_global(params.q);
}
