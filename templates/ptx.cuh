// Every PTX instruction and CUDA built-in that the kernels use, each once and under a name.
// Shared memory is addressed by u32. Tests swap this file for a host version, so no other file touches the hardware.
#pragma once
#include "types.cuh"

// Declares the entry point. The launcher defines THREADS, RESIDENT_BLOCKS, CLUSTER and PARAMS_BYTES.
#define KERNEL(Params, params)                                                                 \
    static_assert(sizeof(Params) == PARAMS_BYTES, "the launcher packs other parameters");      \
    extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER_ATTRIBUTE void   \
    KERNEL_NAME(const __grid_constant__ Params params)

#define INLINE __forceinline__

// ---- Position

INLINE int thread_index() { return threadIdx.x; }
INLINE int block_index() { return blockIdx.x; }
INLINE int block_count() { return gridDim.x; }

// One clock for all SMs. It wraps, and may advance only every microsecond.
INLINE u32 nanoseconds() {
    u32 now;
    asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
    return now;
}

// The block's shared memory, aligned to 1024 bytes.
INLINE u32 shared_base() {
    extern __shared__ __align__(1024) char shared[];
    return __cvta_generic_to_shared(shared);
}

// ---- Warps. All 32 lanes call these together.

template <typename T> INLINE T shuffle(T value, int lane) { return __shfl_sync(~0u, value, lane); }
template <typename T> INLINE T shuffle_xor(T value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
template <typename T> INLINE T shuffle_up(T value, int distance) { return __shfl_up_sync(~0u, value, distance); }
INLINE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
INLINE void sync_warp() { __syncwarp(); }

// Within each group of LANES adjacent lanes.
template <int LANES> INLINE u32 shuffle_within(u32 value, int lane) { return __shfl_sync(~0u, value, lane, LANES); }

// True in one lane, the same one each time.
INLINE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// ---- Barriers between threads

INLINE void sync_block() { __syncthreads(); }
INLINE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Orders nothing but barrier initialisation.
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

template <int COUNT> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- Overlapped launches. Only prefetches may touch global memory before the wait.

INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// ---- mbarriers

// The same shared address in another block of the cluster.
INLINE u32 in_block(u32 address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

INLINE void barrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
INLINE void barrier_arrive_in_block(u32 barrier, int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}
INLINE void barrier_arrive_expecting(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Returns once the phase of this parity is complete. With BOUNDED_WAITS, a lost phase traps instead of hanging.
INLINE void barrier_wait(u32 barrier, u32 parity) {
#ifdef BOUNDED_WAITS
    const i64 deadline = clock64() + (1ll << 32);
    for (u32 done = 0; !done;) {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
        if (clock64() > deadline) __trap();
    }
#else
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
                 ::"r"(barrier), "r"(parity) : "memory");
#endif
}

// ---- Plain memory access

// No __restrict__ and no __ldg: either lets the compiler move the load above wait_for_previous_kernel().
template <typename T> INLINE T load_global(const T* address) { return *address; }
// Unlike a branch around a load, this never makes the thread wait before it uses the value.
INLINE int load_global_if(bool wanted, const int* address, int otherwise) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(otherwise) : "l"(address), "r"(int(wanted)) : "memory");
    return otherwise;
}
template <typename T> INLINE void store_global(T* address, T value) { *address = value; }
INLINE void prefetch_global(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// Drops an aligned line from L2 without writing it back, after which it may hold anything.
constexpr int LINE_BYTES = 128;
INLINE void discard_line(void* address) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory"); }
INLINE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
// The thread waits only where it uses the old value. With no limit, ptxas pools a warp's additions and waits at once.
INLINE u32 atomic_increment(u32* address) {
    u32 old;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xFFFFFFFE;" : "=r"(old) : "l"(address));
    return old;
}
INLINE void add_global(Float4* address, Float4 value) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w) : "memory");
}

// A counter between blocks: whoever sees it raised also sees the writes that its raiser made or had waited for.
INLINE void raise_counter(u32* counter) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
// For a whole warp, since ptxas gives up uniform registers around a lane that spins alone.
INLINE void wait_for_counter(const u32* counter, u32 least) {
#ifdef BOUNDED_WAITS
    const i64 deadline = clock64() + (1ll << 32);
#endif
    for (u32 seen = 0; ballot(seen < least);) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
#ifdef BOUNDED_WAITS
        if (clock64() > deadline) __trap();
#endif
    }
}

template <typename T> INLINE T load_shared(u32 address) { return *static_cast<T*>(__cvta_shared_to_generic(address)); }
template <typename T> INLINE void store_shared(u32 address, T value) {
    *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Four 8 x 8 matrices of 16-bit elements; lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSE> INLINE void store_matrices(u32 address, u32 first, u32 second, u32 third, u32 fourth) {
    if constexpr (TRANSPOSE)
        asm volatile("stmatrix.sync.aligned.x4.m8n8.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(address), "r"(first), "r"(second), "r"(third), "r"(fourth) : "memory");
    else
        asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(address), "r"(first), "r"(second), "r"(third), "r"(fourth) : "memory");
}

// The inverse of store_matrices.
template <bool TRANSPOSE> INLINE void load_matrices(u32 address, u32* four) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.x4.m8n8.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3]) : "r"(address) : "memory");
}

// ---- Small asynchronous copies

// How soon L2 may drop what a copy read or wrote.
enum class Eviction : u64 { normal = 0x1000000000000000, first = 0x12F0000000000000, last = 0x14F0000000000000 };

// Writes 16 bytes into another block and counts them on that block's barrier.
INLINE void send_to_block(int rank, u32 address, Float4 value, u32 barrier) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 ::"r"(in_block(address, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                   "r"(in_block(barrier, rank)) : "memory");
}

template <typename T> INLINE void copy_async(u32 to, const T* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(sizeof(T)) : "memory");
}

// ptxas 13.0 turns a copy with an eviction hint into an illegal instruction if it splits a uniform term off the shared
// address. It cannot split one off this xor, since it does not know that blockIdx.y is 0.
INLINE u32 indivisible(u32 address) { return address ^ blockIdx.y; }

// 16 bytes, past L1. Unless `present`, they are zeros and `from` is not touched. With any but the normal eviction, `to`
// must be an indivisible() address plus a constant.
template <Eviction EVICTION> INLINE void copy_or_clear_async(u32 to, const void* from, bool present) {
    if constexpr (EVICTION == Eviction::normal)
        asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
                     ::"r"(to), "l"(from), "r"(int(present)) : "memory");
    else
        asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0;"
                     " cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
                     ::"r"(to), "l"(from), "r"(int(present)), "l"(u64(EVICTION)) : "memory");
}

// The same, with only the first `bytes` present.
INLINE void copy_part_async(u32 to, const void* from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING of this thread's committed groups have landed.
template <int PENDING> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// One of the barrier's counted arrivals, made when this thread's earlier copies have landed.
INLINE void barrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// ---- TMA

// Every tensor map has five dimensions, so that each instruction is written once. Unused ones have size 1.
struct Coordinates { int x = 0, y = 0, z = 0, v = 0, w = 0; };

#define AT(c) "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.v), "r"(c.w)

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

INLINE void tma_prefetch(const TensorMap& map, Coordinates at) {
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), AT(at));
}

INLINE void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier, Eviction eviction = Eviction::normal) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
                 ::"r"(to), "l"(&map), AT(at), "r"(barrier), "l"(u64(eviction)) : "memory");
}

// Lands at the same address, and counts on the same barrier, in each block whose bit is set.
INLINE void tma_load_multicast(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 blocks,
                               Eviction eviction = Eviction::normal) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;"
                 ::"r"(to), "l"(&map), AT(at), "r"(barrier), "h"(blocks), "l"(u64(eviction)) : "memory");
}

INLINE void tma_store(u32 from, const TensorMap& map, Coordinates at, Eviction eviction = Eviction::normal) {
    asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
                 " [%1, {%2, %3, %4, %5, %6}], [%0], %7;" ::"r"(from), "l"(&map), AT(at), "l"(u64(eviction)) : "memory");
}

INLINE void tma_add(u32 from, const TensorMap& map, Coordinates at) {
    asm volatile("cp.reduce.async.bulk.tensor.5d.global.shared::cta.add.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
                 ::"r"(from), "l"(&map), AT(at) : "memory");
}

#undef AT

// The same for a flat run of bytes, which needs no map. Sizes and addresses are multiples of 16.
INLINE void bulk_load(u32 to, const void* from, int bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
INLINE void bulk_store(u32 from, void* to, int bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 ::"l"(to), "r"(from), "r"(bytes) : "memory");
}
INLINE void bulk_add(u32 from, float* to, int bytes) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 ::"l"(to), "r"(from), "r"(bytes) : "memory");
}

INLINE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the last PENDING of this thread's committed stores have read their shared memory.
template <int PENDING> INLINE void tma_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// The same, until they have written global memory too.
template <int PENDING> INLINE void tma_wait_written() {
    asm volatile("cp.async.bulk.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Orders TMA's accesses to global memory with ordinary ones, such as those to a counter.
INLINE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Makes this thread's shared-memory writes visible to TMA and wgmma. A barrier must follow.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for the writes of other threads, by one that has waited for them on a barrier and starts the copy itself.
INLINE void fence_async_proxy_for_others(u32 /*address*/, int /*bytes*/) { fence_async_proxy(); }

// ---- Tensor cores

// d (+)= a b for a 64 x N tile and 32 bytes of K. The launcher generates the specialisations that a kernel lists:
//   Wgmma<N, A, B>::from_shared<A_MN_MAJOR, B_MN_MAJOR>(float* d, u64 a, u64 b, bool accumulate)
//   Wgmma<N, A, B>::from_registers<B_MN_MAJOR>(float* d, const u32* a, u64 b, bool accumulate)
// or four in one statement, which compiles faster, for 128 bytes of K:
//   Wgmma<N, A, B>::four_from_shared<A_MN_MAJOR, B_MN_MAJOR>(float* d, const u64* a, const u64* b, bool accumulate)
template <int N, typename A, typename B> struct Wgmma;

// By one warp: d += a b for a 16 x 8 tile and 16 of K. d and a are laid out like a warp's part of a wgmma. Lane l holds
// column l / 4 of b: rows 2 (l % 4) and the next in `low`, and the two that are eight further in `high`.
template <typename T> INLINE void mma(float* d, const u32* a, u32 low, u32 high) {
#define MMA(type)                                                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
        "{%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(low), "r"(high))
    if constexpr (same_type<T, bf16>) MMA("bf16");
    else MMA("f16");
#undef MMA
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of a register across a wgmma fence or wait.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Keeps the compiler from taking an address apart, to add its terms again at each use.
INLINE const char* opaque(const char* address) { asm("" : "+l"(address)); return address; }

// ---- Arithmetic

// Two floats rounded to a 16-bit type.
template <typename T> INLINE u32 pack(float low, float high) {
    u32 pair;
    if constexpr (same_type<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// Two floats rounded to FP8, saturating at the largest finite value.
template <typename T> INLINE u16 pack_fp8(float low, float high) {
    u16 pair;
    if constexpr (same_type<T, e4m3>) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE u32 bits_of(float value) { return __float_as_uint(value); }
INLINE float float_from_bits(u32 bits) { return __uint_as_float(bits); }

INLINE float to_float(float value) { return value; }
INLINE float to_float(bf16 value) { return float_from_bits(u32(value.bits) << 16); }
INLINE float to_float(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}

// Unlike a shift, this folds into the instruction that reads it.
INLINE u16 high_half(u32 word) {
    u16 half;
    asm("{ .reg .b16 low; mov.b32 {low, %0}, %1; }" : "=h"(half) : "r"(word));
    return half;
}

// Two FP8 numbers in a 16-bit type, which holds them exactly.
template <typename Wide, typename Narrow> INLINE u32 widen_fp8(u16 pair) {
    u32 halves;
    if constexpr (same_type<Narrow, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
    if constexpr (same_type<Wide, f16>) return halves;
    float low, high;
    asm("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
        : "=f"(low), "=f"(high) : "r"(halves));
    return __byte_perm(bits_of(low), bits_of(high), 0x7632);
}

INLINE float multiply_add(float x, float y, float z) { return __fmaf_rn(x, y, z); }
INLINE float absolute(float x) { return fabsf(x); }

// The first ignores a NaN operand, and the second returns it.
INLINE float max_number(float x, float y) { return fmaxf(x, y); }
INLINE float max_or_nan(float x, float y) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }

INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }
INLINE float fast_log2(float x) { asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float fast_exp2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float fast_reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float fast_tanh(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
INLINE int count_set_bits(u32 bits) { return __popc(bits); }
INLINE int lowest_set_bit(u32 bits) { return __ffs(bits) - 1; }
