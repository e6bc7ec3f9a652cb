// Turns DeepGEMM's contiguous layouts, whose groups start on sections of 128 rows, into spans for the grouped product.
//
// The product waits for this kernel, so the cost is its latency: everything that decides a span is loaded at once.
// That is why a run of sections gets its span from its last one, which sees where the real rows end.
// The blocks of one span each clear a slice of the padding rows after it.
#include "ptx.cuh"

template <bool WIDE> struct UnitOf { using Type = u16; };
template <> struct UnitOf<true> { using Type = Words4; };
using Unit = UnitOf<VECTORS>::Type;

struct Span { int first, end, group; };

struct Params {
    const int* layout;
    Span* spans;
    Unit* d;
    i64 row_stride;
    int row_units;  // 0 leaves the padding alone
    int rows, slices;
};

constexpr int SLICE_UNITS = SLICE_BYTES / sizeof(Unit);

INLINE int section_end(int row, int rows) { return lesser(ceil_div(row, SECTION) * SECTION, rows); }

// The layout holds each group's end.
INLINE Span span_of_group(const Params& params, int group) {
    const int previous = group ? load_global(params.layout + group - 1) : 0, end = load_global(params.layout + group);
    const int first = section_end(clamp(previous, 0, params.rows), params.rows);
    return {first, clamp(end, first, params.rows), group};
}

// The layout holds each row's group, or -1. Only the warp that `publishes` the span looks for its true first row.
INLINE Span span_ending_in(const Params& params, int section, bool publishes) {
    const int lane = thread_index() % 32, first = section * SECTION;
    const auto group_of = [&](int row) { return u32(row) < u32(params.rows) ? load_global(params.layout + row) : -1; };
    const auto starts_run = [&](int section) { return group_of(section * SECTION - 1) != group_of(section * SECTION); };

    const int group = group_of(first);
    const bool ends_run = starts_run(section + 1);
    bool found = starts_run(publishes ? section - lane : section);
    int end = first;
#pragma unroll
    for (int i = 0; i < SECTION; i += 32)
        if (group_of(first + i + lane) >= 0) end = first + i + lane + 1;
    if (group < 0 || (!ends_run && shuffle(end, 31) == first + SECTION)) return {first, first, group};
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) end = greater(end, shuffle_xor(end, mask));

    int back = 0;
    if (publishes) {
        u32 starts;
        while (!(starts = ballot(found || back + lane >= section))) found = starts_run(section - (back += 32) - lane);
        back += lowest_set_bit(starts);
    }
    return {first - back * SECTION, end, group};
}

KERNEL(Params, params) {
    const int index = u32(block_index()) / u32(params.slices), slice = block_index() - index * params.slices;
    const bool publishes = slice == 0 && thread_index() < 32;
    let_next_kernel_start();
    wait_for_previous_kernel();

    const Span span = PSUM ? span_of_group(params, index) : span_ending_in(params, index, publishes);
    if (publishes && thread_index() == 0) store_global(params.spans + index, span);

    const int padding_end = section_end(span.end, params.rows);
    const int slice_end = lesser(params.row_units - slice * SLICE_UNITS, SLICE_UNITS);
    for (int unit = thread_index(); unit < slice_end; unit += THREADS)
        for (int row = span.end; row < padding_end; ++row)
            store_global(params.d + row * params.row_stride + slice * SLICE_UNITS + unit, Unit{});
}
