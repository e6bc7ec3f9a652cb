// Where a tile's results go: into the output or, if several blocks shared its keys, into pieces that are merged.
#pragma once
#include "attention/paged_params.cuh"

constexpr int VECTORS = V_DIM / 4;  // in a row of the output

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

// A tile whose keys were split over `pieces` teams in a row. With no pieces, there is none.
struct alignas(16) Split {
    QueryRows rows;
    int first_team, pieces;
};

// A block shares at most two tiles with others.
enum Piece { CONTINUED, BEGUN, WHOLE };

// A row's softmax over some of its keys. An LSE in its place would round the sum away beside huge logits.
struct alignas(8) Weight { float reference = MINUS_INFINITY, sum = 0; };

// A block's part of the workspace.
struct Scratch {
    Split continued;
    Weight weights[2][64];
    Float4 outputs[2][64][VECTORS];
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

// Returns the factor for a row's output. With `writes`, also writes the row's LSE, or its weight for the merge.
INLINE float finish_row(const Params& params, const QueryRows& rows, Piece piece, int row, Weight weight, bool writes) {
    if (piece != WHOLE) {
        if (writes) store_global(&scratch_of(params, block_index()).weights[piece][row], weight);
        return 1;
    }
    RowTotal total = row_total(weight.reference, weight.sum, params.scaling);
    const int head = rows.head_of(row);
    if (params.sinks && rows.real) total.add_sink(to_float(load_global(static_cast<const Sink*>(params.sinks) + head)));
    const i64 line = i64(rows.batch) * params.batch.heads + head;
    if (params.lse && writes) store_global(params.lse + line * params.batch.q_rows + rows.row + rows.token(row), total.lse);
    return total.factor;
}

INLINE void write_vector(const Params& params, const QueryRows& rows, Piece piece, u32 vector, const Partial& partial,
                         float scale) {
    const int row = vector / VECTORS, column = vector % VECTORS;
    const float factor = scale * finish_row(params, rows, piece, row, partial.weight, column == 0);
    const Float4 own = partial.output, scaled{own.x * factor, own.y * factor, own.z * factor, own.w * factor};
    if (piece != WHOLE) return store_global(&scratch_of(params, block_index()).outputs[piece][row][column], scaled);
    store_global(reinterpret_cast<Words2*>(params.out + rows.offset(params.out_strides, row)) + column,
                 {pack<Element>(scaled.x, scaled.y), pack<Element>(scaled.z, scaled.w)});
}

// Reads a word of each line of the parameters, so that none is a miss in the constant cache once the wait is over.
INLINE void warm_parameters(const Params& params) {
    u32 mixed = 0;
#pragma unroll
    for (int i = 0; i < sizeof(Params) / 4; i += 8) mixed ^= reinterpret_cast<const u32*>(&params)[i];
    if (WARM && mixed == 1) prefetch_global(params.q);
}
