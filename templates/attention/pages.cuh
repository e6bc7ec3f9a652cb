// Where a sequence's keys lie in a paged cache, and copying them into tiles.
//
// Rows travel by cp.async, not by TMA. Each row then has its own address and may be replaced by zeros, so every page
// size takes the same path, and nothing outside a sequence is ever read.
#pragma once
#include "attention/rows.cuh"
#include "attention/sequences.cuh"
#include "tile.cuh"

struct Paging {
    i64 table_stride;
    int pages, page_size;
    int capacity;  // of a sequence, in keys
    int new_rows;  // of one batch entry of new_k, or of the whole of a packed one
};

// A negative row stands for no key.
struct alignas(8) Place { int page, row; };

// Only `lengths` is never null. Without a table, sequence i is page i.
struct CacheTables {
    const int *table, *lengths, *starts, *new_offsets;

    INLINE int length_before(const Paging& paging, int sequence) const {
        return clamp(load_global(lengths + sequence), 0, paging.capacity);
    }

    INLINE Span new_keys(const Paging& paging, int sequence, int count) const {
        return Sequences{new_offsets, nullptr, nullptr}.span(sequence, count, paging.new_rows);
    }

    // With the new keys appended.
    INLINE Span span(const Paging& paging, int sequence, int count) const {
        if (sequence < 0 || sequence >= count) return {};
        const int before = length_before(paging, sequence), start = starts ? load_global(starts + sequence) : 0;
        const Span added = new_keys(paging, sequence, count);
        const int last = lesser(before + added.last - added.first, paging.capacity);
        return {0, clamp(start, 0, last), last, last};
    }

    INLINE const int* entry(const Paging& paging, int sequence, u32 key) const {
        return table + sequence * paging.table_stride + key / paging.page_size;
    }
};

INLINE i64 offset_of(Place place, const Paging& paging, const Strides& strides) {
    return strides.offset(lesser(u32(place.page), u32(paging.pages - 1)), place.row, 0);
}

// Where sixteen FP8 elements wait to be widened: within the 32 bytes that they will fill, and so that the eight lanes
// of a row hit different banks.
template <typename Tile> INLINE u32 narrow_place(Tile tile, int row, u32 column) {
    return tile.at(row, column + column / 64 % 2 * 8);
}

// By eight adjacent lanes. Of the tile's first PADDED columns, those from COLUMNS on become zero.
template <typename T, int COLUMNS, int PADDED = COLUMNS, typename Tile>
INLINE void copy_row(Tile tile, int row, const char* from, bool present, Eviction eviction) {
    constexpr int CHUNK = 16 / sizeof(T);
    const u32 own = u32(thread_index()) % 8 * CHUNK, to = sizeof(T) == 1 ? narrow_place(tile, row, own) : tile.at(row, own);
#pragma unroll
    for (int first = 0; first < PADDED; first += 8 * CHUNK) {
        const int column = first + own;
        if (first + 8 * CHUNK <= PADDED || column < PADDED)
            copy_or_clear_async(to + first / 64 * Tile::PANEL_BYTES, from + own * sizeof(T) + first * sizeof(T),
                                present && (COLUMNS == PADDED || column < COLUMNS), eviction);
    }
}

// By a warpgroup: turns the FP8 rows that copy_row left in a tile into 16-bit ones, in place.
template <typename Wide, typename Narrow, int COLUMNS, typename Tile> INLINE void widen_tile(Tile tile) {
    constexpr int CHUNKS = Tile::ROWS * COLUMNS / 16, ROUNDS = ceil_div(CHUNKS, 128), BATCH = 4;
    const auto index = [](int round) { return u32(thread_index()) % 128 + 128 * round; };
    const auto exists = [&](int round) { return round < CHUNKS / 128 || index(round) < CHUNKS; };
#pragma unroll
    for (int first = 0; first < ROUNDS; first += BATCH) {
        Words4 narrow[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const u32 row = index(first + i) % Tile::ROWS, column = index(first + i) / Tile::ROWS * 16;
            if (exists(first + i)) narrow[i] = load_shared<Words4>(narrow_place(tile, row, column));
        }
#pragma unroll
        for (int i = 0; i < 2 * BATCH; ++i) {
            const int round = first + i / 2;
            if (!exists(round)) continue;
            Words4 wide;
#pragma unroll
            for (int pair = 0; pair < 4; ++pair)
                wide.word[pair] = widen_fp8<Wide, Narrow>(narrow[i / 2].word[i % 2 * 2 + pair / 2] >> pair % 2 * 16);
            store_shared(tile.at(index(round) % Tile::ROWS, index(round) / Tile::ROWS * 16 + i % 2 * 8), wide);
        }
    }
}
