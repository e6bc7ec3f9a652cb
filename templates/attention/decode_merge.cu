// Joins the pieces of the tiles that the decode kernel split, in a fixed order.
//
// A tile of n pieces was continued by n - 1 blocks, and their counterparts here share its output. So none reads more
// than two tiles' worth, however the keys were split.
#include "attention/decode_results.cuh"

KERNEL(Params, params) {
    let_next_kernel_start();
    const u32 teams = params.batch.teams, blocks = teams * params.batch.kv_heads * params.batch.tiles;
    const u32 block = block_index() % blocks, member = block / teams, team = block % teams;
    const u32 copy = block_index() / blocks, copies = block_count() / blocks;
    settle_before_wait(params, team ^ member ^ copy ^ copies);
    wait_for_previous_kernel();
    const Split split = load_global(&scratch_of(params, member, team)->split);

    // Adjacent lanes share the pieces of a vector, so that all its loads are in flight at once.
    const u32 thread = thread_index(), shift = split.lane_bits, vectors = split.rows.count * VECTORS;
    const int first_piece = (thread & ((1 << shift) - 1)) * PIECES_OF_LANE;
    const Scratch* const scratch = scratch_of(params, member, split.first_team + first_piece);
    const u32 worker = (team - split.first_team - 1) * copies + copy, workers = (split.pieces - 1) * copies;

    for (u32 first = (worker * THREADS + thread / 32 * 32) >> shift; first < vectors;
         first += workers * THREADS >> shift) {
        const u32 own = first + (thread % 32 >> shift), vector = lesser(own, vectors - 1);
        Partial<1> parts[PIECES_OF_LANE];
#pragma unroll
        for (int i = 0; i < PIECES_OF_LANE; ++i) {
            const Piece& piece = i || first_piece ? scratch[i].continued : scratch[i].begun;
            if (i < split.pieces - first_piece)
                parts[i] = {load_global(piece.weights + vector / VECTORS), {load_global(piece.outputs + vector)}};
        }
        const Destination to(params, split.rows, nullptr, vector / VECTORS);
        const Partial<1> whole = join(parts, params.scaling.exponent, 1 << shift);
        if (first_piece == 0 && own < vectors) to.write(params, vector % VECTORS, whole, 1);
    }
}
