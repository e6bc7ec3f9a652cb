// Tiles in shared memory, and windows onto ragged tensors.
#pragma once
#include "ptx.cuh"

// ROWS x COLUMNS elements, stored as panels of ROWS x SWIZZLE bytes: one TMA box each, and what wgmma expects.
template <typename T, int ROWS_, int COLUMNS, int SWIZZLE = 128> struct SharedTile {
    static constexpr int ROWS = ROWS_, PANEL_COLUMNS = SWIZZLE / sizeof(T), PANELS = COLUMNS / PANEL_COLUMNS;
    static constexpr int PANEL_BYTES = ROWS * SWIZZLE, BYTES = PANELS * PANEL_BYTES;
    static_assert(SWIZZLE == 32 || SWIZZLE == 64 || SWIZZLE == 128);
    static_assert(ROWS % 8 == 0 && COLUMNS % PANEL_COLUMNS == 0);

    u32 address;  // aligned to 8 * SWIZZLE

    // Where a TMA box starts. The hardware applies the swizzle.
    INLINE u32 box(int panel, int row = 0) const { return address + panel * PANEL_BYTES + row * SWIZZLE; }

    // Where a thread finds an element.
    INLINE u32 at(int row, int column) const {
        const u32 twist = (u32(row) * SWIZZLE / 128) % (SWIZZLE / 16) * 16;
        return box(u32(column) / PANEL_COLUMNS, row) + (u32(column) % PANEL_COLUMNS * u32(sizeof(T)) ^ twist);
    }

    // A wgmma operand whose K runs along the columns: from `row` on, the `step`-th 32 bytes of K.
    INLINE u64 k_major(int row, int step) const {
        return descriptor(box(0, row), step * 32 / SWIZZLE * PANEL_BYTES + step * 32 % SWIZZLE);
    }

    // A wgmma operand whose K runs along the rows: from `column` (a panel's first) on, the `step`-th 16 rows.
    INLINE u64 mn_major(int column, int step) const {
        return descriptor(box(u32(column) / PANEL_COLUMNS), step * 16 * SWIZZLE);
    }

    // The offset is added last, so that a run of wgmmas shares one computed base.
    static INLINE u64 descriptor(u32 start, int offset) {
        constexpr u32 MODE = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
        constexpr u32 LEADING = PANEL_BYTES / 16 << 16, HIGH = 8 * SWIZZLE / 16 | MODE << 30;
        return u64(HIGH) << 32 | ((start & 0x3FFFF) / 16 + LEADING + offset / 16);
    }
};

// The same operand, this many times 16 bytes further on.
INLINE u64 moved_descriptor(u64 descriptor, u32 units) { return descriptor >> 32 << 32 | (u32(descriptor) + units); }

// Coordinates in a ragged tensor map (see tensor_map.py): rows from `end` on load as zeros and are not stored.
INLINE Coordinates ragged(int column, int row, int end, int batch = 0) {
    constexpr int RAGGED_ROWS = 1 << 30;
    return {column, RAGGED_ROWS - end + row, batch, end, RAGGED_ROWS};
}
