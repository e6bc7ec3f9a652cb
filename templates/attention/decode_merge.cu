// Joins the pieces of the tiles that the decode kernel split, in a fixed order.
//
// A tile of n pieces was continued by n - 1 blocks, and their counterparts here share its output. So none reads more
// than two tiles' worth, however the keys were split.
#include "attention/decode_results.cuh"

KERNEL(Params, params) {
    let_next_kernel_start();
    warm_parameters(params);
    const u32 members = params.batch.kv_heads * params.batch.tiles, blocks = members * params.batch.teams;
    const int block = block_index() % blocks, team = block / members, member = block % members;
    const int copy = block_index() / blocks, copies = block_count() / blocks;
    wait_for_previous_kernel();
    const Split split = load_global(&scratch_of(params, block).continued);
    if (!split.pieces) return;

    // Adjacent lanes share the pieces of a vector, so that all its loads are in flight at once.
    int shift = 0;
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) shift += split.pieces > lanes * PIECES_OF_LANE;
    const int lane = thread_index() & ((1 << shift) - 1), vectors = split.rows.count * VECTORS;
    const int worker = (team - split.first_team - 1) * copies + copy, workers = (split.pieces - 1) * copies;

    for (int first = (worker * THREADS + thread_index() / 32 * 32) >> shift; first < vectors;
         first += workers * THREADS >> shift) {
        const u32 vector = first + (thread_index() % 32 >> shift);
        Partial parts[PIECES_OF_LANE];
#pragma unroll
        for (int i = 0; i < PIECES_OF_LANE; ++i) {
            const int piece = lane + (i << shift), kind = piece ? CONTINUED : BEGUN;
            const Scratch& scratch = scratch_of(params, (split.first_team + piece) * members + member);
            if (piece < split.pieces && vector < vectors)
                parts[i] = {load_global(&scratch.weights[kind][vector / VECTORS]),
                            load_global(&scratch.outputs[kind][vector / VECTORS][vector % VECTORS])};
        }
        const Partial whole = join(parts, params.scaling.exponent, 1 << shift);
        if (lane == 0 && vector < vectors) write_vector(params, split.rows, WHOLE, vector, whole, 1);
    }
}
