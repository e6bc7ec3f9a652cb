// Where a tile's results go: into the output or, if several blocks shared its keys, into pieces that are merged.
#pragma once
#include "attention/paged_params.cuh"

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

// A block's part of the workspace.
struct Scratch {
    Split continued;
    Float2 totals[2][64];  // the softmax's reference and sum, since an LSE would round the sum away beside huge logits
    Float4 outputs[2][64][V_DIM / 4];
};
static_assert(sizeof(Scratch) == SCRATCH_BYTES);

INLINE Scratch& scratch_of(const Params& params, int block) { return reinterpret_cast<Scratch*>(params.scratch)[block]; }

INLINE float whole_sum(const Softmax& softmax, int row) {
    const float half = softmax.sum[row] + shuffle_xor(softmax.sum[row], 1);
    return half + shuffle_xor(half, 2);
}

INLINE RowTotal row_total(float reference, float sum, Scaling scaling) {
    return {sum == 0 ? 0 : fast_reciprocal(sum), multiply_add(reference, scaling.exponent * LN_2, fast_log2(sum) * LN_2)};
}

// Adds a row's sink, writes its LSE if asked to, and returns the factor that normalises its output.
INLINE float finish_row(const Params& params, const QueryRows& rows, int index, RowTotal total, bool writes) {
    const int head = rows.head_of(index);
    if (params.sinks && rows.real) total.add_sink(to_float(load_global(static_cast<const Sink*>(params.sinks) + head)));
    const i64 line = i64(rows.batch) * params.batch.heads + head;
    if (params.lse && writes)
        store_global(params.lse + line * params.batch.q_rows + rows.row + rows.token(index), total.lse);
    return total.factor;
}
