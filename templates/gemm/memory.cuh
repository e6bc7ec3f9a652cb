// The map of shared memory. The launcher sizes each part; this file checks the sum.
#pragma once
#include "gemm/operands.cuh"
#include "pipeline.cuh"

using Ring = Pipeline<STAGES, CLUSTER_M * CLUSTER_N>;

struct Shared {
    static constexpr int STAGE_BYTES = OperandA::BYTES + OperandB::BYTES,
                         SCALES_BYTES = ScalesA::BYTES + ScalesB::BYTES;
    static constexpr int EPILOGUE = STAGES * STAGE_BYTES, SCALES = EPILOGUE + CONSUMERS * EPILOGUE_BYTES;
    static constexpr int RING = SCALES + STAGES * SCALES_BYTES, SUMS_BARRIER = RING + Ring::BYTES;
    static_assert(STAGE_BYTES % 1024 == 0 && SUMS_BARRIER + 8 == SHARED_BYTES);

    u32 base = shared_base();

    INLINE OperandA a(u32 stage) const { return {{base + stage * STAGE_BYTES}}; }
    INLINE OperandB b(u32 stage) const { return {{base + stage * STAGE_BYTES + OperandA::BYTES}}; }
    INLINE ScalesA a_scales(u32 stage) const { return {base + SCALES + stage * SCALES_BYTES}; }
    INLINE ScalesB b_scales(u32 stage) const { return {base + SCALES + stage * SCALES_BYTES + ScalesA::BYTES}; }
    INLINE Ring ring() const { return {base + RING}; }

    // A warpgroup's output on its way to TMA or, when K is split, the partial sums that it receives.
    INLINE u32 epilogue(int warpgroup) const { return base + EPILOGUE + warpgroup * EPILOGUE_BYTES; }
    INLINE u32 sums_barrier() const { return base + SUMS_BARRIER; }
};
