// With DEALT, a cluster draws its next patch from a counter, and tells its warps through shared memory.
//
// Where tiles take unequal times, blocks in a fixed order drift apart. Some then finish late, and those that share an
// operand each read it from memory. Patches that are drawn one after another start together.
#pragma once
#include "gemm/params.cuh"
#include "pipeline.cuh"

struct Dealer {
    static constexpr int SLOTS = 2, SLOT_BYTES = sizeof(Float4);
    using Ring = Pipeline<SLOTS, CLUSTER>;
    static constexpr int BYTES = DEALT ? SLOTS * SLOT_BYTES + Ring::BYTES : 0;
    static constexpr int LEAD_STEPS = 3;  // a draw is sent with this many left to load, which hides its latency

    u32 address;
    Slot<SLOTS> slot;

    INLINE Ring ring() const { return {address + SLOTS * SLOT_BYTES}; }

    // The next three are for one warp of each block. Only the cluster's first lane gets a number.
    static INLINE void draw(const Params& p, u32& drawn) {
        if (cluster_rank() == 0 && lane_index() == 0) drawn = atomic_increment(p.counter);
        sync_warp();
    }

    INLINE void deal(u32 drawn) const {
        const u32 to = address + slot.stage * SLOT_BYTES, full = ring().full(slot.stage);
        ring().wait_empty(slot);
        if constexpr (CLUSTER > 1) {
            if (elect_one()) barrier_arrive_expecting(full, SLOT_BYTES);
            const Float4 number = {float_from_bits(shuffle(drawn, 0))};
            if (cluster_rank() == 0 && lane_index() < CLUSTER) send_to_block(lane_index(), to, number, full);
        } else if (lane_index() == 0) {
            store_shared(to, drawn);
            barrier_arrive(full);
        }
        sync_warp();
    }

    INLINE void drain() const { ring().drain(slot); }

    // For every warp that walks the tiles.
    INLINE u32 receive() {
        ring().wait_full(slot);
        const u32 drawn = shuffle(load_shared<u32>(address + slot.stage * SLOT_BYTES), 0);
        // Always true, but it makes the release wait for the load, which the next deal could otherwise overtake.
        if (drawn != ~0u) ring().release(slot.stage);
        slot.next();
        return drawn;
    }
};
