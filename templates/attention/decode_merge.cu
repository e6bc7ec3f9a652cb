// Joins the pieces of the tiles that the decode kernel split, in a fixed order.
//
// A tile of n pieces was continued by n - 1 blocks, and the same blocks here share its output. So none reads more than
// two tiles' worth, however the keys were split.
#include "attention/decode_results.cuh"

constexpr int VECTORS = V_DIM / 4, UNROLL = 4;

// Four columns of a row, over some of its keys.
struct Partial {
    float reference = MINUS_INFINITY, sum = 0;
    Float4 output = {};

    INLINE void add(const Partial& other, float exponent) {
        const float top = max_number(reference, other.reference), base = top == MINUS_INFINITY ? 0 : top;
        const float own = fast_exp2((reference - base) * exponent), its = fast_exp2((other.reference - base) * exponent);
        const auto mix = [&](float x, float y) { return multiply_add(x, own, y * its); };
        const Float4 x = output, y = other.output;
        *this = {top, mix(sum, other.sum), {mix(x.x, y.x), mix(x.y, y.y), mix(x.z, y.z), mix(x.w, y.w)}};
    }

    INLINE Partial of_lane(int mask) const {
        const auto get = [&](float value) { return shuffle_xor(value, mask); };
        return {get(reference), get(sum), {get(output.x), get(output.y), get(output.z), get(output.w)}};
    }
};

KERNEL(Params, params) {
    let_next_kernel_start();
    const u32 members = params.batch.kv_heads * params.batch.tiles;
    const int team = block_index() / members, member = block_index() % members;
    wait_for_previous_kernel();
    const Split split = load_global(&scratch_of(params, block_index()).continued);
    if (!split.pieces) return;

    // Adjacent lanes share the pieces of a vector, so that all its loads are in flight at once.
    int shift = 0;
    while (shift < 5 && UNROLL << shift < split.pieces) ++shift;
    const int lanes = 1 << shift, lane = thread_index() & (lanes - 1);
    const int vectors = split.rows.count * VECTORS, share = ceil_div(vectors, split.pieces - 1);
    const int begin = (team - split.first_team - 1) * share, end = lesser(begin + share, vectors);

    for (int first = begin + (thread_index() / 32 * 32 >> shift); first < end; first += THREADS >> shift) {
        const u32 vector = first + (thread_index() % 32 >> shift), row = vector / VECTORS, column = vector % VECTORS;
        Partial whole;
        for (int piece = lane; piece < split.pieces && vector < end; piece += UNROLL * lanes) {
            Partial parts[UNROLL];
#pragma unroll
            for (int i = 0; i < UNROLL; ++i) {
                const int own = piece + i * lanes, kind = own ? CONTINUED : BEGUN;
                if (own >= split.pieces) continue;
                const Scratch& scratch = scratch_of(params, (split.first_team + own) * members + member);
                const Float2 total = load_global(&scratch.totals[kind][row]);
                parts[i] = {total.x, total.y, load_global(&scratch.outputs[kind][row][column])};
            }
#pragma unroll
            for (const Partial& part : parts) whole.add(part, params.scaling.exponent);
        }
        for (int mask = 1; mask < lanes; mask *= 2) whole.add(whole.of_lane(mask), params.scaling.exponent);
        if (lane || vector >= end) continue;

        const RowTotal total = row_total(whole.reference, whole.sum, params.scaling);
        const float factor = finish_row(params, split.rows, row, total, column == 0);
        const auto [x, y, z, w] = whole.output;
        store_global(reinterpret_cast<Words2*>(params.out + split.rows.offset(params.out_strides, row)) + column,
                     {pack<Element>(x * factor, y * factor), pack<Element>(z * factor, w * factor)});
    }
}
