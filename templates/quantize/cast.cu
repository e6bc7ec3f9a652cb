// Casts matrices of rows x K to FP8 values that are contiguous along K.
//
// Memory is the only limit: at 3 TB/s an SM has time for about 25 instructions per element, and this takes about 10.
// So the kernel is many small blocks that each issue all their loads at once. A thread holds THREAD_ROWS x PIECE
// elements. Where x is contiguous along the rows instead, that square is loaded by columns: the whole transpose.
//
// PASS says how a block learns the largest magnitude behind each scale:
//   tile      the tile holds whole scale blocks
//   measure   the block walks its share of the tiles and only writes their maxima, for...
//   measured  ...a second launch, which joins those parts
#include "quantize/piece.cuh"
#include "quantize/range.cuh"

struct Matrices {
    i64 x_batch, x_row, x_k, values_batch, values_row, scales_batch, scales_row, scales_k;  // strides
    int rows, k;
    int vectors;  // whether x can be read 16 bytes at a time
    float smallest_amax;
};

struct Grid { int row_blocks, k_blocks, parts; };

struct Params {
    const Input* x;
    u8* values;
    float* scales;
    void* workspace;  // maxima [batch][part][row], or with GROUPED a Range for each tile along K
    Matrices matrices;
    Grid grid;
};

constexpr int TILE_ROWS = ROW_THREADS * THREAD_ROWS, TILE_K = K_THREADS * PIECE, BITS = 8 * sizeof(Input);

// Where x is transposed, so many threads lie side by side along the rows: a warp then writes whole 32-byte sectors.
constexpr int ABREAST = 8;

// A thread has SCALES scales. It shares them with SHARERS threads, whose indices are SHARER_STEP apart.
constexpr int SCALES = ROWS_SHARE ? 1 : THREAD_ROWS;
constexpr int SHARERS = ROWS_SHARE ? THREADS : K_THREADS, SHARER_STEP = TRANSPOSED && !ROWS_SHARE ? ABREAST : 1;

static_assert(THREADS == ROW_THREADS * K_THREADS && SHARED_BYTES == 4 * THREADS * SCALES);
static_assert(!TRANSPOSED || (THREAD_ROWS == PIECE && (ROWS_SHARE || ROW_THREADS == ABREAST)));

using PerScale = float[SCALES];

// Of the first element that a thread holds.
struct Position { int batch, row, k; };

// A thread's elements. A line is PIECE elements that follow each other in x.
struct Elements {
    Piece lines[THREAD_ROWS];

    INLINE float at(int row, int k) const { return TRANSPOSED ? lines[k].at(row) : lines[row].at(k); }
};

template <typename Narrow> INLINE u32 bits_of(Narrow value) { return value.bits; }

// Elements past the last row, or from `k_end` on, are zeros.
INLINE Elements load(const Params& params, Position at, int k_end) {
    const Matrices& m = params.matrices;
    const Input* first = params.x + at.batch * m.x_batch + at.row * m.x_row + at.k * m.x_k;
    const int lines = TRANSPOSED ? k_end - at.k : m.rows - at.row, length = TRANSPOSED ? m.rows - at.row : k_end - at.k;
    const i64 line_stride = TRANSPOSED ? m.x_k : m.x_row, stride = TRANSPOSED ? 1 : m.x_k;
    const bool aligned = m.vectors && (TRANSPOSED || !GROUPED || at.k % (4 * PER_WORD) == 0);

    Elements elements = {};
    if (aligned && length >= PIECE) {
#pragma unroll
        for (int line = 0; line < THREAD_ROWS; ++line)
            elements.lines[line] = load_piece(first + line * line_stride, line < lines);
    } else if (length > 0) {
        // Words are shifted in, which keeps this loop rolled. Unrolled, its addresses would halve the resident threads.
#pragma unroll 1
        for (int i = 0; i < PIECE; i += PER_WORD)
#pragma unroll
            for (int line = 0; line < THREAD_ROWS; ++line) {
                u32 word = 0;
#pragma unroll
                for (int j = 0; j < PER_WORD; ++j)
                    if (line < lines && i + j < length)
                        word |= bits_of(load_global(first + line * line_stride + (i + j) * stride)) << BITS * j;
                u32* const words = elements.lines[line].words;
#pragma unroll
                for (int w = 1; w < PIECE_WORDS; ++w) words[w - 1] = words[w];
                words[PIECE_WORDS - 1] = word;
            }
    }
    return elements;
}

INLINE void store(const Elements& elements, const PerScale& inverse, const Params& params, Position at) {
    const Matrices& m = params.matrices;
    u8* first = params.values + at.batch * m.values_batch + at.row * m.values_row + at.k;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
        if (at.row + row >= m.rows) break;
        const auto element = [&](int i) { return elements.at(row, i); };
        store_piece(first + row * m.values_row, m.k - at.k, inverse[row % SCALES], element);
    }
}

INLINE void include(PerScale& maxima, const Elements& elements) {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row)
#pragma unroll
        for (int i = 0; i < PIECE; ++i)
            maxima[row % SCALES] = max_or_nan(maxima[row % SCALES], absolute(elements.at(row, i)));
}

// Leaves every thread with the maxima over all that share its scales. Called once.
INLINE void join(PerScale& maxima) {
#pragma unroll
    for (int mask = SHARER_STEP; mask < lesser(SHARERS * SHARER_STEP, 32); mask *= 2)
#pragma unroll
        for (float& maximum : maxima) maximum = max_or_nan(maximum, shuffle_xor(maximum, mask));
    if constexpr (SHARERS * SHARER_STEP > 32) {
        static_assert(SHARERS * SHARER_STEP <= 32 || SHARERS * SHARER_STEP == THREADS);
        const auto slot = [](int scale, int thread) { return shared_base() + 4 * (scale * THREADS + thread); };
#pragma unroll
        for (int i = 0; i < SCALES; ++i) store_shared(slot(i, thread_index()), maxima[i]);
        sync_block();
#pragma unroll
        for (int i = 0; i < SCALES; ++i)
#pragma unroll
            for (int other = 32; other < THREADS; other += 32)
                maxima[i] = max_or_nan(maxima[i], load_shared<float>(slot(i, thread_index() ^ other)));
    }
}

KERNEL(Params, params) {
    const Matrices& m = params.matrices;
    const Grid& grid = params.grid;

    // Threads, and then blocks, follow x's memory.
    const u32 thread = thread_index(), row_blocks = grid.row_blocks, k_blocks = grid.k_blocks;
    const int batch = block_index() / (row_blocks * k_blocks);
    const u32 block = block_index() - batch * row_blocks * k_blocks;
    const int row_block = TRANSPOSED ? block % row_blocks : block / k_blocks;
    const int k_block = TRANSPOSED ? block / row_blocks : block % k_blocks;
    const int down = TRANSPOSED ? thread % ABREAST + thread / (ABREAST * K_THREADS) * ABREAST : thread / K_THREADS;
    const int across = TRANSPOSED ? thread / ABREAST % K_THREADS : thread % K_THREADS;
    const Position own{batch, row_block * TILE_ROWS + down * THREAD_ROWS, k_block * TILE_K + across * PIECE};
    const int sharer = ROWS_SHARE ? thread : across;
    const auto has_scale = [&](int i) { return ROWS_SHARE || own.row + i < m.rows; };
    const auto part_maxima = [&](int part) {
        const i64 index = i64(batch) * grid.parts + part;
        return static_cast<float*>(params.workspace) + (ROWS_SHARE ? index : index * m.rows + own.row);
    };
    let_next_kernel_start();
    wait_for_previous_kernel();

    Elements elements;
    PerScale maxima = {};
    if constexpr (PASS == Pass::tile) {
        Range source{k_block * TILE_K, m.k};
        if constexpr (GROUPED) source = load_global(static_cast<const Range*>(params.workspace) + k_block);
        elements = load(params, {batch, own.row, source.begin + across * PIECE}, source.end);
        include(maxima, elements);
    } else if constexpr (PASS == Pass::measured) {
        elements = load(params, own, m.k);
        for (int part = sharer; part < grid.parts; part += SHARERS)
#pragma unroll
            for (int i = 0; i < SCALES; ++i)
                if (has_scale(i)) maxima[i] = max_or_nan(maxima[i], load_global(part_maxima(part) + i));
    } else {
        for (i64 row = own.row; row < m.rows; row += i64(row_blocks) * TILE_ROWS)
            for (int k = own.k; k < m.k; k += k_blocks * TILE_K)
                include(maxima, load(params, {batch, int(row), k}, m.k));
    }
    join(maxima);

    if constexpr (PASS == Pass::measure) {
#pragma unroll
        for (int i = 0; i < SCALES; ++i)
            if (sharer == 0 && has_scale(i)) store_global(part_maxima(ROWS_SHARE ? block : k_block) + i, maxima[i]);
    } else {
        // Of the blocks that share a scale, the first writes it.
        const bool writes = sharer == 0 && (PASS == Pass::tile || (ROWS_SHARE ? block : k_block) == 0);
        float* scales = params.scales + batch * m.scales_batch + k_block * m.scales_k;
        PerScale inverse;
#pragma unroll
        for (int i = 0; i < SCALES; ++i) {
            const float scale = scale_for(maxima[i], m.smallest_amax);
            if (writes && has_scale(i))
                store_global(scales + (ROWS_SHARE ? row_block : own.row + i) * m.scales_row, scale);
            inverse[i] = 1.0f / scale;
        }
        store(elements, inverse, params, own);
    }
}
