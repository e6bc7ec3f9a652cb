// The host version of templates/ptx.cuh, which says what each name means. What is only declared here is defined in
// the simulator. Every kernel compiles this file, so it includes no standard header.
#pragma once
#include "types.cuh"

#define KERNEL(Params, params)                                                                   \
    static_assert(sizeof(Params) == PARAMS_BYTES, "the launcher packs other parameters");        \
    static void KERNEL_NAME(const Params&);                                                      \
    extern "C" void run_thread(const void* bytes) { KERNEL_NAME(*(const Params*)bytes); }        \
    static void KERNEL_NAME(const Params& params)

#define INLINE inline

namespace emulator {

enum class Type : int { f32, bf16, f16, e4m3, e5m2 };
template <typename T>
constexpr Type type_of = same_type<T, f32> ? Type::f32 : same_type<T, bf16> ? Type::bf16 : same_type<T, f16> ? Type::f16
                         : same_type<T, e4m3> ? Type::e4m3 : Type::e5m2;

// A wgmma as the whole warp must agree on it.
struct Product {
    int n;
    Type a_type, b_type;
    bool a_mn_major, b_mn_major, accumulate;
    u64 a, b;
    bool operator==(const Product&) const = default;
};

// Waits for all 32 lanes, and returns what each brought.
const u64* gather(const char* instruction, u64 value = 0);

// These check an access, and return where it goes.
void* global(const void* address, u64 bytes, int alignment);
void* shared(u32 address, int bytes, int alignment, bool write);

void set_registers(int count);
void store_matrices(u32 address, const u32* words, bool transpose);
void load_matrices(u32 address, u32* four, bool transpose);
void copy_async(u32 to, const void* from, int bytes);
void wait_for_copies(int pending);
void tma_wait_read(int pending);
void mma(float* d, const u32* a, u32 low, u32 high, Type type);
void wgmma(const Product& product, float* d, const u32* a);
void wgmma_wait(int pending);
u16 narrow(float value, Type type);
float widen(u16 bits, Type type);

}  // namespace emulator

// ---- Position

int thread_index();
int block_index();
int block_count();
u32 shared_base();

// ---- Warps

template <typename T> T shuffle(T value, int lane) {
    static_assert(sizeof(T) <= 8);
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    __builtin_memcpy(&value, emulator::gather("shuffle", bits) + (lane & 31), sizeof(T));
    return value;
}
template <int LANES> u32 shuffle_within(u32 value, int lane) {
    return shuffle(value, (thread_index() & -LANES) + lane);
}
template <typename T> T shuffle_xor(T value, int mask) { return shuffle(value, thread_index() ^ mask); }
template <typename T> T shuffle_up(T value, int distance) {
    const int lane = thread_index() % 32;
    return shuffle(value, lane < distance ? lane : lane - distance);
}
u32 ballot(bool vote);
inline void sync_warp() { emulator::gather("sync_warp"); }
inline bool elect_one() { return emulator::gather("elect_one"), thread_index() % 32 == 0; }

// ---- Barriers between threads

void sync_block();
void named_sync(int id, int threads);
void named_arrive(int id, int threads);
void sync_cluster();

template <int COUNT> void grow_registers() { emulator::set_registers(COUNT); }
template <int COUNT> void shrink_registers() { emulator::set_registers(COUNT); }

// ---- Overlapped launches

void wait_for_previous_kernel();
inline void let_next_kernel_start() {}

// ---- mbarriers

u32 in_block(u32 address, int rank);
void barrier_init(u32 barrier, int arrivals);
inline void fence_barrier_init() {}
void barrier_arrive_in_block(u32 barrier, int rank);
void barrier_arrive_expecting(u32 barrier, int bytes);
inline void barrier_arrive(u32 barrier) { barrier_arrive_expecting(barrier, 0); }
void barrier_wait(u32 barrier, u32 parity);

// ---- Plain memory access

template <typename T> T load_global(const T* address) { return *(T*)emulator::global(address, sizeof(T), alignof(T)); }
inline int load_global_if(bool wanted, const int* address, int otherwise) {
    return wanted ? load_global(address) : otherwise;
}
template <typename T> void store_global(T* address, T value) {
    *(T*)emulator::global(address, sizeof(T), alignof(T)) = value;
}

template <typename T> T load_shared(u32 address) {
    return *(T*)emulator::shared(address, sizeof(T), alignof(T), false);
}
template <typename T> void store_shared(u32 address, T value) {
    *(T*)emulator::shared(address, sizeof(T), alignof(T), true) = value;
}

template <bool TRANSPOSE> void store_matrices(u32 address, u32 first, u32 second, u32 third, u32 fourth) {
    const u32 words[] = {first, second, third, fourth};
    emulator::store_matrices(address, words, TRANSPOSE);
}

template <bool TRANSPOSE> void load_matrices(u32 address, u32* four) {
    emulator::load_matrices(address, four, TRANSPOSE);
}

inline void prefetch_global(const void*) {}
constexpr int LINE_BYTES = 128;
inline void discard_line(void* address) {
    struct alignas(64) Line { u32 words[LINE_BYTES / 4]; } garbage;  // torch aligns host memory no further
    for (u32& word : garbage.words) word = ~0u;
    store_global(static_cast<Line*>(address), garbage);
}
u32 atomic_add(u32* address, u32 value);
inline void add_global(Float4* address, Float4 value) {
    const Float4 old = load_global(address);
    store_global(address, {old.x + value.x, old.y + value.y, old.z + value.z, old.w + value.w});
}
inline u32 nanoseconds() { return 0; }
inline u32 atomic_increment(u32* address) { return atomic_add(address, 1); }
inline void raise_counter(u32* counter) { atomic_add(counter, 1); }
void wait_for_counter(const u32* counter, u32 least);

// ---- Small asynchronous copies

enum class Eviction { normal, first, last };

void send_to_block(int rank, u32 address, Float4 value, u32 barrier);
template <typename T> void copy_async(u32 to, const T* from) { emulator::copy_async(to, from, sizeof(T)); }
void copy_part_async(u32 to, const void* from, int bytes);
inline u32 indivisible(u32 address) { return address; }
template <Eviction> void copy_or_clear_async(u32 to, const void* from, bool present) {
    copy_part_async(to, from, present ? 16 : 0);
}
void commit_copies();
template <int PENDING> void wait_for_copies() { emulator::wait_for_copies(PENDING); }
void barrier_arrive_after_copies(u32 barrier);

// ---- TMA

struct Coordinates { int x = 0, y = 0, z = 0, v = 0, w = 0; };

inline void prefetch_map(const TensorMap&) {}
void tma_prefetch(const TensorMap& map, Coordinates at);
void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier, Eviction = Eviction::normal);
void tma_load_multicast(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 blocks,
                        Eviction = Eviction::normal);
void tma_store(u32 from, const TensorMap& map, Coordinates at, Eviction = Eviction::normal);
void tma_add(u32 from, const TensorMap& map, Coordinates at);
void bulk_load(u32 to, const void* from, int bytes, u32 barrier);
void bulk_store(u32 from, void* to, int bytes);
void bulk_add(u32 from, float* to, int bytes);
void tma_commit();
template <int PENDING> void tma_wait_written() { emulator::tma_wait_read(PENDING); }
inline void fence_async_global() {}
template <int PENDING> void tma_wait_read() { emulator::tma_wait_read(PENDING); }
void fence_async_proxy();
void fence_async_proxy_for_others(u32 address, int bytes);

// ---- Tensor cores

// Specialised for each shape that a kernel lists, so that an unlisted one fails here as it does under NVRTC.
template <int N, typename A, typename B> struct Wgmma;

template <int N, typename A, typename B> struct AnyWgmma {
    static_assert(N % 8 == 0 && N >= 8 && N <= 256);

    template <bool A_MN_MAJOR, bool B_MN_MAJOR> static void from_shared(float* d, u64 a, u64 b, bool accumulate) {
        using emulator::type_of;
        emulator::wgmma({N, type_of<A>, type_of<B>, A_MN_MAJOR, B_MN_MAJOR, accumulate, a, b}, d, nullptr);
    }
    template <bool A_MN_MAJOR, bool B_MN_MAJOR>
    static void four_from_shared(float* d, const u64* a, const u64* b, bool accumulate) {
        for (int i = 0; i < 4; ++i) from_shared<A_MN_MAJOR, B_MN_MAJOR>(d, a[i], b[i], accumulate || i > 0);
    }
    template <bool B_MN_MAJOR> static void from_registers(float* d, const u32* a, u64 b, bool accumulate) {
        using emulator::type_of;
        emulator::wgmma({N, type_of<A>, type_of<B>, false, B_MN_MAJOR, accumulate, 0, b}, d, a);
    }
};

template <typename T> void mma(float* d, const u32* a, u32 low, u32 high) {
    emulator::mma(d, a, low, high, emulator::type_of<T>);
}

inline void wgmma_fence() {}
void wgmma_commit();
template <int PENDING> void wgmma_wait() { emulator::wgmma_wait(PENDING); }

inline void pin(float&) {}
inline void pin(u32&) {}
inline const char* opaque(const char* address) { return address; }

// ---- Arithmetic

template <typename T> u32 pack(float low, float high) {
    return emulator::narrow(low, emulator::type_of<T>) | u32(emulator::narrow(high, emulator::type_of<T>)) << 16;
}
template <typename T> u16 pack_fp8(float low, float high) {
    return emulator::narrow(low, emulator::type_of<T>) | emulator::narrow(high, emulator::type_of<T>) << 8;
}

inline u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
inline float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

inline float to_float(float value) { return value; }
inline float to_float(bf16 value) { return float_from_bits(u32(value.bits) << 16); }
inline float to_float(f16 value) { return emulator::widen(value.bits, emulator::Type::f16); }

inline u16 high_half(u32 word) { return word >> 16; }

template <typename Wide, typename Narrow> u32 widen_fp8(u16 pair) {
    constexpr auto type = emulator::type_of<Narrow>;
    return pack<Wide>(emulator::widen(pair & 0xFF, type), emulator::widen(pair >> 8, type));
}

inline float multiply_add(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float absolute(float x) { return __builtin_fabsf(x); }
inline float max_number(float x, float y) { return x > y || y != y ? x : y; }
inline float max_or_nan(float x, float y) { return x > y || x != x ? x : y; }

inline u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) result |= u32(u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7))) << 8 * i;
    return result;
}

namespace emulator {
inline float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
}

inline float fast_log2(float x) { return __builtin_log2f(emulator::flush(x)); }
inline float fast_exp2(float x) { return emulator::flush(__builtin_exp2f(x)); }
inline float fast_reciprocal(float x) { return emulator::flush(1 / emulator::flush(x)); }
inline float fast_tanh(float x) { return __builtin_tanhf(x); }
inline int count_set_bits(u32 bits) { return __builtin_popcount(bits); }
inline int lowest_set_bit(u32 bits) { return __builtin_ffs(bits) - 1; }
