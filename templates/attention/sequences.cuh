// Where each sequence lies in a batched, padded or packed tensor. Values read from the device are clamped to the
// tensor, so bad ones give wrong numbers but never a wrong address.
#pragma once
#include "ptx.cuh"

// Rows [begin, end) belong to the sequence, and rows [first, last) of those hold data.
struct Span { int begin, first, last, end; };

// The queries or the keys of all sequences. Any of the pointers may be null.
struct Sequences {
    const int *offsets, *lengths, *starts;

    // For a whole block, ahead of the wait for the previous kernel.
    INLINE void prefetch(int count) const {
        const int first = thread_index() * (LINE_BYTES / 4);
        if (offsets && first <= count) prefetch_global(offsets + first);
    }

    // With offsets, sequences -1 and `count` stand for the rows before the first offset and after the last.
    INLINE Span span(int sequence, int count, int rows) const {
        Span span{0, 0, rows, rows};
        if (offsets) {
            if (sequence >= 0) span.begin = clamp(load_global(offsets + sequence), 0, rows);
            if (sequence < count) span.end = clamp(load_global(offsets + sequence + 1), span.begin, rows);
        }
        const bool real = sequence >= 0 && sequence < count;
        int length = real ? span.end - span.begin : 0;
        if (real && lengths) length = clamp(load_global(lengths + sequence), 0, length);
        span.first = span.begin + (real && starts ? clamp(load_global(starts + sequence), 0, length) : 0);
        span.last = span.begin + length;
        return span;
    }
};
