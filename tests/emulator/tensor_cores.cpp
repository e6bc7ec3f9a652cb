// Narrow floats, and wgmma from its descriptors' bits. Each warp multiplies its own 16 rows, when it waits for them.
#include <array>
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

constexpr int WARP_ROWS = 16, MAX_N = 256, MAX_K = 32;

using Operand = float[MAX_K][MAX_N];  // by K, then by row of A or column of B

int size_of(Type type) { return type == Type::bf16 || type == Type::f16 ? 2 : 1; }

const auto E4M3 = [] {
    std::array<float, 256> values;
    for (int bits = 0; bits < 128; ++bits) {
        values[bits] = bits == 127 ? NAN : bits < 8 ? std::ldexp(bits, -9) : std::ldexp(8 + bits % 8, bits / 8 - 10);
        values[128 + bits] = -values[bits];
    }
    return values;
}();

void unpack(float* to, int stride, const void* from, int bytes, Type type) {
    if (size_of(type) == 2)
        for (int i = 0; i < bytes / 2; ++i) to[i * stride] = widen(((const u16*)from)[i], type);
    else
        for (int i = 0; i < bytes; ++i) to[i * stride] = widen(((const u8*)from)[i], type);
}

void read_operand(Operand& to, u64 descriptor, Type type, bool mn_major, int first, int count, u64 issued_at) {
    const auto field = [=](int bit) { return u32(descriptor >> bit & 0x3FFF) * 16; };
    const u32 start = field(0), leading = field(16), stride = field(32), span = 256 >> (descriptor >> 62);
    if (span == 256 || descriptor & 0x3FFFC000C000C000)
        fail("wgmma descriptor %#llx is not modelled: no swizzle, a base offset or reserved bits", descriptor);
    if (mn_major && size_of(type) == 1) fail("FP8 operands of wgmma must be K-major");
    const auto read = [&](float* values, int step, u32 offset) {
        unpack(values, step, read_async("wgmma", swizzled(start + offset, span), issued_at), CHUNK_BYTES, type);
    };
    if (mn_major)
        for (u32 i = 0, byte = first * 2; i < count; i += 8, byte += CHUNK_BYTES)
            for (u32 k = 0; k < 16; ++k)
                read(&to[k][i], 1, byte / span * leading + byte % span + k / 8 * stride + k % 8 * span);
    else
        for (u32 i = 0, row = first; i < count; ++i, ++row)
            for (u32 byte = 0; byte < 32; byte += CHUNK_BYTES)
                read(&to[byte / size_of(type)][i], MAX_N, row / 8 * stride + row % 8 * span + byte);
}

void read_registers(Operand& to, const PendingProduct& pending) {
    const Type type = pending.product.a_type;
    for (int lane = 0; lane < 32; ++lane) {
        const auto& [d, a, a_at_issue] = pending.lanes[lane];
        if (memcmp(a, a_at_issue, 16)) fail("the registers of a wgmma's A changed between its issue and its wait");
        for (int r = 0; r < 4; ++r)
            unpack(&to[(r / 2 * 16 + lane % 4 * 4) / size_of(type)][lane / 4 + r % 2 * 8], MAX_N, &a[r], 4, type);
    }
}

void multiply(const PendingProduct& pending) {
    static Operand a, b;
    const Product& product = pending.product;
    const int n = product.n, depth = 32 / size_of(product.a_type), first_row = self->index / 32 % 4 * WARP_ROWS;
    if (pending.lanes[0].a) read_registers(a, pending);
    else read_operand(a, product.a, product.a_type, product.a_mn_major, first_row, WARP_ROWS, pending.issued_at);
    read_operand(b, product.b, product.b_type, product.b_mn_major, 0, n, pending.issued_at);

    for (int row = 0; row < WARP_ROWS; ++row) {
        float sums[MAX_N];
        for (int column = 0; column < n; ++column) sums[column] = 0;
        for (int k = 0; k < depth; k += 4)
            for (int column = 0; column < n; ++column)
                for (int i = k; i < k + 4; ++i) sums[column] += a[i][row] * b[i][column];
        for (int quarter = 0; quarter < 4; ++quarter) {
            float* d = pending.lanes[row % 8 * 4 + quarter].d + row / 8 * 2;
            for (int column = 2 * quarter; column < n; column += 8, d += 4)
                for (int i = 0; i < 2; ++i) d[i] = sums[column + i] + (product.accumulate ? d[i] : 0);
        }
    }
}

}  // namespace

float widen(u16 bits, Type type) {
    if (type == Type::bf16) return to_float(bf16{bits});
    if (type == Type::e4m3) return E4M3[bits];
    return __builtin_bit_cast(_Float16, u16(type == Type::e5m2 ? bits << 8 : bits));
}

// To nearest, ties to even. FP8 saturates.
u16 narrow(float value, Type type) {
    const u32 bits = bits_of(value);
    if (value != value) return size_of(type) == 2 ? 0x7FFF : 0x7F;
    if (type == Type::bf16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    if (type == Type::f16) return __builtin_bit_cast(u16, _Float16(value));
    const int mantissa_bits = type == Type::e4m3 ? 3 : 2, lowest_exponent = type == Type::e4m3 ? -6 : -14;
    const float size = lesser(absolute(value), type == Type::e4m3 ? 448.f : 57344.f);
    const int exponent = greater(int(bits_of(size) >> 23) - 127, lowest_exponent);
    const int steps = std::rint(std::ldexp(size, mantissa_bits - exponent));
    return bits >> 31 << 7 | ((exponent - lowest_exponent << mantissa_bits) + steps);
}

void mma(float* d, const u32* a, u32 low, u32 high, Type type) {
    struct Lane { float a[8], b[4]; } own;
    const u32 b[] = {low, high};
    unpack(own.a, 1, a, 16, type), unpack(own.b, 1, b, 8, type);
    const u64* lanes = gather("mma", u64(&own));
    for (int i = 0; i < 4; ++i)
        for (int quarter = 0; quarter < 4; ++quarter) {
            const float* row = ((const Lane*)lanes[self->lane() / 4 * 4 + quarter])->a + i / 2 * 2;
            const float* column = ((const Lane*)lanes[(self->lane() % 4 * 2 + i % 2) * 4 + quarter])->b;
            d[i] += row[0] * column[0] + row[1] * column[1] + row[4] * column[2] + row[5] * column[3];
        }
    gather("mma");
}

void wgmma(const Product& product, float* d, const u32* a) {
    Warp& warp = *self->warp;
    const size_t position = self->products_issued++ - warp.products_done;
    if (position == warp.products.size()) warp.products.push_back({product, self->product_groups});
    PendingProduct& pending = warp.products[position];
    if (pending.product != product) fail("issues another wgmma than the other lanes of its warp");
    pending.issued_at = now;
    pending.lanes[self->lane()] = {d, a};
    if (a) memcpy(pending.lanes[self->lane()].a_at_issue, a, 16);
}

void wgmma_wait(int pending) {
    const u64* issued = gather("wgmma_wait", self->products_issued);
    if (issued[self->lane()] != issued[0]) fail("has issued more or fewer wgmmas than the other lanes of its warp");
    Warp& warp = *self->warp;
    // The first lane to get here does the work of all.
    for (; !warp.products.empty() && warp.products[0].group < self->product_groups - pending; ++warp.products_done)
        multiply(warp.products[0]), warp.products.pop_front();
}

}  // namespace emulator

void wgmma_commit() { ++emulator::self->product_groups; }
