// Element types. NVRTC runs without toolkit headers, so narrow floats are plain bits.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

using f32 = float;
struct bf16 { u16 bits; };
struct f16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };

struct alignas(8) Float2 { float x, y; };
struct alignas(16) Float4 { float x, y, z, w; };
struct alignas(8) Words2 { u32 word[2]; };
struct alignas(16) Words4 { u32 word[4]; };
struct alignas(64) TensorMap { u64 opaque[16]; };

template <typename X, typename Y> constexpr bool same_type = false;
template <typename X> constexpr bool same_type<X, X> = true;

// A compile-time integer that can be passed to a lambda.
template <int VALUE> struct Int { static constexpr int value = VALUE; };

template <typename T> constexpr T lesser(T x, T y) { return x < y ? x : y; }
template <typename T> constexpr T greater(T x, T y) { return x > y ? x : y; }
template <typename T> constexpr T clamp(T x, T low, T high) { return lesser(greater(x, low), high); }

// For x >= 0. Unsigned, so that x near 2^31 does not wrap.
constexpr int ceil_div(int x, int y) { return (u32(x) + u32(y) - 1) / u32(y); }
