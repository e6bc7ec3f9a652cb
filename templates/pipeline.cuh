// A ring of shared-memory stages between producers and consumers.
#pragma once
#include "ptx.cuh"

// A position in the ring. It runs on across tiles.
template <int STAGES> struct Slot {
    u32 stage = 0, phase = 0;

    INLINE void next() {
        if (++stage == STAGES) stage = 0, phase ^= 1;
    }
    INLINE void skip(u32 count) {
        phase ^= (stage + count) / STAGES % 2;
        stage = (stage + count) % STAGES;
    }
};

// The ring's barriers. BLOCKS > 1 when multicast fills the same stage in that many blocks of a cluster.
template <int STAGES, int BLOCKS = 1> struct Pipeline {
    static constexpr int BYTES = 16 * STAGES;

    u32 address;

    INLINE u32 full(u32 stage) const { return address + 8 * stage; }
    INLINE u32 empty(u32 stage) const { return address + 8 * (STAGES + stage); }

    // By one thread, before fence_barrier_init() and a barrier.
    INLINE void init(int producer_arrivals, int consumer_warps) const {
        for (int stage = 0; stage < STAGES; ++stage) {
            barrier_init(full(stage), producer_arrivals);
            barrier_init(empty(stage), consumer_warps * BLOCKS);
        }
    }

    INLINE void wait_empty(Slot<STAGES> slot) const { barrier_wait(empty(slot.stage), slot.phase ^ 1); }
    INLINE void wait_full(Slot<STAGES> slot) const { barrier_wait(full(slot.stage), slot.phase); }

    // By every lane of a consumer warp, once all of them are done with the stage.
    INLINE void release(u32 stage) const {
        const int lane = thread_index() % 32;
        if constexpr (BLOCKS == 1) {
            if (lane == 0) barrier_arrive(empty(stage));
        } else if (lane < BLOCKS) {
            barrier_arrive_in_block(empty(stage), lane);
        }
    }

    // A block must outlive the arrivals that its partners send it.
    INLINE void drain(Slot<STAGES> slot) const {
        if constexpr (BLOCKS > 1)
            for (int i = 0; i < STAGES; ++i, slot.next()) wait_empty(slot);
    }
};
