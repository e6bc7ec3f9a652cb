// Turns DeepGEMM's contiguous layouts, whose groups start on sections of 128 rows, into spans for the grouped product,
// and clears the output's padding rows. The product waits for this kernel, so the cost is its latency.
//
// A warp finds one span, loading at once everything that decides it. That is why a run of sections gets its span from
// its last one, which sees where the real rows end.
#include "ptx.cuh"

template <bool WIDE> struct UnitOf { using Type = u16; };
template <> struct UnitOf<true> { using Type = Words4; };
using Unit = UnitOf<VECTORS>::Type;

struct Span { int first, end, group; };

struct Params {
    const int* layout;  // each row's group or -1; with PSUM, each group's end
    Span* spans;
    Unit* d;
    i64 row_stride;
    int row_units;  // 0 leaves the padding alone
    int rows, span_count;
};

INLINE int section_end(int row, int rows) { return lesser(ceil_div(row, SECTION) * SECTION, rows); }

INLINE int group_of(const Params& params, int row) {
    return u32(row) < u32(params.rows) ? load_global(params.layout + row) : -1;
}

INLINE Span span_of_group(const Params& params, int group) {
    const int previous = group ? load_global(params.layout + group - 1) : 0, end = load_global(params.layout + group);
    const int first = section_end(clamp(previous, 0, params.rows), params.rows);
    return {first, clamp(end, first, params.rows), group};
}

INLINE Span span_ending_in(const Params& params, int section, int lane) {
    const auto starts_run = [&](int section) {
        return group_of(params, section * SECTION - 1) != group_of(params, section * SECTION);
    };
    const int first = section * SECTION, group = group_of(params, first);
    const bool ends_run = starts_run(section + 1);
    bool found = starts_run(section - lane);
    int end = first;
#pragma unroll
    for (int row = lane; row < SECTION + lane; row += 32)
        if (group_of(params, first + row) >= 0) end = first + row + 1;
    if (group < 0 || (!ends_run && shuffle(end, 31) == first + SECTION)) return {first, first, group};
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) end = greater(end, shuffle_xor(end, mask));

    for (int newest = section;; newest -= 32, found = starts_run(newest - lane))
        if (const u32 starts = ballot(found || newest - lane <= 0))
            return {(newest - lowest_set_bit(starts)) * SECTION, end, group};
}

// Each span is followed by up to SECTION candidates for padding. Gives a candidate's row, or -1 if it is none.
INLINE int padding_row(const Params& params, i64 candidate) {
    if (!params.row_units || candidate >= i64(params.span_count) * SECTION) return -1;
    if constexpr (PSUM) {
        const int end = span_of_group(params, candidate / SECTION).end, row = end + candidate % SECTION;
        return row < section_end(end, params.rows) ? row : -1;
    } else {
        const int row = candidate, own = group_of(params, row), head = group_of(params, row - row % SECTION);
        return own < 0 && head >= 0 && row < params.rows ? row : -1;
    }
}

KERNEL(Params, params) {
    // Neighbouring spans and rows go to different blocks.
    const int lane = thread_index() % 32, warp = thread_index() / 32 * block_count() + block_index();
    let_next_kernel_start();
    wait_for_previous_kernel();

    const int row = padding_row(params, warp + i64(lane) * block_count() * (THREADS / 32));
    if (warp < params.span_count) {
        const Span span = PSUM ? span_of_group(params, warp) : span_ending_in(params, warp, lane);
        if (lane == 0) store_global(params.spans + warp, span);
    }
    for (u32 left = ballot(row >= 0); left; left &= left - 1) {
        Unit* first = params.d + shuffle(row, lowest_set_bit(left)) * params.row_stride;
        for (int unit = lane; unit < params.row_units; unit += 32) store_global(first + unit, Unit{});
    }
}
