// The map of shared memory. The launcher sizes each part; this file checks the sum.
#pragma once
#include "gemm/operands.cuh"
#include "pipeline.cuh"

using Ring = Pipeline<STAGES, CLUSTER_M * CLUSTER_N>;

struct Shared {
    static constexpr int A_BYTES = A_PARTS * OperandA::BYTES, STAGE_BYTES = A_BYTES + B_PARTS * OperandB::BYTES,
                         SCALES_BYTES = ScalesA::BYTES + ScalesB::BYTES;
    static constexpr int EPILOGUE = STAGES * STAGE_BYTES, SCALES = EPILOGUE + CONSUMERS * EPILOGUE_BYTES;
    static constexpr int DEALER = SCALES + STAGES * SCALES_BYTES;
    static constexpr int RING = DEALER + Dealer::BYTES, SUMS_BARRIER = RING + Ring::BYTES;
    static_assert(STAGE_BYTES % 1024 == 0 && SUMS_BARRIER + 8 == SHARED_BYTES);

    u32 base = shuffle(shared_base(), 0);  // or ptxas reads it anew from a slow special register at each step

    // Only the weights have a second part.
    INLINE OperandA a(u32 stage, int part = 0) const {
        return {{base + stage * STAGE_BYTES + part % A_PARTS * OperandA::BYTES}};
    }
    INLINE OperandB b(u32 stage, int part = 0) const {
        return {{base + stage * STAGE_BYTES + A_BYTES + part % B_PARTS * OperandB::BYTES}};
    }
    INLINE u32 tokens(u32 stage) const { return SWAPPED ? b(stage).tile.address : a(stage).tile.address; }
    INLINE ScalesA a_scales(u32 stage) const { return {base + SCALES + stage * SCALES_BYTES}; }
    INLINE ScalesB b_scales(u32 stage) const { return {base + SCALES + stage * SCALES_BYTES + ScalesA::BYTES}; }
    INLINE Dealer dealer() const { return {base + DEALER}; }
    INLINE Ring ring() const { return {base + RING}; }

    // A warpgroup's output on its way to TMA or, when K is split, the partial sums that it receives.
    INLINE u32 epilogue(int warpgroup) const { return base + EPILOGUE + warpgroup * EPILOGUE_BYTES; }
    INLINE u32 sums_barrier() const { return base + SUMS_BARRIER; }
};
