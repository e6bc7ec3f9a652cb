// What the casts share: a thread's PIECE neighbouring elements, their scale, and their FP8 bytes.
#pragma once
#include "quantize/scale.cuh"

static_assert(PIECE == 8);

constexpr int PER_WORD = 4 / sizeof(Input), PIECE_WORDS = PIECE / PER_WORD;

// The two elements around `index`, from the word that holds them.
template <typename T> INLINE u32 as_f16_pair(u32 word, int index) {
    if constexpr (sizeof(T) == 1) return widen_fp8<f16, T>(u16(word >> index / 2 % 2 * 16));
    else return word;
}

// Elements of x, as they came from memory.
struct Piece {
    u32 words[PIECE_WORDS];

    INLINE float at(int index) const {
        const u32 word = words[index / PER_WORD];
        if constexpr (same_type<Input, f32>) return float_from_bits(word);
        else if constexpr (same_type<Input, bf16>) return float_from_bits(index % 2 ? word & 0xFFFF0000 : word << 16);
        else return to_float(f16{u16(as_f16_pair<Input>(word, index) >> index % 2 * 16)});
    }
};

// From an address that is a multiple of 16, or for FP8 of 8. Unless `present`, zeros.
INLINE Piece load_piece(const Input* from, bool present) {
    constexpr int AT_ONCE = lesser(PIECE_WORDS, 4);
    struct alignas(4 * AT_ONCE) Vector { u32 word[AT_ONCE]; };
    Piece piece;
#pragma unroll
    for (int v = 0; v < PIECE_WORDS / AT_ONCE; ++v) {
        const Vector vector = present ? load_global(reinterpret_cast<const Vector*>(from) + v) : Vector{};
#pragma unroll
        for (int w = 0; w < AT_ONCE; ++w) piece.words[AT_ONCE * v + w] = vector.word[w];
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
