// Joins the pieces of the tiles that the decode kernel split, in a fixed order.
//
// A tile of n pieces was continued by n - 1 blocks, and their counterparts here share its output. So none reads more
// than two tiles' worth, however the keys were split.
#include "attention/decode_results.cuh"

KERNEL(Params, params) {
    let_next_kernel_start();
    const u32 members = params.batch.kv_heads * params.batch.tiles, blocks = members * params.batch.teams;
    const u32 block = block_index() % blocks, team = block / members, member = block % members;
    const u32 copy = block_index() / blocks, copies = block_count() / blocks;
    settle_before_wait(params, block ^ team ^ member ^ copy ^ copies);
    wait_for_previous_kernel();
    const Split split = load_global(&scratch_of(params, block).continued);

    // Adjacent lanes share the pieces of a vector, so that all its loads are in flight at once.
    const u32 shift = split.lane_bits, lane = thread_index() & ((1 << shift) - 1), vectors = split.rows.count * VECTORS;
    const u32 worker = (team - split.first_team - 1) * copies + copy, workers = (split.pieces - 1) * copies;
    const u32 pitch = members * SCRATCH_BYTES, start = (split.first_team + lane) * pitch + member * SCRATCH_BYTES;

    for (u32 first = (worker * THREADS + thread_index() / 32 * 32) >> shift; first < vectors;
         first += workers * THREADS >> shift) {
        const u32 own = first + (thread_index() % 32 >> shift), vector = lesser(own, vectors - 1);
        Partial parts[PIECES_OF_LANE];
#pragma unroll
        for (u32 i = 0; i < PIECES_OF_LANE; ++i) {
            const u32 piece = lane + (i << shift);
            const Scratch& scratch = *reinterpret_cast<Scratch*>(params.scratch + (start + (i << shift) * pitch));
            const Results& results = scratch.results[i || lane ? CONTINUED : BEGUN];
            if (piece < split.pieces)
                parts[i] = {load_global(results.weights + vector / VECTORS), load_global(results.outputs + vector)};
        }
        const Destination to(params, split.rows, WHOLE, vector / VECTORS);
        const Partial whole = join(parts, params.scaling.exponent, 1 << shift);
        if (lane == 0 && own < vectors) to.write(params, vector % VECTORS, whole, 1);
    }
}
