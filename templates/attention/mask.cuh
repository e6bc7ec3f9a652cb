// Which keys a query sees, and hiding the others in a tile of scores.
#pragma once
#include "attention/sequences.cuh"

constexpr float MINUS_INFINITY = __builtin_bit_cast(float, 0xFF800000u);

// Of the `count` keys from row `first` on, a tile's query t sees those in [lower + t, upper + t).
struct VisibleKeys { int first, count, lower, upper; };

// Query i of a sequence sees its keys in [i + lower, i + upper). With `from_end`, both bounds move by the number of
// keys less the number of queries, which aligns the band bottom-right.
struct Band {
    i64 lower, upper;
    int from_end;

    // For `tokens` queries from the sequence's `token`-th on. Sums may be int if both bounds are within 2^29 of zero.
    template <typename Sum = i64> INLINE VisibleKeys visible(Span queries, Span keys, int token, int tokens) const {
        const Sum origin = Sum(from_end ? keys.last - (queries.last - queries.begin) : keys.begin) + token;
        const int first = clamp<Sum>(origin + Sum(lower), keys.first, keys.last);
        const int count = tokens ? clamp<Sum>(origin + Sum(upper) + tokens - 1, first, keys.last) - first : 0;
        const auto relative = [&](Sum bound) { return int(clamp<Sum>(origin + bound - first, -(1 << 29), count)); };
        return {first, count, relative(lower), relative(upper)};
    }
};

// Where a thread's accumulator i lies in a wgmma's 64 rows: in the first or the second of the thread's two rows, and
// in this column plus twice the lane's place in its quad.
constexpr int row_of(int i) { return i / 2 % 2; }
constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Hides the columns from each row's bound on, or with BEFORE those before it. It selects rather than adds, since a
// hidden score may be NaN.
template <bool BEFORE, int COUNT> INLINE void hide(float (&scores)[COUNT], int first_bound, int second_bound) {
    const int shift = thread_index() % 4 * 2, bounds[2] = {first_bound - shift, second_bound - shift};
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
        if ((column_of(i) < bounds[row_of(i)]) == BEFORE) scores[i] = MINUS_INFINITY;
}
