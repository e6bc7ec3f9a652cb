// Casts a matrix to FP8 twice from one read: by rows in blocks of 1 x 128, and by columns in blocks of 128 x 1.
//
// Training multiplies each activation along both of its dimensions. Two casts move six bytes an element and this moves
// four, or about two where it gathers rows that are in L2. A block holds one 128 x 128 tile in registers, a thread
// PIECE x PIECE of it. The tile has as many scales as the block has threads, so each thread works out one.
#include "quantize/piece.cuh"
#include "quantize/range.cuh"

// A result that is not wanted has null values.
struct Result { u8* values; float* scales; };

struct Sizes {
    i64 x_row, row_pitch, row_scales_pitch, column_pitch, column_scales_pitch;  // strides
    int x_rows, rows, padded_rows, columns;
    int band;  // tiles side by side
    float smallest_amax;
};

struct Params {
    const Input* x;
    const int* picks;      // for each row, the one of x that fills it; or null
    const Range* sources;  // for each tile of the padded groups, its rows; or null
    Result by_rows, by_columns;
    Sizes sizes;
};

// Shared memory has a row of floats for each piece of the tile's side, by rows and then by columns, and two more for
// the inverse scales. The pitch keeps neighbouring rows in different banks.
constexpr int TILE = 128, PIECES = TILE / PIECE, PITCH = TILE + 4, INVERSES = 2 * PIECES;
static_assert(THREADS == PIECES * PIECES && THREADS == 2 * TILE && SHARED_BYTES == 4 * PITCH * (INVERSES + 2));

struct alignas(16) Floats { float value[PIECE]; };

INLINE u32 slot(int row, int index) { return shared_base() + 4 * (row * PITCH + index); }

KERNEL(Params, params) {
    const Sizes& s = params.sizes;
    // A warp is 8 pieces wide and 4 high, so that both results get whole 32-byte sectors.
    const u32 thread = thread_index(), row_tiles = ceil_div(s.padded_rows, TILE);
    const int across = thread % 8 + thread / TILE * 8, down = thread / 8 % PIECES;
    // Blocks go down bands of columns, so that a band of x stays in L2 while its rows are picked again and again.
    const u32 first_tile = block_index() / (row_tiles * s.band) * s.band, within = block_index() - first_tile * row_tiles;
    const u32 width = lesser<u32>(s.band, ceil_div(s.columns, TILE) - first_tile);
    const int row_tile = within / width, column_tile = first_tile + within % width;
    let_next_kernel_start();
    wait_for_previous_kernel();

    const Range rows = params.sources ? load_global(params.sources + row_tile) : Range{row_tile * TILE, s.rows};
    if (rows.begin >= rows.end) return;
    const int row = rows.begin + down * PIECE, column = column_tile * TILE + across * PIECE;

    int picked[PIECE];
#pragma unroll
    for (int i = 0; i < PIECE; ++i)
        picked[i] = params.picks && row + i < rows.end ? load_global(params.picks + row + i) : row + i;
    Piece pieces[PIECE];
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
        const Input* from = params.x + clamp(picked[i], 0, s.x_rows - 1) * s.x_row + column;
        pieces[i] = load_piece(from, row + i < rows.end && column < s.columns);
    }

    Floats of_rows = {}, of_columns = {};
#pragma unroll
    for (int i = 0; i < PIECE; ++i)
#pragma unroll
        for (int j = 0; j < PIECE; ++j) {
            of_rows.value[i] = max_or_nan(of_rows.value[i], absolute(pieces[i].at(j)));
            of_columns.value[j] = max_or_nan(of_columns.value[j], absolute(pieces[i].at(j)));
        }
    store_shared(slot(across, down * PIECE), of_rows);
    store_shared(slot(PIECES + down, across * PIECE), of_columns);
    sync_block();

    const int side = thread / TILE, index = thread % TILE;
    float maximum = 0;
#pragma unroll
    for (int i = 0; i < PIECES; ++i) maximum = max_or_nan(maximum, load_shared<float>(slot(side * PIECES + i, index)));
    const float scale = scale_for(maximum, s.smallest_amax);
    store_shared(slot(INVERSES + side, index), 1.0f / scale);
    if (side == 0 && params.by_rows.values && rows.begin + index < rows.end)
        store_global(params.by_rows.scales + column_tile * s.row_scales_pitch + rows.begin + index, scale);
    if (side == 1 && params.by_columns.values && column_tile * TILE + index < s.columns)
        store_global(params.by_columns.scales + row_tile * s.column_scales_pitch + column_tile * TILE + index, scale);
    sync_block();

    // Or the compiler keeps all the elements widened across the barriers, and fewer blocks fit an SM.
    const auto forget_widened = [&] {
#pragma unroll
        for (Piece& piece : pieces)
#pragma unroll
            for (u32& word : piece.words) pin(word);
    };
    if (params.by_rows.values) {
        forget_widened();
        const Floats inverse = load_shared<Floats>(slot(INVERSES, down * PIECE));
        u8* first = params.by_rows.values + row * s.row_pitch + column;
#pragma unroll
        for (int i = 0; i < PIECE; ++i)
            if (row + i < rows.end)
                store_piece(first + i * s.row_pitch, s.columns - column, inverse.value[i],
                            [&](int j) { return pieces[i].at(j); });
    }
    if (params.by_columns.values) {
        forget_widened();
        const Floats inverse = load_shared<Floats>(slot(INVERSES + 1, across * PIECE));
        const int padded_row = row_tile * TILE + down * PIECE;
        u8* first = params.by_columns.values + column * s.column_pitch + padded_row;
#pragma unroll
        for (int j = 0; j < PIECE; ++j)
            if (column + j < s.columns)
                store_piece(first + j * s.column_pitch, s.padded_rows - padded_row, inverse.value[j],
                            [&](int i) { return pieces[i].at(j); });
    }
}
