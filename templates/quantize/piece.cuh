// What the casts share: a thread's PIECE neighbouring elements, their scale, and their FP8 bytes.
#pragma once
#include "quantize/scale.cuh"

static_assert(PIECE == 8);

constexpr int PER_WORD = 4 / sizeof(Input), PIECE_WORDS = PIECE / PER_WORD;

// Elements of x, as they came from memory.
struct Piece {
    u32 words[PIECE_WORDS];

    INLINE float at(int index) const {
        const u32 word = words[index / PER_WORD];
        if constexpr (same_type<Input, f32>) return float_from_bits(word);
        else if constexpr (same_type<Input, f16>) return to_float(f16{u16(word >> index % 2 * 16)});
        else return float_from_bits(index % 2 ? word & 0xFFFF0000 : word << 16);
    }
};

// From an address that is a multiple of 16. Unless `present`, zeros.
INLINE Piece load_piece(const Input* from, bool present) {
    Piece piece;
#pragma unroll
    for (int v = 0; v < PIECE_WORDS / 4; ++v) {
        const Words4 vector = present ? load_global(reinterpret_cast<const Words4*>(from) + v) : Words4{};
#pragma unroll
        for (int w = 0; w < 4; ++w) piece.words[4 * v + w] = vector.word[w];
    }
    return piece;
}

INLINE float scale_for(float maximum, float smallest_amax) {
    const float scale = exact_scale<Output>(maximum, smallest_amax);
    constexpr u32 MANTISSA = (1 << 23) - 1;
    return POWER_OF_TWO && scale == scale ? float_from_bits((bits_of(scale) + MANTISSA) & ~MANTISSA) : scale;
}

// Writes element(i) * factor in FP8, for as many of a piece as there is room for.
INLINE void store_piece(u8* to, int room, float factor, auto element) {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < PIECE; i += 2)
        bytes |= u64(pack_fp8<Output>(element(i) * factor, element(i + 1) * factor)) << 8 * i;
    if (room >= PIECE) store_global(reinterpret_cast<u64*>(to), bytes);
    else
#pragma unroll 1
        for (int i = 0; i < room; ++i) store_global(to + i, u8(bytes >> 8 * i));
}
