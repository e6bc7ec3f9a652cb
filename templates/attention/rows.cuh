// Addressing the rows of one sequence and head, in a tensor of any outer strides. See jitkern/attention/rows.py.
#pragma once
#include "ptx.cuh"

// In bytes.
struct Strides {
    i64 batch, row, head;

    INLINE i64 offset(int batch_index, int row_index, int head_index) const {
        return batch_index * batch + row_index * row + head_index * head;
    }
};

// A run of rows as TMA coordinates. Rows past the run load as zeros and are not stored, so whatever lies there,
// be it padding or the next sequence, is never seen.
//
// The run is placed at the very end of the map's row dimension, where the hardware clips. Two more dimensions, of
// strides 16 and 2^34, spell the 64-bit offset that moves it back onto the data, wrapping around 2^64.
struct Rows {
    static constexpr int MAP_ROWS = 1 << 30;

    int first, low, high;

    INLINE Rows(const Strides& strides, int batch, int row, int head, int count) : first(MAP_ROWS - count) {
        const u64 offset = u64(strides.offset(batch, row, head)) - u64(first) * u64(strides.row);
        low = offset / 16 % MAP_ROWS, high = offset >> 34;
    }

    INLINE Rows of_lane(int lane) const {
        Rows rows = *this;
        rows.first = shuffle(first, lane), rows.low = shuffle(low, lane), rows.high = shuffle(high, lane);
        return rows;
    }

    INLINE Coordinates at(int column, int row) const { return {column, 0, first + row, low, high}; }
};
