// The state of the one cluster that is running, and what the simulator's files ask of each other.
#pragma once
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "ptx.cuh"

namespace emulator {

// As on the hardware, a block's shared memory starts after a reserved part, and its rank is in the high bits.
constexpr u32 SHARED_START = 1024, RANK_SHIFT = 24, CHUNK_BYTES = 16;

struct Thread;
struct Warp;
struct Block;

// The bytes of a tensor: contiguous runs, repeated along dimensions of falling stride. Mirrors extents.py.
struct Extent {
    u64 start, run, rank;
    struct { u64 stride, size; } dimensions[8];
};

// Mirrors _Launch in device.py.
struct Launch {
    void (*run_thread)(const void*);
    const void* parameters;
    const Extent* extents;
    int extent_count, blocks, threads, cluster, shared_bytes, resident_blocks, seed;
};

// Who last wrote 16 bytes of shared memory, as far as TMA and wgmma are concerned.
struct Chunk {
    u64 changed_at = 0;
    Thread* unfenced_writer = nullptr;
    bool loading = false;
};

struct Barrier {
    int arrivals = 0, missing = 0, bytes = 0, phase = 0;
    std::vector<Thread*> waiters;
};

// An asynchronous write into shared memory. It lands only once a thread waits on its barrier.
struct Transfer {
    Block* block;
    Barrier* barrier;
    std::function<void()> land;
};

// An asynchronous read of shared memory. It happens only once its commit group is waited for.
struct Store {
    int group;
    std::function<void()> run;
};

struct PendingProduct {
    Product product;
    int group;
    u64 issued_at;
    struct { float* d; const u32* a; u32 a_at_issue[4]; } lanes[32];
};

struct Thread {
    int index;
    Warp* warp;
    Block* block;
    int registers;
    const char* waiting_for = nullptr;  // a format for `waiting_on`
    u32 waiting_on[2] = {};
    bool may_touch_global = false;
    int store_groups = 0, product_groups = 0;
    size_t products_issued = 0, copies_landed = 0;
    std::vector<u32> unfenced_chunks;
    std::vector<Store> stores;
    std::vector<std::function<void()>> copies;
    std::vector<size_t> copy_groups;  // where each ends

    int lane() const { return index % 32; }
};

struct Warp {
    Thread* lanes;
    u32 ready = ~0u;
    int arrived = 0, round = 0;
    const char* instruction = nullptr;
    u64 values[2][32];  // two rounds, since a lane may reach the next while another still reads the last
    size_t products_done = 0;
    std::deque<PendingProduct> products;
};

struct Rendezvous {
    int arrived = 0, expected = 0;
    std::vector<Thread*> waiters;
};

struct Block {
    int index, rank, live, free_registers = 0;
    std::vector<u8> memory;
    std::vector<Chunk> chunks;
    std::map<u32, Barrier> barriers;
    Rendezvous named[16], everyone, register_pool, counter;
};

inline Launch launch;
inline std::vector<Block> blocks;
inline std::vector<Transfer> transfers;
inline Thread* self;
inline u64 now;

// scheduler.cpp
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);
void sleep_among(std::vector<Thread*>& waiters, const char* what, u32 first = 0, u32 second = 0);
void wake(std::vector<Thread*>& waiters);
void yield();

// memory.cpp
u32 swizzled(u32 offset, int span);
const u8* read_async(const char* reader, u32 offset, u64 issued_at);

}  // namespace emulator
